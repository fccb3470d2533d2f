//! The committing side: making a draft durable, on the loop's thread or behind it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use super::disk_forecast::Forecast;
use super::staging;
use crate::checkpoint::config::Config;
use crate::checkpoint::handle::CheckpointHandle;
use crate::checkpoint::mirroring::Mirroring;
use crate::checkpoint::stored::Stored;
use crate::events::{self, Event};
use crate::monitor::Instruments;
use crate::store::{Changes, Draft, Journal, Put, Root, Shelf, Workspace, Writer};
use crate::sys::sync::lock;
use crate::{Error, Result};

/// Owns the writer. Whoever needs both locks takes `core` first.
pub(crate) struct Publisher {
    /// Set once the run has begun. First, so that uploads end before the lease does.
    pub(crate) mirroring: OnceLock<Mirroring>,
    pub(crate) root: Root,
    pub(crate) journal: Arc<Journal>,
    pub(crate) handle: CheckpointHandle,
    pub(crate) workspace: Arc<Workspace>,
    /// The staging budget, if the caller set one.
    pub(crate) budget: Option<usize>,
    memory_may_move: bool,
    /// Changes to the artifacts that no commit has made durable or is working on.
    pending: Mutex<Changes>,
    /// Held for the whole of a commit.
    core: Mutex<Core>,
}

pub(crate) struct Core {
    pub(crate) writer: Writer,
    /// The commit that is about to be made.
    pub(crate) draft: Option<Draft>,
    pub(crate) forecast: Option<Forecast>,
    /// Whether a commit counts as soon as it is durable here, there being no other rank.
    pub(crate) alone: bool,
}

/// What led up to a commit.
#[derive(Clone)]
pub(crate) struct Timing {
    /// When the loop stopped for it.
    pub(crate) began: Duration,
    /// The seconds that the steps before it took.
    pub(crate) steps: Vec<f64>,
}

impl Publisher {
    pub(crate) fn new(
        writer: Writer,
        shelf: Shelf,
        journal: Arc<Journal>,
        instruments: Instruments,
        config: &Config,
    ) -> Arc<Self> {
        Arc::new_cyclic(|publisher| Self {
            mirroring: OnceLock::new(),
            root: writer.root().clone(),
            workspace: writer.workspace().clone(),
            journal,
            handle: CheckpointHandle::new(shelf, instruments, publisher.clone()),
            budget: config.staging_bytes,
            memory_may_move: config.memory_may_move,
            pending: Mutex::default(),
            core: Mutex::new(Core {
                writer,
                draft: None,
                forecast: None,
                alone: true,
            }),
        })
    }

    pub(crate) fn core(&self) -> MutexGuard<'_, Core> {
        lock(&self.core)
    }

    pub(crate) fn pending(&self) -> MutexGuard<'_, Changes> {
        lock(&self.pending)
    }

    /// Commits the draft, and returns the time until it was durable. `blocked` is the loop's
    /// time, if it has gone on already.
    pub(crate) fn publish(&self, timing: &Timing, blocked: Option<Duration>) -> Result<Duration> {
        let mut core = self.core();
        let Core {
            writer,
            draft: Some(draft),
            ..
        } = &mut *core
        else {
            return Err(Error::invalid("there is no capture to commit"));
        };
        let cursor = draft.cursor as usize;
        let receipt = writer.commit(draft);
        let receipt = receipt.map_err(|error| self.failed(&mut core, cursor, error))?;
        core.draft = None;

        let durable = self.root.host.now().saturating_sub(timing.began);
        let message = format!("committed {cursor}");
        let event = Event::new("checkpoint_committed", cursor as u64, message)
            .with("continuation", receipt.continuation)
            .with("artifacts", receipt.table.size())
            .with("bytes_written", receipt.written)
            .with("bytes_reused", receipt.reused)
            .with("blocked_s", blocked.unwrap_or(durable).as_secs_f64())
            .with("durable_s", durable.as_secs_f64())
            .with("steps_s", &timing.steps);
        let free = || self.root.disk.free_space(&self.root.path).ok();
        let shortage = core
            .forecast
            .as_mut()
            .and_then(|f| f.check(cursor as u64, &receipt, free));
        self.handle.note_committed(cursor, receipt, core.alone);
        let mirroring = self.mirroring.get();
        let to_mirror = mirroring
            .filter(|_| core.alone)
            .and_then(|_| core.writer.pin_head());
        drop(core);
        self.journal.record(&match mirroring {
            Some(Mirroring { uploader, .. }) => {
                uploader.address().stamp(event, uploader.mirrored())
            }
            None => event,
        });
        if let Some((mirroring, head)) = mirroring.zip(to_mirror) {
            mirroring.follow(head);
        }
        if let Some(shortage) = shortage {
            events::warn(&format!(
                "{} may fill up: {shortage}",
                self.root.path.display()
            ));
        }
        Ok(durable)
    }

    /// Keeps the artifacts of a failed commit for the next one, and reports the failure.
    pub(crate) fn failed(&self, core: &mut Core, cursor: usize, error: Error) -> Error {
        if let Some(Draft { changes, .. }) = core.draft.take() {
            let mut pending = self.pending();
            let since = std::mem::replace(&mut *pending, changes);
            pending.extend(since);
        }
        self.secure_pending(core);
        let event = Event::failure("checkpoint_commit_failed", cursor as u64, &error);
        self.journal.record(&event);
        error
    }

    /// After a failure, makes what is pending safe from a caller that goes on.
    pub(crate) fn secure_pending(&self, core: &Core) {
        staging::rescue(
            &mut self.pending(),
            staging::budget(self.budget),
            self.memory_may_move,
            &core.writer,
        );
    }

    /// The artifact of this name as the next commit would store it.
    pub(crate) fn latest(&self, name: &str) -> Result<Option<Stored>> {
        let stored = |put: &Put| Stored::uncommitted(self.handle.shelf(), put);
        // Looked at first on its own, to spare the wait for a commit in flight.
        if let Some(put) = self.pending().get(name) {
            return put.map(stored).transpose();
        }
        let core = self.core();
        let (pending, draft) = (self.pending(), core.draft.as_ref());
        match pending.get(name).or_else(|| draft?.changes.get(name)) {
            Some(put) => put.map(stored).transpose(),
            None => Ok(self.handle.artifacts().get(name)),
        }
    }
}
