//! A writer's own folder, `work/<token>/`.
//!
//! Every change to `objects/` and `CURRENT` is a rename out of or into it, and it is never
//! created twice. Whoever removes it has therefore ended this writer's power for good.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::error::IoContext;
use crate::store::format::layout::{CURRENT, LEASE, STOP, WORK};
use crate::store::read::uncached::read_latest;
use crate::store::root::Root;
use crate::sys::disk::{Create, FileWriter, is_unsupported, may_be_removed, optional};
use crate::{Error, Result};

pub(crate) struct Workspace {
    pub(crate) root: Root,
    pub(crate) token: String,
    pub(crate) path: PathBuf,
    names: AtomicU64,
}

impl Workspace {
    pub(crate) fn create(root: &Root) -> Result<Arc<Self>> {
        let token = root.new_token()?;
        let path = root.join(WORK).join(&token);
        root.disk.create_dir(&path).at("create", &path)?;
        Ok(Arc::new(Self {
            root: root.clone(),
            token,
            path,
            names: AtomicU64::new(0),
        }))
    }

    /// The name of this attempt.
    pub(crate) fn token(&self) -> &str {
        &self.token
    }

    /// A path in the folder that was never used.
    pub(crate) fn new_path(&self, label: &str) -> PathBuf {
        // Relaxed: only the uniqueness of the number matters.
        let number = self.names.fetch_add(1, Ordering::Relaxed);
        self.path.join(format!("{label}-{number}"))
    }

    /// Names a temporary file before it is made: a create that fails may still leave one.
    pub(crate) fn reserve(&self, label: &str) -> Temp {
        Temp {
            root: self.root.clone(),
            path: self.new_path(label),
            moved: AtomicBool::new(false),
        }
    }

    /// Starts a temporary file.
    pub(crate) fn temp(&self, label: &str, mode: Create) -> Result<(Temp, Box<dyn FileWriter>)> {
        let temp = self.reserve(label);
        let file = self.root.disk.create(&temp.path, mode);
        let file = file.at("create", &temp.path)?;
        Ok((temp, file))
    }

    /// Replaces a file atomically, without making it durable.
    pub(crate) fn replace(&self, target: &Path, bytes: &[u8]) -> Result<()> {
        let (temp, mut file) = self.temp("new", Create::New)?;
        file.write(bytes).at("write", &temp.path)?;
        file.close().at("write", &temp.path)?;
        temp.move_to(target)
    }

    /// Gives `CURRENT` a second name that no cache has met, if it exists and can have one.
    ///
    /// Only the server can make a link, and it refuses one to a file that has been replaced. The
    /// kernel then looks the name up again. So the new name leads to the newest `CURRENT`.
    pub(crate) fn link_current(&self) -> Result<Option<PathBuf>> {
        let (current, link) = (self.root.join(CURRENT), self.new_path("found"));
        let disk = &self.root.disk;
        // First, because a replaced file that has some other name could still be linked.
        disk.revalidate(&current).at("look at", &current)?;
        match disk.link(&current, &link) {
            Ok(()) => Ok(Some(link)),
            // No hard links here, or none to the file of another user.
            Err(e) if is_unsupported(&e) || e.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            Err(e) if e.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).at("link", &current),
        }
    }

    /// Whether another writer has removed this folder, or has begun to.
    pub(crate) fn is_lost(&self) -> bool {
        let lease = self.root.disk.stat(&self.path.join(LEASE));
        lease.is_err_and(|error| may_be_removed(&error))
    }

    /// Whether an operator has asked this writer to stop. The request lies in its own folder,
    /// so it can never reach a later one.
    pub(crate) fn is_asked_to_stop(&self) -> bool {
        self.root.disk.stat(&self.path.join(STOP)).is_ok()
    }

    /// Turns the errors that a takeover causes into [`Error::Fenced`].
    pub(crate) fn explain(&self, error: Error) -> Error {
        let vanished = match &error {
            Error::Storage { cause, .. } => may_be_removed(cause),
            other => matches!(other, Error::Corrupt { .. } | Error::NotFound { .. }),
        };
        let is_lost = || {
            (read_latest(&self.root, &self.path.join(LEASE), |_| Ok(())))
                .map_or_else(|error| may_be_removed(&error), |lease| lease.is_none())
        };
        // Past the cache, which may still hold the lease that a successor has removed.
        if vanished && is_lost() {
            let root = self.root.path.to_path_buf();
            return Error::Fenced { root };
        }
        error
    }
}

/// A file in a workspace. Dropping it removes the file, unless it was moved out.
pub(crate) struct Temp {
    root: Root,
    pub(crate) path: PathBuf,
    moved: AtomicBool,
}

impl Temp {
    /// Makes the file's bytes durable, and closes it.
    pub(crate) fn seal(&self, mut file: Box<dyn FileWriter>) -> Result<()> {
        file.sync().at("sync", &self.path)?;
        file.close().at("write", &self.path)
    }

    pub(crate) fn move_to(&self, target: &Path) -> Result<()> {
        self.root
            .disk
            .rename(&self.path, target)
            .at("put in place", target)?;
        // Relaxed: it only saves a needless unlink, and the name is never used again.
        self.moved.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Whether the file is still in the workspace. A rename that failed may have moved it.
    pub(crate) fn exists(&self) -> io::Result<bool> {
        Ok(optional(self.root.disk.stat(&self.path))?.is_some())
    }
}

impl Drop for Temp {
    fn drop(&mut self) {
        if !*self.moved.get_mut() {
            // What cannot be removed now goes with the folder.
            let _ = self.root.disk.remove_file(&self.path);
        }
    }
}
