//! A root's folder: the paths in it, and the errors that name it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::format::digest::Digest;
use super::format::layout::{OBJECTS, TOKEN_PREFIX, WORK, is_token, object_name};
use super::format::version::Unreadable;
use super::object_health::ObjectHealth;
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
    pub(crate) health: Arc<ObjectHealth>,
}

impl Root {
    /// The path becomes absolute, so that a change of directory cannot move the root, and loses
    /// its symbolic links if it exists, so that the paths we hand out have one spelling.
    pub(crate) fn new(path: &Path, env: Env) -> Result<Self> {
        if path.as_os_str().is_empty() {
            return Err(Error::invalid(
                "the root's path is empty; give a folder for the checkpoints",
            ));
        }
        let path = match optional(env.disk.resolve(path)).at("open the root", path)? {
            Some(resolved) => resolved,
            None => std::path::absolute(path).at("open the root", path)?,
        };
        Ok(Self {
            path: path.into(),
            disk: env.disk,
            host: env.host,
            health: Arc::default(),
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
        let bits = self
            .host
            .random()
            .at("make a random file name in", &self.path)?;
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

    /// The tokens of the writers that have a folder, dead or alive.
    pub(crate) fn attempts(&self) -> Result<Vec<String>> {
        let folders = self.token_folders(WORK)?;
        let names = folders
            .iter()
            .filter_map(|folder| folder.file_name()?.to_str());
        Ok(names.map(String::from).collect())
    }

    /// The files in `objects/` that have names of our own form.
    pub(crate) fn objects(&self) -> Result<Vec<Digest>> {
        let dir = self.join(OBJECTS);
        let files = optional(self.disk.list(&dir))
            .at("list", &dir)?
            .into_iter()
            .flatten();
        let files = files.filter(|(_, kind)| *kind == Kind::File);
        Ok(files
            .filter_map(|(name, _)| Digest::from_name(name.to_str()?))
            .collect())
    }

    /// The folder that a rank's root lies in.
    pub(crate) fn parent(&self) -> Result<Self> {
        Self::new(self.path.parent().unwrap_or(&self.path), self.env())
    }

    /// The error for a damaged object, which it also tells the writer of.
    pub(crate) fn damaged(&self, digest: Digest, problem: impl Into<String>) -> Error {
        self.health.note_damage(digest);
        self.corrupt(vec![Damage::new(object_name(digest), problem)])
    }

    pub(crate) fn corrupt(&self, damage: Vec<Damage>) -> Error {
        let root = self.path.to_path_buf();
        Error::corrupt(root, damage)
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
