//! The supervisor's settings.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::time::Duration;

use super::stall::Limits;

/// How [`run`](super::run) looks after a job.
#[derive(Debug, Clone)]
#[must_use]
pub struct RunOptions {
    pub(super) max_restarts: Option<u32>,
    pub(super) patience: u32,
    pub(super) max_wait: Duration,
    pub(super) stall: Limits,
    pub(super) requeue: bool,
    pub(super) on_give_up: Option<OsString>,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            max_restarts: None,
            patience: 3,
            max_wait: Duration::from_secs(3600),
            stall: Limits::default(),
            requeue: false,
            on_give_up: None,
        }
    }
}

impl RunOptions {
    /// How often the job may be started again. By default there is no limit.
    pub fn max_restarts(mut self, restarts: u32) -> Self {
        self.max_restarts = Some(restarts);
        self
    }

    /// Gives up after this many attempts in a row with no new commit. The default is 3.
    pub fn patience(mut self, attempts: NonZeroU32) -> Self {
        self.patience = attempts.get();
        self
    }

    /// How long to go on trying while the root is busy or the mirror is out of reach. Such
    /// attempts count toward no other limit. The default is an hour.
    pub fn max_wait(mut self, limit: Duration) -> Self {
        self.max_wait = limit;
        self
    }

    /// Kills the job, and starts it again, after this long with no tick and no boundary. The time
    /// before its first step and after its last does not count. By default it is off.
    pub fn stall(mut self, limit: Duration) -> Self {
        self.stall.step = Some(limit);
        self
    }

    /// Kills the job, and starts it again, after this long with no progress before its first step,
    /// while it loads and restores. By default it is off.
    pub fn stall_loading(mut self, limit: Duration) -> Self {
        self.stall.loading = Some(limit);
        self
    }

    /// Kills the job, and starts it again, after this long with no progress after its last step,
    /// while it writes its output. By default it is off.
    pub fn stall_export(mut self, limit: Duration) -> Self {
        self.stall.export = Some(limit);
        self
    }

    /// In a Slurm batch job: requeues it if its allocation ends before its work does.
    pub fn requeue(mut self, requeue: bool) -> Self {
        self.requeue = requeue;
        self
    }

    /// A shell command to run if the job is given up, or cannot be started. It finds the root in
    /// `STEPKEEP_ROOT` and the reason in `STEPKEEP_REASON`, and is killed after 5 minutes.
    pub fn on_give_up(mut self, command: impl Into<OsString>) -> Self {
        self.on_give_up = Some(command.into());
        self
    }
}
