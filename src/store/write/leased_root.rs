//! A root whose lease this process holds: opening it, and replacing its `CURRENT`.

use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::error::IoContext;
use crate::store::format::current::Current;
use crate::store::format::layout::{CURRENT, OBJECTS};
use crate::store::hashing;
use crate::store::lease::workspace::{Temp, Workspace};
use crate::store::lease::{Lease, refuse_locked};
use crate::store::ranks::no_root;
use crate::store::read::classify::{inspect, inspect_as_writer};
use crate::store::read::history::History;
use crate::store::read::objects::{Fsync, split_damage};
use crate::store::read::verify::Verifier;
use crate::store::root::Root;
use crate::sys::disk::{Create, is_unsupported, optional};
use crate::sys::env::Env;
use crate::sys::pool::Pool;
use crate::{Damage, Error, Result, events};

/// A root that no one else can change. It cannot commit: only the
/// [`Writer`](super::writer::Writer) that it is given to can.
pub(crate) struct LeasedRoot {
    pub(crate) root: Root,
    pub(crate) hashers: Pool,
    /// `CURRENT` as it was when the lease was taken.
    pub(crate) found: Current,
    dirs_sync: bool,
    /// Whoever clones it keeps the root locked, so as to write to the journal last.
    pub(crate) lease: Arc<Lease>,
}

impl LeasedRoot {
    /// Takes the lease, and makes the root if it is new.
    pub(crate) fn open(path: &Path, env: Env) -> Result<Self> {
        let mut root = Root::new(path, env.clone())?;
        let is_new = inspect(&root)?.is_none();
        if is_new {
            create_folders(&root, &root.path)?;
            root = Root::new(&root.path, env)?;
        }
        let mut leased = Self::acquire(root)?;
        let opened = leased.read_or_create(is_new);
        leased.explain(opened).map(|()| leased)
    }

    /// Opens a root for routine work, as from cron, which must not cost a suspended job its place.
    pub(crate) fn open_unless_locked(root: &Root) -> Result<Self> {
        refuse_locked(root)?;
        Self::open(&root.path, root.env())
    }

    /// Takes the lease of a root whose `CURRENT` is damaged, to repair it.
    pub(crate) fn open_damaged(root: &Root) -> Result<Self> {
        let check = |current| match split_damage(current)? {
            Err(_) => Ok(()),
            Ok(None) => Err(no_root(root)),
            Ok(Some(_)) => Err(Error::invalid(format!(
                "{} needs no repair: its CURRENT is whole",
                root.path.display()
            ))),
        };
        check(inspect(root))?;
        let mut leased = Self::acquire(root.clone())?;
        // Again behind the fence: another repair may have come first.
        check(inspect_as_writer(leased.workspace()))?;
        leased.sync_root_and_parents()?;
        Ok(leased)
    }

    fn acquire(root: Root) -> Result<Self> {
        Ok(Self {
            lease: Arc::new(Lease::acquire(&root)?),
            hashers: hashing::pool(root.host.cores())?,
            root,
            found: Current::default(),
            dirs_sync: true,
        })
    }

    fn read_or_create(&mut self, is_new: bool) -> Result<()> {
        // Only now, behind the fence, is `CURRENT` sure to stay as it is read.
        let current = inspect_as_writer(self.workspace())?;
        if current.is_none() && !is_new {
            let damage = Damage::new(CURRENT, "vanished while it was opened");
            return Err(self.root.corrupt(vec![damage]));
        }
        let objects = self.root.join(OBJECTS);
        self.root.disk.ensure_dir(&objects).at("create", &objects)?;
        self.sync_root_and_parents()?;
        self.found = current.unwrap_or_default();
        if self.found.generations.is_empty() {
            // Durable before the first object and the journal, so that those without it always
            // mean damage. One that is there already may have failed its sync, which is final.
            self.publish(self.write_current(&self.found)?)?;
        }
        Ok(())
    }

