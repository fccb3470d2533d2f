//! One writer at a time, also where file locks do nothing.
//!
//! The lock and the heartbeat only decide who *should* write. Safety comes from the fence: an
//! opener removes every other writer's [`Workspace`] before it reads `CURRENT`.

pub(super) mod holder;
pub(super) mod status_file;
pub(super) mod workspace;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::workspace::Workspace;
use super::format::envelope::to_json;
use super::format::layout::{LEASE, LOCK, RELEASED, WORK};
use super::read::uncached::read_latest;
use super::root::Root;
use crate::error::IoContext;
use crate::sys::disk::{Guard, Lock, optional};
use crate::sys::host::{Liveness, Process};
use crate::{Error, Result, events};

pub(crate) const RENEW_EVERY: Duration = Duration::from_secs(2);
/// A live writer renews its lease within this time.
pub(crate) const RENEWED_WITHIN: Duration =
    Duration::from_millis(RENEW_EVERY.as_millis() as u64 * 3 / 2);
pub(crate) const DEAD_AFTER: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);
/// How often an opener steps back for a rival, or repeats a removal, before it gives up.
const TRIES: u32 = 100;
const RECORD_BYTES: u64 = 4096;

/// The contents of `LEASE`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(flatten)]
    pub(crate) process: Process,
    /// Zero while its writer still contends. Only a holder renews.
    count: u64,
    /// When it was written, since 1970. Only readers use it; an opener trusts no wall clock.
    #[serde(default)]
    pub(crate) renewed_ms: u64,
}

impl Record {
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    fn new(process: Process) -> Self {
        Self {
            process,
            count: 0,
            renewed_ms: 0,
        }
    }

    fn write(&mut self, workspace: &Workspace) -> Result<()> {
        self.renewed_ms = workspace.root.host.wall_ms();
        workspace.replace(&workspace.path.join(LEASE), &to_json(self)?)
    }
}

/// The right to change a root, until it is dropped.
pub(crate) struct Lease {
    // Fields drop in order: stop renewing, remove the folder, and only then unlock.
    _renewal: Guard,
    claim: Claim,
    _lock: Lock,
}

impl Lease {
    pub(super) fn acquire(root: &Root) -> Result<Self> {
        let mut lock = take_lock(root)?;
        let work = root.join(WORK);
        root.disk.ensure_dir(&work).at("create", &work)?;
        for attempt in 1..=TRIES {
            let dead = wait_for_verdicts(root, matches!(lock, Lock::Won { local: true, .. }))?;
            if matches!(lock, Lock::Taken { .. }) {
                // Its holder may have ended meanwhile.
                lock = take_lock(root)?;
            }
            let must_break = matches!(lock, Lock::Taken { local: true });
            match fence(root, &dead, must_break) {
                Ok(Some(claim)) => {
                    return Ok(Self {
                        _renewal: renew(&claim.0)?,
                        claim,
                        _lock: if must_break { break_lock(root)? } else { lock },
                    });
                }
                Ok(None) => {}
                // What the dead left may be what fills the disk.
                Err(error) if error.is_out_of_space() && !dead.is_empty() && !must_break => {
                    dead.iter().try_for_each(|folder| remove(root, folder))?;
                }
                Err(error) => return Err(error),
            }
            let random = root.host.random().at("open", &root.path)?;
            let longest = 20 * u128::from(attempt.min(50));
            root.host
                .sleep(Duration::from_millis((random % longest) as u64));
        }
        Err(busy(root, None))
    }

    pub(crate) fn workspace(&self) -> &Arc<Workspace> {
        &self.claim.0
    }
}

/// A workspace that is given up when dropped.
struct Claim(Arc<Workspace>);

impl Drop for Claim {
    fn drop(&mut self) {
        let Workspace { root, path, .. } = &*self.0;
        // A rename needs no free space, and spares the next writer its wait if the rest fails.
        let _ = root.disk.rename(&path.join(LEASE), &path.join(RELEASED));
        let removed = match root.disk.remove_tree(path) {
            // An operator has just put a file there, or is reading one.
            Err(error) if is_in_use(&error) => {
                root.host.sleep(POLL);
                root.disk.remove_tree(path)
            }
            other => other,
        };
        if let Err(error) = removed {
            let path = path.display();
            events::warn(&format!("cannot remove {path}: {error}; the next run will"));
        }
    }
}

