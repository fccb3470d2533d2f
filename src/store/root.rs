//! A root's folder: the paths in it, and the errors that name it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::format::digest::Digest;
use super::format::layout::{TOKEN_PREFIX, is_token, object_name};
use super::format::version::Unreadable;
use super::object_health::Findings;
use crate::error::IoContext;
use crate::sys::disk::{Disk, Kind, optional};
use crate::sys::env::Env;
use crate::sys::host::Host;
use crate::{Damage, Error, Result};

/// A root's path, and the world that it lies in.
#[derive(Clone)]
pub(crate) struct Root {
    pub(crate) path: Arc<Path>,
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) findings: Arc<Mutex<Findings>>,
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

    /// Fails once the run was aborted. It is for long work that does not touch the disk.
    pub(crate) fn check_abort(&self) -> Result<()> {
        self.disk.check_abort().at("go on with", &self.path)
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(crate) fn object(&self, digest: Digest) -> PathBuf {
        self.path.join(object_name(digest))
    }

    /// A name for a folder or a file that is never used twice.
    pub(crate) fn new_token(&self) -> Result<String> {
        let bits = self.host.random().at("draw a name in", &self.path)?;
        Ok(format!("{TOKEN_PREFIX}{bits:032x}"))
    }

    /// The folders of our own form in `work/` or `scratch/`, sorted.
    pub(crate) fn token_folders(&self, parent: &str) -> Result<Vec<PathBuf>> {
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
    pub(crate) fn absent(&self) -> Error {
        self.of_ranks().unwrap_or_else(|| {
            Error::not_found(format!("{} is not a stepkeep root", self.path.display()))
        })
    }

    pub(crate) fn env(&self) -> Env {
        Env {
            disk: self.disk.clone(),
            host: self.host.clone(),
        }
    }

    pub(crate) fn foreign(&self, reason: impl Into<String>) -> Error {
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
