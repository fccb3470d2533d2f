//! Watching and steering a checkpoint after the loop has taken it.

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::commit::committer::PendingArtifacts;
use super::progress::{Progress, Stats};
use super::reporter::Reporter;
use super::stored::{Artifacts, Stored};
use crate::Result;
use crate::monitor::Instruments;
use crate::state::Device;
use crate::store::Journal;
use crate::sys::process_local::ProcessLocal;
use crate::sys::sync::lock;
use crate::usage::Sampler;
use crate::workers::{Board, Phase};

/// A handle to a [`Checkpoint`](crate::Checkpoint). It is cheap to clone, works from any thread,
/// and outlives the run without keeping its lease.
#[derive(Clone)]
pub struct CheckpointHandle(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) progress: Arc<Progress>,
    journal: Arc<Journal>,
    instruments: Instruments,
    /// Set once the run has started.
    pending: OnceLock<ProcessLocal<PendingArtifacts>>,
    commit_requested: AtomicBool,
    /// Whether the caller has taken handles from here, and so may list artifacts by them.
    gave_handles: AtomicBool,
}

impl CheckpointHandle {
    /// Makes the next boundary commit, whether or not the interval is due.
    pub fn request_commit(&self) {
        // Relaxed: the flag is all that is communicated.
        self.0.commit_requested.store(true, Ordering::Relaxed);
    }

    /// The figures so far.
    pub fn stats(&self) -> Stats {
        self.0.progress.stats()
    }

    /// The artifacts of the newest generation that is known to be durable.
    pub fn artifacts(&self) -> Artifacts {
        self.0.gave_handles.store(true, Ordering::SeqCst);
        self.0.progress.artifacts()
    }

    /// The artifact that was last handed over under this name, durable or not.
    ///
    /// It may wait for the commit in flight. An artifact that still waits for a commit is copied
    /// to scratch space. After the run has closed, only what is durable is left.
    ///
    /// # Errors
    ///
    /// [`Storage`](crate::Error::Storage) if an artifact that waits for a commit cannot be copied,
    /// and [`Invalid`](crate::Error::Invalid) if it was refused.
    pub fn latest(&self, name: &str) -> Result<Option<Stored>> {
        self.0.gave_handles.store(true, Ordering::SeqCst);
        let pending = self.0.pending.get().and_then(|pending| pending.get().ok());
        let waiting = pending.and_then(|pending| pending.get(name));
        waiting.unwrap_or_else(|| Ok(self.artifacts().get(name)))
    }

    /// A private folder inside the root, made at the first call. It outlives the run, and a
    /// later run removes it once this process has ended.
    ///
    /// # Errors
    ///
    /// [`Storage`](crate::Error::Storage) if the folder cannot be made.
    pub fn scratch(&self) -> Result<PathBuf> {
        self.0.progress.reader.scratch()
    }

    /// Where this resume [puts](crate::Config::device_map) what the checkpoint had on `stored`.
    /// The state's tensors and devices have been moved already, so this is for a device that the job
    /// noted elsewhere, as in an artifact. It answers from [`Adapter::restore`](crate::Adapter::restore) on.
    pub fn device_for(&self, stored: &Device) -> Device {
        let placement = self.0.progress.placement.get();
        placement.map_or_else(|| stored.clone(), |placement| placement.device_for(stored))
    }

    /// Keeps a number with the step that is running, such as its loss, for `stepkeep log`. It is
    /// durable with that step, and replaces an earlier one of the same name. A step that a fork
    /// replays keeps the numbers that it had.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::Error::Invalid) before the run has started and after its last step, and
    /// for a name above the [limit](crate::limits::NAME_BYTES).
    pub fn log(&self, name: &str, value: f64) -> Result<()> {
        self.log_at(None, name, value)
    }

    /// For bindings: like [`CheckpointHandle::log`], for the step at a position.
    ///
    /// # Errors
    ///
    /// Those of [`CheckpointHandle::log`].
    #[doc(hidden)]
    pub fn log_at(&self, position: Option<u64>, name: &str, value: f64) -> Result<()> {
        lock(&self.0.progress.log).add(position, name, value)
    }

    /// Says that a long step is advancing, so that it is not taken for stalled.
    pub fn tick(&self) {
        self.0.instruments.worker.tick();
    }

    /// Says that a long step is advancing, and names what it does from now on. A name that the
    /// [board](Board::phase) cannot take shows as `running`.
    pub fn tick_in(&self, phase: &str) {
        let Instruments { board, worker, .. } = &self.0.instruments;
        worker.set_phase(board.phase(phase).unwrap_or(Phase::RUNNING));
        worker.tick();
    }

    /// Says why the run is about to be dropped, for `stepkeep status` and `log`. Only a loop that
    /// you drive needs it: [`Looper::run`](crate::Looper::run) does this for a step's error.
    pub fn note_failure(&self, reason: &str) {
        self.0.journal.note_failure(reason);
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

    pub(super) fn new(reporter: &Reporter) -> Self {
        Self(Arc::new(Shared {
            progress: reporter.progress.clone(),
            journal: reporter.journal.clone(),
            instruments: reporter.watch.instruments.clone(),
            pending: OnceLock::new(),
            commit_requested: AtomicBool::new(false),
            gave_handles: AtomicBool::new(false),
        }))
    }

    pub(super) fn show_pending(&self, pending: PendingArtifacts) {
        self.0.pending.get_or_init(|| ProcessLocal::new(pending));
    }

    pub(super) fn gave_handles(&self) -> bool {
        self.0.gave_handles.load(Ordering::SeqCst)
    }

    pub(super) fn take_commit_request(&self) -> bool {
        self.0.commit_requested.swap(false, Ordering::Relaxed)
    }

    pub(super) fn note_blocked(&self, time: Duration) {
        self.0.progress.update(|stats| stats.blocked += time);
    }
}

impl fmt::Debug for CheckpointHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CheckpointHandle")
            .field(&self.stats())
            .finish()
    }
}
