//! `CURRENT`: the list of retained generations, and the only commit point.

use serde::{Deserialize, Serialize};

use super::digest::ObjectRef;
use super::envelope;
use super::version::{Format, Unreadable};
use crate::Result;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Current {
    /// The highest of any generation that it has listed.
    pub(crate) version: Format,
    /// Rises with each rewind and each repair.
    pub(crate) timeline: u64,
    /// Newest first.
    pub(crate) generations: Vec<Listed>,
    /// How far each rewind went, so that a copy which missed it can follow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) rewinds: Vec<Rewound>,
    /// The last two cursors that every rank was known to hold, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) agreed: Vec<u64>,
    /// The cursors that the last commit kept for the ranks or for an upload.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) pinned: Vec<u64>,
}

/// One generation, as `CURRENT` names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) cursor: u64,
    pub(crate) manifest: ObjectRef,
}

/// Generations of an earlier timeline than this one are given up if their cursor is above `to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Rewound {
    pub(crate) timeline: u64,
    pub(crate) to: u64,
}

impl Current {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        envelope::seal(self)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let current: Self = envelope::open(bytes)?;
        if !current.generations.is_sorted_by(|a, b| a.cursor > b.cursor) {
            return Err("lists its generations out of order".into());
        }
        Ok(current)
    }

    /// The cursors of the generations, newest first.
    pub(crate) fn cursors(&self) -> impl DoubleEndedIterator<Item = u64> {
        self.generations.iter().map(|listed| listed.cursor)
    }

    /// Notes that every rank holds the generation at `cursor`.
    pub(crate) fn agree_on(&mut self, cursor: u64) {
        self.agreed.retain(|earlier| *earlier < cursor);
        self.agreed.insert(0, cursor);
        self.agreed.truncate(2);
    }
}
