//! Where a run says what it is doing: its journal, its monitor and its figures.

use std::sync::Arc;

use super::config::Config;
use super::progress::Progress;
use crate::events;
use crate::monitor::Watch;
use crate::store::{ArtifactReader, Journal, Lease, LeasedRoot};
use crate::sys::disk::Disk;

pub(super) struct Reporter {
    pub(super) journal: Arc<Journal>,
    pub(super) progress: Arc<Progress>,
    pub(super) watch: Watch,
    // Last, so that the run's last words reach the journal under the lease.
    _lease: Arc<Lease>,
}

impl Reporter {
    /// Handles read artifacts through `disk`, which no abort of the run may affect.
    pub(super) fn new(
        leased: &LeasedRoot,
        config: &Config,
        disk: Arc<dyn Disk>,
        is_alone: bool,
    ) -> Self {
        let workspace = leased.workspace();
        let journal = Arc::new(Journal::new(workspace.clone()));
        Self {
            progress: Arc::new(Progress::new(
                ArtifactReader::for_run(workspace, disk),
                is_alone,
            )),
            watch: match config.watch {
                true => Watch::start(workspace, &journal, config.stall_after),
                false => Watch::off(),
            },
            journal,
            _lease: leased.lease.clone(),
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.journal.end(self.progress.stats().durable() as u64);
    }
}

/// Warns that this run's retention drops the generations at `cursors`. `from` names a mirror, or is
/// empty for the root.
pub(super) fn warn_of_surplus(from: &str, cursors: &[u64]) {
    events::warn(&format!(
        "this run keeps fewer checkpoints than the last, so its first commit drops those after \
         these steps{from}: {}; to keep them, kill the job now (kill -9, since a stop commits \
         too), and raise keep_last or set keep_every",
        events::list(cursors)
    ));
}
