//! How far a run has got, shared by the loop, its threads and its handles.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::step_log::StepLog;
use super::stored::Artifacts;
use crate::devices::Placement;
use crate::store::{ArtifactReader, Receipt, Table};
use crate::sys::sync::lock;

/// What a checkpoint has done in this attempt.
#[derive(Debug, Clone, Copy, Default)]
pub struct Stats {
    pub(super) durable: usize,
    /// How many steps are durable in this root, whatever the other ranks hold.
    pub(super) committed: usize,
    pub(super) mirrored: usize,
    commits: u64,
    bytes_written: u64,
    pub(super) blocked: Duration,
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

pub(super) struct Progress {
    pub(super) reader: Arc<ArtifactReader>,
    /// Whether commits and uploads count at once. In a group they do once the ranks have compared them.
    counts_at_once: bool,
    /// The figures, and the artifacts that are durable in this root.
    state: Mutex<(Stats, Table)>,
    pub(super) log: Mutex<StepLog>,
    /// Set just before a restore.
    pub(super) placement: OnceLock<Placement>,
}

impl Progress {
    pub(super) fn new(reader: ArtifactReader, counts_at_once: bool) -> Self {
        Self {
            reader: Arc::new(reader),
            counts_at_once,
            state: Mutex::default(),
            log: Mutex::default(),
            placement: OnceLock::new(),
        }
    }

    pub(super) fn stats(&self) -> Stats {
        lock(&self.state).0
    }

    pub(super) fn table(&self) -> Table {
        lock(&self.state).1.clone()
    }

    pub(super) fn artifacts(&self) -> Artifacts {
        Artifacts::new(&self.reader, self.table())
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Stats)) {
        change(&mut lock(&self.state).0);
    }

    pub(super) fn note_resumed(&self, cursor: usize, artifacts: Table) {
        let (stats, table) = &mut *lock(&self.state);
        (stats.durable, stats.committed, *table) = (cursor, cursor, artifacts);
    }

    pub(super) fn note_uploaded(&self, cursor: u64) {
        if self.counts_at_once {
            self.update(|stats| stats.mirrored = cursor as usize);
        }
    }

    pub(super) fn note_committed(&self, cursor: usize, receipt: Receipt) {
        let (stats, table) = &mut *lock(&self.state);
        stats.committed = cursor;
        if self.counts_at_once {
            stats.durable = cursor;
        }
        stats.commits += 1;
        stats.bytes_written += receipt.written;
        *table = receipt.table;
    }
}
