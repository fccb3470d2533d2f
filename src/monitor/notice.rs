//! What a job tells the supervisor that started it, since an exit code says so little.
//!
//! The supervisor makes a file and names it in a variable, and the job's processes add lines of
//! JSON to it. One on another host, or in another container, finds no file and says nothing.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::paths::resolve;
use crate::{Error, events};

pub(crate) const VARIABLE: &str = "STEPKEEP_REPORTS";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Notice {
    /// It holds this root, as the writer with this token.
    Opened(PathBuf, String),
    /// It could not begin its run, for this reason.
    Refused(String),
    /// It could not begin its run, for a reason that may pass: an outage, or this root is busy.
    Blocked(String, Option<PathBuf>),
    /// It is about to end because of this error.
    Failed(String),
}

impl Notice {
    pub(crate) fn opened(root: &Path, token: &str) -> Self {
        Self::Opened(resolve(root), token.into())
    }

    pub(crate) fn not_begun(error: &Error) -> Self {
        let reason = events::shortened(&error.to_string());
        match error {
            Error::Busy { root, .. } => Self::Blocked(reason, Some(resolve(root))),
            _ if error.is_outage() => Self::Blocked(reason, None),
            _ => Self::Refused(reason),
        }
    }

    pub(crate) fn send(&self) -> Option<()> {
        let path = std::env::var_os(VARIABLE)?;
        let mut file = OpenOptions::new().append(true).open(path).ok()?;
        let line = serde_json::to_string(&(std::process::id(), self)).ok()? + "\n";
        // One write, so that the lines of two ranks do not mix.
        file.write_all(line.as_bytes()).ok()
    }

    /// The reports in such a file, each with the pid that sent it.
    pub(crate) fn parse(bytes: &[u8]) -> Vec<(u32, Self)> {
        let lines = bytes.split(|byte| *byte == b'\n');
        Vec::from_iter(lines.filter_map(|line| serde_json::from_slice(line).ok()))
    }
}
