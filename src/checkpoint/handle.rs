//! Watching and steering a checkpoint after the loop has taken it.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::commit::committer::Publisher;
use super::stored::{Artifacts, Stored};
use crate::Result;
use crate::monitor::Instruments;
use crate::store::{Receipt, Shelf, Table};
use crate::sys::process_local::ProcessLocal;
use crate::sys::sync::lock;
use crate::usage::Sampler;
use crate::workers::{Board, Phase};

/// A handle to a [`Checkpoint`](crate::Checkpoint). It is cheap to clone, works from any thread,
/// and outlives the run without keeping its lease.
#[derive(Clone)]
pub struct CheckpointHandle(Arc<Shared>);

struct Shared {
    shelf: Arc<Shelf>,
    publisher: ProcessLocal<Weak<Publisher>>,
    instruments: Instruments,
    commit_requested: AtomicBool,
    /// Whether the caller has taken handles from here, and so may list artifacts by them.
    gave_handles: AtomicBool,
    progress: Mutex<(Stats, Table)>,
}

/// What a checkpoint has done in this attempt.
#[derive(Debug, Clone, Copy, Default)]
pub struct Stats {
    durable: usize,
    /// The same in this root alone.
    pub(crate) committed: usize,
    mirrored: usize,
    commits: u64,
    bytes_written: u64,
    blocked: Duration,
}

impl Stats {
    /// How many steps are known to be durable, those of earlier attempts included. In a group that
    /// means on every rank, which is learnt at boundaries.
    pub fn durable(&self) -> usize {
        self.durable
    }

    /// How many steps the mirror is known to hold; in a group, for every rank. It is 0 if there is
    /// no mirror.
    pub fn mirrored(&self) -> usize {
        self.mirrored
    }

    /// How many commits have become durable.
    pub fn commits(&self) -> u64 {
        self.commits
    }

    /// The size of the objects that those commits wrote.
    pub fn bytes_written(&self) -> u64 {
        self.bytes_written
    }

    /// The time that the caller has spent in the checkpoint's calls, from open to close. It
    /// includes the adapter's methods and the wait for deferred work.
    pub fn blocked(&self) -> Duration {
        self.blocked
    }
}

impl CheckpointHandle {
    /// Makes the next boundary commit, whether or not the interval is due.
    pub fn request_commit(&self) {
        // Relaxed: the flag is all that is communicated.
        self.0.commit_requested.store(true, Ordering::Relaxed);
    }

    /// The figures so far.
    pub fn stats(&self) -> Stats {
        lock(&self.0.progress).0
    }

    /// The artifacts of the newest generation that is known to be durable.
    pub fn artifacts(&self) -> Artifacts {
        self.0.gave_handles.store(true, Ordering::SeqCst);
        Artifacts::new(self.shelf(), self.table())
    }

    /// The artifact that was last handed over under this name, durable or not.
    ///
    /// It may wait for the commit in flight. An artifact that still waits for a commit is copied
    /// to scratch space. After the run has closed, only what is durable is left.
    pub fn latest(&self, name: &str) -> Result<Option<Stored>> {
        self.0.gave_handles.store(true, Ordering::SeqCst);
        match self.0.publisher.get().ok().and_then(Weak::upgrade) {
            Some(publisher) => publisher.latest(name),
            None => Ok(self.artifacts().get(name)),
        }
    }

    /// A private folder inside the root, made at the first call. It outlives the run, and a
    /// later run removes it once this process has ended.
    pub fn scratch(&self) -> Result<PathBuf> {
        self.0.shelf.scratch()
    }

    /// Says that a long step is advancing, so that it is not taken for stalled.
    pub fn tick(&self) {
        self.0.instruments.worker.tick();
    }

    /// The same, and names what the step does from now on. A name that the
    /// [board](Board::phase) cannot take shows as `running`.
    pub fn tick_in(&self, phase: &str) {
        let Instruments { board, worker, .. } = &self.0.instruments;
        worker.set_phase(board.phase(phase).unwrap_or(Phase::RUNNING));
        worker.tick();
    }

    /// Says why the run is about to be dropped, for `stepkeep status` and `log`. Only a loop that
    /// you drive needs it: [`Looper::run`](crate::Looper::run) does this for a step's error.
    pub fn note_failure(&self, reason: &str) {
        if let Some(publisher) = self.0.publisher.get().ok().and_then(Weak::upgrade) {
            publisher.journal.note_failure(reason);
        }
    }

    /// The run's board, on which the job's own workers can register. The run's watchdog judges
    /// them, and their ticks count as the run's. It is closed with the run.
    pub fn board(&self) -> Board {
        self.0.instruments.board.clone()
    }

    /// The sampler of the run's process tree. It stops with the run.
    pub fn sampler(&self) -> Sampler {
        self.0.instruments.sampler.clone()
    }

    pub(crate) fn new(shelf: Shelf, instruments: Instruments, publisher: Weak<Publisher>) -> Self {
        Self(Arc::new(Shared {
            shelf: Arc::new(shelf),
            publisher: ProcessLocal::new(publisher),
            instruments,
            commit_requested: AtomicBool::new(false),
            gave_handles: AtomicBool::new(false),
            progress: Mutex::default(),
        }))
    }

    pub(crate) fn shelf(&self) -> &Arc<Shelf> {
        &self.0.shelf
    }

    /// The artifacts that are durable in this root.
    pub(crate) fn table(&self) -> Table {
        lock(&self.0.progress).1.clone()
    }

    pub(crate) fn gave_handles(&self) -> bool {
        self.0.gave_handles.load(Ordering::SeqCst)
    }

    pub(crate) fn take_commit_request(&self) -> bool {
        self.0.commit_requested.swap(false, Ordering::Relaxed)
    }

    pub(crate) fn note_resumed(&self, cursor: usize, table: Table) {
        let mut progress = lock(&self.0.progress);
        (progress.0.durable, progress.0.committed) = (cursor, cursor);
        progress.1 = table;
    }

    pub(crate) fn note_committed(&self, cursor: usize, receipt: Receipt, alone: bool) {
        let (stats, table) = &mut *lock(&self.0.progress);
        stats.committed = cursor;
        if alone {
            stats.durable = cursor;
        }
        stats.commits += 1;
        stats.bytes_written += receipt.written;
        *table = receipt.table;
    }

    pub(crate) fn note_agreed(&self, cursor: usize) {
        lock(&self.0.progress).0.durable = cursor;
    }

    pub(crate) fn note_mirrored(&self, cursor: usize) {
        lock(&self.0.progress).0.mirrored = cursor;
    }

    pub(crate) fn note_blocked(&self, time: Duration) {
        lock(&self.0.progress).0.blocked += time;
    }
}

impl fmt::Debug for CheckpointHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CheckpointHandle")
            .field(&self.stats())
            .finish()
    }
}
