//! Opening a root for writing, resuming it, and publishing `CURRENT`.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::object_writer::Lanes;
use crate::error::IoContext;
use crate::store::format::current::{Current, Listed, Rewound};
use crate::store::format::digest::ObjectRef;
use crate::store::format::index::Table;
use crate::store::format::layout::{CURRENT, OBJECTS};
use crate::store::format::version::Format;
use crate::store::gc::collector::Collector;
use crate::store::gc::pins::Pins;
use crate::store::gc::refcounts::Ledger;
use crate::store::gc::retention::Retention;
use crate::store::hashing;
use crate::store::lease::Lease;
use crate::store::lease::workspace::{Temp, Workspace};
use crate::store::read::classify::{inspect, inspect_as_writer};
use crate::store::read::loader::{Accept, Found, Generation, Loader};
use crate::store::read::objects::{Settle, split_damage};
use crate::store::root::Root;
use crate::sys::disk::{Create, is_unsupported, optional};
use crate::sys::env::Env;
use crate::sys::pool::Pool;
use crate::{Damage, Error, Result, events};

/// The one writer of a root. Call [`Writer::resume`], then [`Writer::begin`], then commit.
///
/// It may move between threads, but only one of them changes the root at a time.
pub(crate) struct Writer {
    pub(crate) root: Root,
    pub(crate) retention: Retention,
    pub(crate) hashers: Pool,
    pub(crate) lanes: Lanes,
    /// The version of `CURRENT`.
    pub(crate) format: Format,
    pub(crate) timeline: u64,
    pub(crate) rewinds: Vec<Rewound>,
    /// What the last durable `CURRENT` lists, newest first.
    pub(crate) retained: Vec<(Listed, Standing)>,
    pub(crate) pins: Pins,
    /// What manifests name as their attempt.
    pub(crate) attempt: String,
    pub(crate) ledger: Ledger,
    /// The generation that the next commit builds on.
    pub(crate) head: Option<Generation>,
    pub(crate) next_order: u64,
    /// Set by `begin`. It has its name from the first commit on, and is not hashed again.
    pub(crate) job: Option<(Bytes, Option<ObjectRef>)>,
    /// Carried objects that were found damaged.
    pub(crate) lost: Vec<(ObjectRef, Damage)>,
    dirs_sync: bool,
    // Before the lease, so that unlinking has ended when the folder is removed.
    pub(crate) collector: Collector,
    lease: Lease,
}

/// What this writer knows of a listed generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// The ledger counts its objects.
    Counted,
    /// Proved damaged, or not held by every rank. The next commit drops it.
    PassedOver,
    /// Not read, so nothing can be proved unreachable while it is listed.
    Unread,
}

impl Writer {
    /// Takes the lease, and makes the root if it is new.
    pub(crate) fn open(path: &Path, env: Env, retention: Retention) -> Result<Self> {
        let mut root = Root::new(path, env.clone())?;
        let is_new = inspect(&root)?.is_none();
        if is_new {
            create_folders(&root, &root.path)?;
            root = Root::new(&root.path, env)?;
        }
        let mut writer = Self::with_lease(root, retention)?;
        writer.guarded(|writer| writer.read_or_create(is_new))?;
        Ok(writer)
    }

    /// Takes the lease, and reads nothing.
    pub(crate) fn with_lease(root: Root, retention: Retention) -> Result<Self> {
        let lease = Lease::acquire(&root)?;
        Ok(Self {
            hashers: hashing::pool(root.host.cores())?,
            lanes: Lanes::new(root.host.cores())?,
            root,
            retention,
            format: Format::default(),
            timeline: 0,
            rewinds: Vec::new(),
            retained: Vec::new(),
            pins: Pins::default(),
            attempt: lease.workspace().token.clone(),
            ledger: Ledger::default(),
            head: None,
            next_order: 0,
            job: None,
            lost: Vec::new(),
            dirs_sync: true,
            collector: Collector::default(),
            lease,
        })
    }

