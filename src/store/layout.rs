//! Every name in a root, and the format's version.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::digest::{Digest, is_hex};
use super::disk::{Disk, Kind, optional};
use super::findings::Findings;
use super::host::{Host, OsHost};
use super::os_disk::OsDisk;
use crate::error::IoContext;
use crate::{Damage, Error, Result};

/// The newest format that this build reads.
const NEWEST: u32 = 2;
/// The version in the header of a binary object, which is the same in every format so far.
const BINARY_VERSION: u32 = 1;

/// The oldest format whose readers understand a file. It is 1 unless a capture asks for more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Format(u32);

impl Format {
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

pub(super) const CURRENT: &str = "CURRENT";
pub(super) const LOCK: &str = "LOCK";
pub(super) const OBJECTS: &str = "objects";
pub(super) const WORK: &str = "work";
pub(super) const SCRATCH: &str = "scratch";
pub(super) const JOURNAL: &str = "journal.jsonl";

/// In `work/<token>/`: who holds the folder.
pub(super) const LEASE: &str = "LEASE";
/// In `work/<token>/`: an operator's request to stop.
pub(super) const STOP: &str = "STOP";
/// In `work/<token>/`: what the run is doing, and a sign that someone looks at that.
pub(super) const PULSE: &str = "PULSE";
pub(super) const WATCHED: &str = "WATCHED";
/// What `LEASE` is renamed to at close.
pub(super) const RELEASED: &str = "RELEASED";
/// In `scratch/<token>/`: whose folder it is.
pub(super) const OWNER: &str = "OWNER";
/// In `scratch/<token>/`: the caller's part, and copies of packed artifacts.
pub(super) const FILES: &str = "files";
pub(super) const EXTRACTED: &str = "extracted";

/// Starts every token, so that no other program's folder is taken for ours.
const TOKEN_PREFIX: &str = "sk-";

pub(super) fn is_token(name: &str) -> bool {
    let digits = name.strip_prefix(TOKEN_PREFIX);
    digits.is_some_and(|digits| is_hex(digits, 32))
}

/// Whether a path inside a root is, or lies under, one of our names.
pub(crate) fn is_reserved(inside: &Path) -> bool {
    [CURRENT, LOCK, OBJECTS, WORK, SCRATCH, JOURNAL]
        .iter()
        .any(|name| inside.starts_with(name))
}

/// The world outside the store.
#[derive(Clone)]
pub(crate) struct Env {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) host: Arc<dyn Host>,
}

impl Env {
    pub(crate) fn real() -> Self {
        Self {
            disk: Arc::new(OsDisk),
            host: Arc::new(OsHost::new()),
        }
    }
}

/// A root's path, and the world that it lies in.
#[derive(Clone)]
pub(crate) struct Root {
    pub(crate) path: Arc<Path>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) host: Arc<dyn Host>,
    pub(super) findings: Arc<Mutex<Findings>>,
}

impl Root {
    /// The path becomes absolute, so that a change of directory cannot move the root, and loses
    /// its symbolic links if it exists, so that the paths we hand out have one spelling.
    pub(crate) fn new(path: &Path, env: Env) -> Result<Self> {
        if path.as_os_str().is_empty() {
            return Err(Error::invalid("the root's path is empty"));
        }
        let path = match optional(env.disk.resolve(path)).at("open the root", path)? {
            Some(resolved) => resolved,
            None => std::path::absolute(path).at("open the root", path)?,
        };
        Ok(Self {
            path: path.into(),
            disk: env.disk,
            host: env.host,
            findings: Arc::default(),
        })
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(super) fn object(&self, digest: Digest) -> PathBuf {
        self.path.join(object_name(digest))
    }

    /// A name for a folder or a file that is never used twice.
    pub(super) fn new_token(&self) -> Result<String> {
        let bits = self.host.random().at("draw a name in", &self.path)?;
        Ok(format!("{TOKEN_PREFIX}{bits:032x}"))
    }

    /// The folders of our own form in `work/` or `scratch/`, sorted.
    pub(super) fn token_folders(&self, parent: &str) -> Result<Vec<PathBuf>> {
        let dir = self.join(parent);
        let entries = optional(self.disk.list(&dir)).at("list", &dir)?;
        let mut folders: Vec<_> = (entries.into_iter().flatten())
            .filter(|(name, kind)| *kind == Kind::Dir && name.to_str().is_some_and(is_token))
            .map(|(name, _)| dir.join(name))
            .collect();
        folders.sort();
        Ok(folders)
    }

    pub(crate) fn corrupt(&self, damage: Vec<Damage>) -> Error {
        let root = self.path.to_path_buf();
        Error::Corrupt { root, damage }
    }

    /// The error for a path at which no run has ever started.
    pub(super) fn absent(&self) -> Error {
        self.of_ranks().unwrap_or_else(|| {
            Error::not_found(format!("{} is not a stepkeep root", self.path.display()))
        })
    }

    pub(super) fn env(&self) -> Env {
        Env {
            disk: self.disk.clone(),
            host: self.host.clone(),
        }
    }

    pub(super) fn foreign(&self, reason: impl Into<String>) -> Error {
        Error::Foreign {
            root: self.path.to_path_buf(),
            reason: reason.into(),
        }
    }

    /// The error for a stored file that could not be parsed.
    pub(crate) fn unreadable(&self, file: &str, why: Unreadable) -> Error {
        why.at(&self.path, file)
    }
}

/// An object's path inside the root.
pub(crate) fn object_name(digest: Digest) -> String {
    format!("{OBJECTS}/{digest}")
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
            Self::Malformed(problem) => Error::Corrupt {
                root: root.into(),
                damage: vec![Damage::new(file, problem)],
            },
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
