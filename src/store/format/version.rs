//! Format versions, and the header that tells a binary object's kind and version.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Damage, Error, Result};

/// The newest format that this build reads.
const NEWEST: u32 = 3;
/// The version in the header of a binary object, which is the same in every format so far.
const BINARY_VERSION: u32 = 1;

/// The oldest format whose readers understand a file. It is 1 unless a capture asks for more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Format(u32);

impl Format {
    /// That of a fork, and of a generation with a log.
    pub(crate) const FORKS_AND_LOGS: Self = Self(3);

    pub(crate) fn new(version: u32) -> Result<Self> {
        let unknown = |_| Error::invalid(format!("there is no format version {version}"));
        check_version(version).map_err(unknown)?;
        Ok(Self(version))
    }
}

impl Default for Format {
    fn default() -> Self {
        Self(1)
    }
}

/// Why stored bytes could not be parsed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    /// The text reads after a file's name.
    Malformed(String),
    Newer(u32),
}

impl Unreadable {
    /// The error for a file in a root or a mirror.
    pub(crate) fn at(self, root: &Path, file: &str) -> Error {
        match self {
            Self::Malformed(problem) => Error::corrupt(root, vec![Damage::new(file, problem)]),
            Self::Newer(found) => Error::NewerFormat {
                path: root.join(file),
                found,
                supported: NEWEST,
            },
        }
    }
}

impl<T: Into<String>> From<T> for Unreadable {
    fn from(problem: T) -> Self {
        Self::Malformed(problem.into())
    }
}

pub(super) fn check_version(version: u32) -> Result<(), Unreadable> {
    match version {
        0 => Err("has format version 0".into()),
        1..=NEWEST => Ok(()),
        newer => Err(Unreadable::Newer(newer)),
    }
}

/// The first 8 bytes of a binary object. The version follows them, as 4 little-endian bytes.
#[derive(Clone, Copy)]
pub(crate) struct Magic(&'static [u8; 8]);

impl Magic {
    pub(crate) const INDEX: Self = Self(b"SKEEPIDX");
    pub(crate) const CONTINUATION: Self = Self(b"SKEEPCON");
    pub(crate) const JOB: Self = Self(b"SKEEPJOB");
    pub(crate) const LOG: Self = Self(b"SKEEPLOG");
    pub(crate) const KEYS: Self = Self(b"SKEEPKEY");

    /// The start of an object of this kind.
    pub(crate) fn header(self) -> Vec<u8> {
        [&self.0[..], &BINARY_VERSION.to_le_bytes()].concat()
    }

    /// Checks the header, and returns what follows it.
    pub(crate) fn strip(self, bytes: &[u8]) -> Result<&[u8], Unreadable> {
        let rest = bytes.strip_prefix(self.0);
        let Some((version, rest)) = rest.and_then(<[u8]>::split_first_chunk) else {
            return Err(format!("does not begin with {}", self.0.escape_ascii()).into());
        };
        match u32::from_le_bytes(*version) {
            BINARY_VERSION => Ok(rest),
            other => check_version(other).and(Err(format!("has version {other}").into())),
        }
    }
}

/// Enough of any version's JSON to tell which version it is.
#[derive(Deserialize)]
pub(crate) struct Versioned {
    pub(crate) version: u32,
}