/// Tries the lock. One that is taken is `Busy` only if its holder is known to be alive: a lock
/// can outlive its host, so any other holder is judged by its heartbeat.
fn take_lock(root: &Root) -> Result<Lock> {
    // A holder that has only just won the lock needs a moment to say who it is.
    let mut polls = 0..10;
    loop {
        let lock = try_lock(root)?;
        let Lock::Taken { local } = lock else {
            return Ok(lock);
        };
        match named_holder(root)? {
            Some((Liveness::Alive, holder)) => return Err(busy(root, Some(&holder))),
            None if polls.next().is_some() => root.host.sleep(POLL),
            None if local => return Err(busy(root, None)),
            _ => return Ok(lock),
        }
    }
}

/// The process that a lease names, unless it is known to be gone.
fn named_holder(root: &Root) -> Result<Option<(Liveness, Process)>> {
    Ok((root.token_folders(WORK)?.iter())
        .filter_map(|folder| Record::decode(&read_record(root, folder).ok()??))
        .map(|record| (root.host.liveness(&record.process), record.process))
        .find(|(liveness, _)| *liveness != Liveness::Gone))
}

/// `Busy` if a holder still has its lock, however silent it is: it may only be suspended.
pub(super) fn refuse_locked(root: &Root) -> Result<()> {
    match named_holder(root)? {
        Some((_, holder)) if matches!(try_lock(root)?, Lock::Taken { .. }) => {
            Err(busy(root, Some(&holder)))
        }
        _ => Ok(()),
    }
}

fn try_lock(root: &Root) -> Result<Lock> {
    let path = root.join(LOCK);
    match root.disk.lock(&path) {
        Err(cause) if is_read_only(&cause) => {
            let action = format!("write to {}, which is read-only here", root.path.display());
            Err(Error::system(action, cause))
        }
        other => other.at("lock", &path),
    }
}

/// Leaves a replaced holder's lock on a file that no one else will open. On a local file system
/// the new holder needs a lock of its own, since whoever wins that takes it for dead.
fn break_lock(root: &Root) -> Result<Lock> {
    let path = root.join(LOCK);
    optional(root.disk.remove_file(&path)).at("remove", &path)?;
    try_lock(root)
}

fn is_read_only(error: &io::Error) -> bool {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem)
}

pub(crate) fn busy(root: &Root, holder: Option<&Process>) -> Error {
    Error::Busy {
        root: root.path.to_path_buf(),
        holder: holder.map_or("another writer".into(), Process::to_string),
        pid: holder.map(|process| process.pid),
    }
}

pub(super) fn read_record(root: &Root, folder: &Path) -> io::Result<Option<Vec<u8>>> {
    read_latest(root, &folder.join(LEASE), |file| file.prefix(RECORD_BYTES))
}

/// Watches the folders in `work/` until all are dead, and returns them. A live one is `Busy`.
fn wait_for_verdicts(root: &Root, lock_is_proof: bool) -> Result<Vec<PathBuf>> {
    let folders = root.token_folders(WORK)?;
    let mut watches: Vec<_> = folders.iter().map(|f| Watch::new(root, f)).collect();
    loop {
        let mut undecided = Vec::new();
        for mut watch in watches {
            if !watch.is_dead(root, lock_is_proof)? {
                undecided.push(watch);
            }
        }
        if undecided.is_empty() {
            return Ok(folders);
        }
        watches = undecided;
        root.host.sleep(POLL);
    }
}

/// What an opener has seen of another writer's folder.
struct Watch<'a> {
    folder: &'a Path,
    /// The last reading of `LEASE` that succeeded; the inner `None` is "no such file".
    seen: Option<Option<Vec<u8>>>,
    /// When that reading was first made, on the opener's own clock.
    since: Duration,
}

impl<'a> Watch<'a> {
    fn new(root: &Root, folder: &'a Path) -> Self {
        Self {
            folder,
            seen: None,
            since: root.host.now(),
        }
    }