    fn read_or_create(&mut self, is_new: bool) -> Result<()> {
        // Only now, behind the fence, is `CURRENT` sure to stay as it is read.
        let current = inspect_as_writer(self.workspace())?;
        if current.is_none() && !is_new {
            return Err(self
                .root
                .corrupt(vec![Damage::new(CURRENT, "vanished while it was opened")]));
        }
        let objects = self.root.join(OBJECTS);
        self.root.disk.ensure_dir(&objects).at("create", &objects)?;
        self.sync_root_and_parents()?;
        let current = current.unwrap_or_default();
        self.format = current.version;
        (self.timeline, self.rewinds) = (current.timeline, current.rewinds);
        (self.pins.agreed, self.pins.cursors) = (current.agreed, current.pinned);
        if current.generations.is_empty() {
            // Durable before the first object and the journal, so that those without it always
            // mean damage. One that is there already may have failed its sync, which is final.
            return self.publish(self.write_current(&[])?);
        }
        let unread = |listed| (listed, Standing::Unread);
        self.retained = current.generations.into_iter().map(unread).collect();
        Ok(())
    }

    /// Finds out whether folders can be synced, and makes the root's own name durable. Every
    /// open does it: the writer that made the folders may have been killed before it could.
    pub(crate) fn sync_root_and_parents(&mut self) -> Result<()> {
        let Root { path, disk, .. } = &self.root;
        match disk.sync_dir(path) {
            Err(error) if is_unsupported(&error) => {
                self.dirs_sync = false;
                events::warn(&format!(
                    "the file system of {} cannot sync folders ({error}): commits survive a \
                     kill, but a power cut only as far as that file system sees to it",
                    path.display()
                ));
                return Ok(());
            }
            other => other.at("sync", path)?,
        }
        for parent in path.ancestors().skip(1) {
            use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
            match disk.sync_dir(parent) {
                // No run of ours can have made a folder in such a parent.
                Err(error) if is_unsupported(&error) => {}
                Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {}
                other => other.at("sync", parent)?,
            }
        }
        Ok(())
    }

    /// The cursor of the newest listed generation, whole or not.
    pub(crate) fn listed_cursor(&self) -> Option<u64> {
        self.retained.first().map(|(listed, _)| listed.cursor)
    }

    /// Verifies and syncs the newest whole generation that `accept` lets pass. It changes no
    /// object and no generation.
    pub(crate) fn resume(&mut self, accept: Accept) -> Result<Option<Found>> {
        self.guarded(|writer| {
            let current = writer.current(&writer.retained);
            let mut loader = Loader::new(&writer.root, &writer.hashers, Settle::Yes);
            let Some(whole) = loader.newest(&current, accept)? else {
                return Ok(None);
            };
            let passed_over = loader.passed_over;
            writer.count_generations(passed_over.len(), whole.generation.clone());
            Ok(Some(Found { whole, passed_over }))
        })
    }

    /// Fills the ledger, given the verified generation and its position in the list.
    pub(crate) fn count_generations(&mut self, position: usize, head: Generation) {
        let loader = Loader::new(&self.root, &self.hashers, Settle::No);
        let (newer, rest) = self.retained.split_at_mut(position);
        for (_, standing) in newer {
            *standing = Standing::PassedOver;
        }
        self.ledger = Ledger::default();
        let mut before = Vec::new();
        let mut synced: HashSet<_> = head.reach().collect();
        for (listed, standing) in rest.iter_mut().rev() {
            let (cursor, is_head) = (listed.cursor, *listed == head.listed);
            let reach: Result<Vec<_>> = match is_head {
                true => Ok(head.reach().collect()),
                false => loader.outline(*listed).and_then(|older| {
                    // They are about to be listed again, and a copy's may not be on the disk.
                    let mut new = older.reach().filter(|object| synced.insert(*object));
                    new.try_for_each(|object| self.root.sync_unread(object))?;
                    Ok(older.reach().collect())
                }),
            };
            *standing = match split_damage(reach) {
                Ok(Ok(reach)) => {
                    let removed = std::mem::replace(&mut before, reach);
                    (self.ledger).advance(cursor, before.iter().copied(), removed, is_head);
                    Standing::Counted
                }
                Ok(Err(damage)) => {
                    let damage = events::list(&damage);
                    events::warn(&format!(
                        "the older generation after {cursor} steps is damaged, and will be \
                         dropped: {damage}"
                    ));
                    Standing::PassedOver
                }
                Err(error) => {
                    events::warn(&format!(
                        "nothing is collected while the generation after {cursor} steps is \
                         retained: {error}"
                    ));
                    Standing::Unread
                }
            };
        }
        let orders = head.table.values().map(|entry| entry.order);
        self.next_order = orders.max().map_or(0, |last| last.saturating_add(1));
        self.format = self.format.max(head.manifest.version);
        self.head = Some(head);
    }

