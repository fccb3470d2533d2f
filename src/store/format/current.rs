//! `CURRENT`: the list of retained generations, and the only commit point.

use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::digest::ObjectRef;
use super::envelope;
use super::layout::CURRENT;
use super::version::{Format, Unreadable};
use crate::Result;
use crate::error::IoContext;
use crate::store::root::Root;
use crate::sys::disk::FileReader;

/// Room for every step of the longest plan to be retained.
const MAX_BYTES: u64 = 160 << 20;
/// Room for thousands of generations.
const FIRST_READ: u64 = 1 << 20;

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

    /// The bytes of a root's `CURRENT` under the name `path`, if it has one.
    pub(crate) fn read_bytes(root: &Root, path: &Path) -> Result<Option<Vec<u8>>> {
        let read = |file: &dyn FileReader| {
            let mut limit = FIRST_READ;
            loop {
                let bytes = file.prefix(limit)?;
                // More is read only while it is JSON so far: garbage at the end costs no memory.
                let goes_on = bytes.len() as u64 == limit
                    && serde_json::from_slice::<IgnoredAny>(&bytes).is_err_and(|e| e.is_eof());
                if !goes_on || limit == MAX_BYTES {
                    return Ok(bytes);
                }
                limit = MAX_BYTES.min(limit * 4);
            }
        };
        root.read_latest(path, read).at("read", &root.join(CURRENT))
    }
}
