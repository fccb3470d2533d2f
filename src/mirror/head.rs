//! `HEAD`: what a mirror holds and who may change it. It is the mirror's only commit point.

use serde::{Deserialize, Serialize};

use super::keys::Key;
use crate::store::{Format, Listed, Manifest, ObjectRef, Retention, Rewound, Unreadable, envelope};

pub(super) const HEAD: &str = "HEAD";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Head {
    /// The highest of any generation that it has listed.
    pub(super) version: Format,
    /// Rises with each new writer.
    pub(super) epoch: u64,
    /// With `sequence`, it tells a writer whether a put of its own has landed.
    pub(super) writer: String,
    pub(super) sequence: u64,
    pub(super) timeline: u64,
    pub(super) rewinds: Vec<Rewound>,
    /// Newest first.
    pub(super) generations: Vec<MirroredGeneration>,
    /// Cursors that the mirrors of all ranks were known to hold. They stay.
    pub(super) agreed: Vec<u64>,
    /// That of the last run, for a push to keep to.
    pub(super) retention: Retention,
    /// The job of the newest generation.
    pub(super) job: Option<ObjectRef>,
    /// The table of keys, and its length.
    pub(super) table: Option<(Key, u64)>,
    /// A run that is starting, and will be the next writer unless it is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reserved_by: Option<String>,
}

/// A generation, with enough of its manifest to choose among several.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MirroredGeneration {
    #[serde(flatten)]
    pub(crate) listed: Listed,
    pub(crate) attempt: String,
}

impl MirroredGeneration {
    pub(super) fn new(listed: Listed, manifest: &Manifest) -> Self {
        Self {
            listed,
            attempt: manifest.attempt.clone(),
        }
    }

    /// Its cursor and attempt, which are equal on the ranks that committed it together.
    pub(crate) fn id(&self) -> (u64, String) {
        (self.listed.cursor, self.attempt.clone())
    }
}

impl Head {
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let head: Self = envelope::open(bytes)?;
        match (head.generations).is_sorted_by(|a, b| a.listed.cursor > b.listed.cursor) {
            true => Ok(head),
            false => Err("lists its generations out of order".into()),
        }
    }

    /// Whether one put of a writer lies behind both, whoever has reserved them since.
    pub(super) fn is_same_put(&self, other: &Self) -> bool {
        (self.epoch, &self.writer, self.sequence) == (other.epoch, &other.writer, other.sequence)
    }

    pub(super) fn cursor(&self) -> Option<u64> {
        self.generations.first().map(|held| held.listed.cursor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Digest;

    #[test]
    fn head_has_the_bytes_that_the_format_gives() {
        let digest = "11".repeat(32);
        let object = format!(r#"{{"digest":"{digest}","len":400}}"#);
        let body = format!(
            concat!(
                r#"{{"version":1,"epoch":3,"writer":"sk-1","sequence":9,"timeline":1,"#,
                r#""rewinds":[{{"timeline":1,"to":2}}],"#,
                r#""generations":[{{"cursor":7,"manifest":{object},"attempt":"sk-0"}}],"agreed":[6],"#,
                r#""retention":{{"keep_last":2,"keep_every":5}},"job":{object},"#,
                r#""table":[{{"epoch":3,"sequence":9,"digest":"{digest}"}},80]}}"#,
            ),
            object = object,
            digest = digest,
        );
        let golden = format!(
            "{{\"stepkeep\":{body},\"blake3\":\"{}\"}}\n",
            Digest::of(body.as_bytes())
        );
        let head = Head::decode(golden.as_bytes()).unwrap();
        assert_eq!(
            (head.epoch, head.cursor(), head.rewinds[0].to),
            (3, Some(7), 2)
        );
        assert_eq!(envelope::seal(&head).unwrap(), golden.as_bytes());
    }
}