    fn is_dead(&mut self, root: &Root, lock_is_proof: bool) -> Result<bool> {
        // Taken before the read, so that a pause of our own never counts as the holder's.
        let expired = root.host.now().saturating_sub(self.since) >= DEAD_AFTER;
        let bytes = match read_record(root, self.folder) {
            Ok(bytes) => bytes,
            Err(cause) if expired || cause.kind() == io::ErrorKind::Interrupted => {
                return Err(cause).at("read", &self.folder.join(LEASE));
            }
            // A read error never means dead.
            Err(_) => return Ok(false),
        };
        let record = bytes.as_deref().and_then(Record::decode);
        let liveness = record.as_ref().map(|r| root.host.liveness(&r.process));
        // A process that is plainly alive outweighs the lock: someone may have removed `LOCK`.
        if liveness == Some(Liveness::Gone)
            || (lock_is_proof && liveness != Some(Liveness::Alive))
            || (bytes.is_none() && self.is_released(root))
        {
            return Ok(true);
        }
        if self.seen.as_ref() == Some(&bytes) {
            return Ok(expired);
        }
        if let Some(holder) = record.filter(|r| r.count > 0 && self.seen.is_some()) {
            return Err(busy(root, Some(&holder.process)));
        }
        self.seen = Some(bytes);
        self.since = root.host.now();
        Ok(false)
    }

    fn is_released(&self, root: &Root) -> bool {
        root.disk.stat(&self.folder.join(RELEASED)).is_ok()
            || matches!(optional(root.disk.stat(self.folder)), Ok(None))
    }
}

/// Makes a workspace and removes the dead ones. Returns `None` if a rival came meanwhile.
///
/// Each opener lists `work/` after making its own folder, so of two that race at least one sees
/// the other and steps back.
fn fence(root: &Root, dead: &[PathBuf], must_break: bool) -> Result<Option<Claim>> {
    let claim = Claim(Workspace::create(root)?);
    // With the silent holder's folder gone, the lock may be that of `Root::reclaim`, which has none.
    if must_break && !root.token_folders(WORK)?.iter().any(|f| dead.contains(f)) {
        return Ok(None);
    }
    let process = root.host.process();
    match Record::new(process).write(&claim.0) {
        Err(error) => match claim.0.explain(error) {
            Error::Fenced { .. } => return Ok(None),
            other => return Err(other),
        },
        Ok(()) => dead.iter().try_for_each(|folder| remove(root, folder))?,
    }
    let alone = root.token_folders(WORK)? == [claim.0.path.clone()];
    Ok(alone.then_some(claim))
}

/// Removes a folder whose writer may only be paused, and may wake and add files to it. Only a
/// successful `rmdir` stops it: renaming the folder away would not stop a rename under way.
fn remove(root: &Root, folder: &Path) -> Result<()> {
    for _ in 0..TRIES {
        // First, so that a writer that wakes to a missing file knows that it is fenced.
        let _ = root.disk.remove_file(&folder.join(LEASE));
        match root.disk.remove_tree(folder) {
            Err(error) if is_in_use(&error) => root.host.sleep(POLL),
            done => return done.at("remove", folder),
        }
    }
    root.disk.remove_tree(folder).at("remove", folder)
}

/// Whether a removal may work a moment later. NFS keeps a removed file that is still open under
/// a name like `.nfs0001`, and refuses to remove that with `EBUSY`.
fn is_in_use(error: &io::Error) -> bool {
    use io::ErrorKind::{DirectoryNotEmpty, ResourceBusy, StaleNetworkFileHandle};
    matches!(
        error.kind(),
        DirectoryNotEmpty | ResourceBusy | StaleNetworkFileHandle
    )
}

fn renew(workspace: &Arc<Workspace>) -> Result<Guard> {
    let (host, ours) = (&workspace.root.host, workspace.clone());
    let mut record = Record::new(host.process());
    let tick = move || {
        record.count += 1;
        // A holder that cannot renew risks being replaced, which is safe. It tries again.
        if !ours.is_lost() {
            let _ = record.write(&ours);
        }
    };
    let renewal = host.every(RENEW_EVERY, Box::new(tick));
    renewal.at("start the thread that renews", &workspace.path)
}