    /// Finds out whether folders can be synced, and makes the root's own name durable. Every
    /// open does it: the writer that made the folders may have been killed before it could.
    fn sync_root_and_parents(&mut self) -> Result<()> {
        let Root { path, disk, .. } = &self.root;
        match disk.sync_dir(path) {
            Err(error) if is_unsupported(&error) => {
                self.dirs_sync = false;
                events::warn(&format!(
                    "the file system of {} cannot sync folders ({error}): commits survive a \
                     kill, but may not survive a power cut; use a mirror if that matters",
                    path.display()
                ));
                return Ok(());
            }
            other => other.at("sync", path)?,
        }
        sync_parents(&self.root)
    }

    /// Hashes on this process's share of the cores, if so many processes have them.
    pub(crate) fn share_cores(&mut self, processes: usize) -> Result<()> {
        if processes > 1 {
            self.hashers = hashing::pool(self.root.host.cores().div_ceil(processes))?;
        }
        Ok(())
    }

    pub(crate) fn workspace(&self) -> &Arc<Workspace> {
        self.lease.workspace()
    }

    /// The generations that the root listed when the lease was taken, for a reader of manifests.
    pub(crate) fn history(&self) -> Result<History> {
        Ok(History {
            root: self.root.clone(),
            hashers: hashing::pool(0)?,
            current: self.found.clone(),
        })
    }

    /// A verifier that also syncs what it reads, so that a new `CURRENT` may name it.
    pub(crate) fn verifier(&self) -> Verifier<'_> {
        self.verifier_of(&self.root)
    }

    /// Like [`LeasedRoot::verifier`], for a root whose objects this one is to share.
    pub(crate) fn verifier_of<'a>(&'a self, root: &'a Root) -> Verifier<'a> {
        Verifier::new(root, &self.hashers, Fsync::Yes)
    }

    /// Reports a takeover as that, and not as its symptom.
    pub(crate) fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.workspace().explain(error))
    }

    /// Writes and syncs the next `CURRENT` in the workspace.
    pub(in crate::store) fn write_current(&self, current: &Current) -> Result<NextCurrent> {
        let bytes = current.encode()?;
        let (temp, mut file) = self.workspace().temp(CURRENT, Create::New)?;
        file.write(&bytes).at("write", &temp.path)?;
        // Before the rename, or a power cut could leave an empty `CURRENT`.
        temp.seal(file)?;
        Ok(NextCurrent(temp))
    }

    /// The commit point. After a failure, either `CURRENT` may be the one that survives.
    pub(in crate::store) fn publish(&self, current: NextCurrent) -> Result<()> {
        current.0.move_to(&self.root.join(CURRENT))?;
        // Until this returns, a power cut may undo the rename.
        self.sync_dir(&self.root.path)
    }

    /// Makes the names in `objects/` durable.
    pub(in crate::store) fn sync_objects(&self) -> Result<()> {
        self.sync_dir(&self.root.join(OBJECTS))
    }

    fn sync_dir(&self, dir: &Path) -> Result<()> {
        match self.dirs_sync {
            true => self.root.disk.sync_dir(dir).at("sync", dir),
            false => Ok(()),
        }
    }
}

/// A `CURRENT` that is synced, and not yet in place.
pub(in crate::store) struct NextCurrent(Temp);

/// Makes the name of a root's folder durable, and those of the folders above it.
pub(in crate::store) fn sync_parents(root: &Root) -> Result<()> {
    for parent in root.path.ancestors().skip(1) {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        match root.disk.sync_dir(parent) {
            // No run of ours can have made a folder in such a parent.
            Err(error) if is_unsupported(&error) => {}
            Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {}
            other => other.at("sync", parent)?,
        }
    }
    Ok(())
}

/// Creates a folder and its missing parents.
pub(in crate::store) fn create_folders(root: &Root, dir: &Path) -> Result<()> {
    if optional(root.disk.stat(dir)).at("look at", dir)?.is_some() {
        return Ok(());
    }
    if let Some(parent) = dir.parent() {
        create_folders(root, parent)?;
    }
    root.disk.ensure_dir(dir).at("create the folder", dir)
}
