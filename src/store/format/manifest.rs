//! Manifests, and the head of a continuation: the objects that name other objects by digest.

use serde::{Deserialize, Serialize};

use super::digest::ObjectRef;
use super::envelope::to_json;
use super::gaps::{Cause, Gap};
use super::version::{Format, Magic, Unreadable, Versioned, check_version};
use crate::{Result, wire};

const MAGIC: &str = "stepkeep-manifest";

/// One generation. It names all that the generation needs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Never below that of the generation before, whose artifacts it may carry.
    pub(crate) version: Format,
    pub(crate) cursor: u64,
    pub(crate) timeline: u64,
    /// Milliseconds since 1970, for people.
    pub(crate) time_ms: u64,
    /// The token of the writer that committed it, or of rank 0's in a group.
    pub(crate) attempt: String,
    pub(crate) job: ObjectRef,
    pub(crate) continuation: ObjectRef,
    /// Oldest first; a later one overrides an earlier one.
    pub(crate) indexes: Vec<ObjectRef>,
    /// The objects of the steps' log, oldest first. They mean nothing to the store.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) log: Vec<ObjectRef>,
    /// The first release wrote none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gaps: Option<Vec<Gap>>,
    /// Whatever the layer above records.
    pub(crate) notes: serde_json::Value,
}

#[derive(Serialize)]
struct Framed<'a> {
    magic: &'a str,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

impl Manifest {
    pub(crate) fn gaps(&self) -> Vec<Gap> {
        let all = Gap::new(1, self.cursor.saturating_sub(1), Cause::Unrecorded, "");
        self.gaps.clone().unwrap_or_else(|| vec![all])
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        to_json(&Framed {
            magic: MAGIC,
            manifest: self,
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        if !begins(bytes) {
            return Err("is not a manifest".into());
        }
        let malformed = |error| format!("is a malformed manifest ({error})");
        let Versioned { version } = serde_json::from_slice(bytes).map_err(malformed)?;
        check_version(version)?;
        Ok(serde_json::from_slice(bytes).map_err(malformed)?)
    }
}

/// Whether these are the first bytes of a manifest.
pub(crate) fn begins(bytes: &[u8]) -> bool {
    bytes.starts_with(format!(r#"{{"magic":"{MAGIC}","#).as_bytes())
}

/// The start of a continuation: the objects that hold its large parts. The body follows, and
/// means nothing to the store.
pub(crate) fn encode_parts(parts: &[ObjectRef]) -> Result<Vec<u8>> {
    let mut head = Magic::CONTINUATION.header();
    wire::encode(&parts, &mut head)?;
    Ok(head)
}

/// Splits a continuation into its parts and its body.
pub(crate) fn decode_parts(bytes: &[u8]) -> Result<(Vec<ObjectRef>, &[u8]), Unreadable> {
    Ok(wire::decode(Magic::CONTINUATION.strip(bytes)?)?)
}