    /// Starts the run whose identity and plan are `job`, and clears what earlier ones left.
    pub(crate) fn begin(&mut self, job: Bytes) -> Result<()> {
        self.guarded(|writer| {
            let is_unread = |(_, standing): &(_, Standing)| *standing == Standing::Unread;
            if writer.head.is_none() && writer.retained.iter().any(is_unread) {
                return Err(Error::invalid(
                    "a root with generations must be resumed first",
                ));
            }
            // A killed writer may have renamed objects and a `CURRENT` that it never synced.
            // Until they are durable, a power cut could bring back an older `CURRENT`.
            writer.sync_dir(&writer.root.join(OBJECTS))?;
            writer.publish(writer.write_current(&writer.retained)?)
        })?;
        // The resume has verified all that it trusts since it met these.
        (self.root.suspects().into_iter()).for_each(|digest| self.root.forget(digest));
        self.job = Some((job, None));
        self.collect();
        Ok(())
    }

    /// The cursors of the listed generations, newest first.
    pub(crate) fn cursors(&self) -> impl Iterator<Item = u64> {
        self.retained.iter().map(|(listed, _)| listed.cursor)
    }

    /// The artifacts of the newest durable generation.
    pub(crate) fn table(&self) -> Table {
        let head = self.head.as_ref();
        head.map_or_else(Table::new_sync, |head| head.table.clone())
    }

    pub(crate) fn root(&self) -> &Root {
        &self.root
    }

    pub(crate) fn workspace(&self) -> &Arc<Workspace> {
        self.lease.workspace()
    }

    /// Runs `work`, and reports a takeover as that and not as its symptom.
    pub(crate) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).map_err(|error| self.workspace().explain(error))
    }

    pub(crate) fn current(&self, retained: &[(Listed, Standing)]) -> Current {
        Current {
            version: self.format,
            timeline: self.timeline,
            generations: retained.iter().map(|(listed, _)| *listed).collect(),
            rewinds: self.rewinds.clone(),
            agreed: self.pins.agreed.clone(),
            pinned: self.pins.cursors.clone(),
        }
    }

    /// Writes and syncs the next `CURRENT` in the workspace.
    pub(crate) fn write_current(&self, retained: &[(Listed, Standing)]) -> Result<Temp> {
        let bytes = self.current(retained).encode()?;
        let (temp, mut file) = self.workspace().temp(CURRENT, Create::New)?;
        file.write(&bytes).at("write", &temp.path)?;
        // Before the rename, or a power cut could leave an empty `CURRENT`.
        temp.seal(file)?;
        Ok(temp)
    }

    /// The commit point. After a failure, either `CURRENT` may be the one that survives.
    pub(crate) fn publish(&self, current: Temp) -> Result<()> {
        current.move_to(&self.root.join(CURRENT))?;
        // Until this returns, a power cut may undo the rename.
        self.sync_dir(&self.root.path)
    }

    pub(crate) fn sync_dir(&self, dir: &Path) -> Result<()> {
        match self.dirs_sync {
            true => self.root.disk.sync_dir(dir).at("sync", dir),
            false => Ok(()),
        }
    }
}

/// Creates a folder and its missing parents.
fn create_folders(root: &Root, dir: &Path) -> Result<()> {
    if optional(root.disk.stat(dir)).at("look at", dir)?.is_some() {
        return Ok(());
    }
    if let Some(parent) = dir.parent() {
        create_folders(root, parent)?;
    }
    root.disk.ensure_dir(dir).at("create the folder", dir)
}
