//! What processes share: a disk, a lock table and a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;

use super::memory_disk::{Loss, MemoryDisk};
use crate::sys::disk::{Create, Disk, Kind};
use crate::sys::os_disk::OsDisk;
use crate::sys::sync::lock;

/// What the lock call does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Locks {
    /// It works, and the file system is local.
    Local,
    Unsupported,
    /// It succeeds for everyone, as host-local locks do across hosts.
    ExcludeNobody,
    /// It works across hosts, and stays taken when its holder is killed.
    OutliveHost,
}

/// What becomes of direct I/O.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direct {
    Absent,
    Works,
    /// A file opens for it, and every write fails with `EINVAL`.
    Refused,
}

/// Whether the shared file system has hard links. Its server makes them, from the file that it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caches {
    WithLinks,
    WithoutLinks,
}

/// When a cache entry expires, and the file's bytes. `None` says that there is no such name.
type CacheEntry = (Duration, Option<Arc<Vec<u8>>>);

#[derive(Clone)]
pub(crate) struct Machine {
    disk: Arc<dyn Disk>,
    memory: Option<MemoryDisk>,
    state: Arc<Mutex<State>>,
}

type Tick = Arc<Mutex<Box<dyn FnMut() + Send>>>;

pub(super) struct State {
    pub(super) locks: Locks,
    pub(super) direct: Direct,
    pub(super) held: BTreeMap<PathBuf, u32>,
    pub(super) caches: Option<Caches>,
    /// By host and path.
    pub(super) cached: BTreeMap<(&'static str, PathBuf), CacheEntry>,
    pub(super) now: Duration,
    pub(super) shortest_sleep: Duration,
    pub(super) wall_ms: u64,
    pub(super) rng: Rng,
    pub(super) boot: u64,
    pub(super) pids: u32,
    pub(super) dead: BTreeSet<u32>,
    pub(super) paused: BTreeSet<u32>,
    /// By a number of their own: the process, the period and the next time.
    pub(super) timers: BTreeMap<u64, (u32, Duration, Duration, Tick)>,
}

impl Machine {
    pub(crate) fn new(locks: Locks) -> Self {
        Self::boot(Some(MemoryDisk::new()), locks, 1)
    }

    /// Simulated processes over the real file system.
    pub(crate) fn on_real_disk() -> Self {
        Self::boot(None, Locks::Local, 1).with_direct(Direct::Works)
    }

    fn boot(memory: Option<MemoryDisk>, locks: Locks, boot: u64) -> Self {
        let state = State {
            locks,
            direct: Direct::Absent,
            held: BTreeMap::new(),
            caches: None,
            cached: BTreeMap::new(),
            now: Duration::ZERO,
            shortest_sleep: Duration::ZERO,
            wall_ms: 1_800_000_000_000,
            rng: Rng::with_seed(boot),
            boot,
            pids: 0,
            dead: BTreeSet::new(),
            paused: BTreeSet::new(),
            timers: BTreeMap::new(),
        };
        let disk: Arc<dyn Disk> = match &memory {
            Some(memory) => Arc::new(memory.clone()),
            None => Arc::new(OsDisk),
        };
        Self {
            disk,
            memory,
            state: Arc::new(Mutex::new(state)),
        }
    }

    /// The machine that boots if the power is cut now. This one carries on.
    pub(crate) fn after_power_cut(&self, loss: Loss) -> Self {
        let disk = self
            .memory
            .as_ref()
            .map(|memory| memory.after_power_cut(loss));
        let state = self.state();
        Self::boot(disk, state.locks, state.boot + 1)
            .oversleeping(state.shortest_sleep)
            .with_direct(state.direct)
    }

    /// Gives it other random numbers, so that its writers have other tokens than another machine's.
    pub(crate) fn with_seed(self, seed: u64) -> Self {
        self.state().rng = Rng::with_seed(seed);
        self
    }

    pub(crate) fn with_direct(self, direct: Direct) -> Self {
        self.state().direct = direct;
        self
    }

    /// Makes the disk a shared one, of which each host keeps a cache.
    pub(crate) fn with_caches(self, caches: Caches) -> Self {
        self.state().caches = Some(caches);
        self
    }

    /// Makes every sleep last at least this long, so that waiting out a lease takes few polls.
    pub(crate) fn oversleeping(self, shortest: Duration) -> Self {
        self.state().shortest_sleep = shortest;
        self
    }

    pub(crate) fn set_wall_ms(&self, time: u64) {
        self.state().wall_ms = time;
    }

    pub(crate) fn now(&self) -> Duration {
        self.state().now
    }

    pub(crate) fn state_hash(&self) -> u64 {
        self.memory.as_ref().unwrap().state_hash()
    }

    /// Every file at or under `path`, with its bytes.
    pub(crate) fn files(&self, path: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
        let path = path.as_ref();
        match self.disk.stat(path).map(|stat| stat.kind) {
            Ok(Kind::Dir) => {
                let entries = self.disk.list(path).unwrap().into_iter();
                entries
                    .flat_map(|(name, _)| self.files(path.join(name)))
                    .collect()
            }
            Ok(_) => [(path.into(), self.disk.read_prefix(path, u64::MAX).unwrap())].into(),
            Err(_) => BTreeMap::new(),
        }
    }

    /// The names in a folder, if it exists.
    pub(crate) fn names(&self, dir: impl AsRef<Path>) -> Option<Vec<String>> {
        let entries = self.disk.list(dir.as_ref()).ok()?.into_iter();
        Some(
            entries
                .map(|(name, _)| name.into_string().unwrap())
                .collect(),
        )
    }

    /// The files of a folder, if it exists. Machines share the bytes that they have in common.
    pub(crate) fn contents(&self, dir: &Path) -> Option<Vec<(OsString, Arc<Vec<u8>>)>> {
        self.memory.as_ref()?.contents(dir)
    }

    pub(crate) fn read(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        self.disk.read_prefix(path.as_ref(), u64::MAX).ok()
    }

    /// Creates or replaces a file and its parents, and syncs nothing.
    pub(crate) fn put_file(&self, path: impl AsRef<Path>, bytes: &[u8]) {
        let path = path.as_ref();
        let parents: Vec<_> = path.ancestors().skip(1).collect();
        parents
            .iter()
            .rev()
            .skip(1)
            .for_each(|dir| self.disk.ensure_dir(dir).unwrap());
        let _ = self.disk.remove_file(path);
        self.disk.write(path, Create::New, bytes).unwrap();
    }

    pub(crate) fn remove_file(&self, path: impl AsRef<Path>) {
        self.disk.remove_file(path.as_ref()).unwrap();
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub(super) fn drop_unsynced(&self, path: &Path) {
        self.memory
            .iter()
            .for_each(|memory| memory.drop_unsynced(path));
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
