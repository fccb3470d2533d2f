//! Checking a board, now or on a thread, and telling of what was found.

mod health;

use std::fmt;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use self::health::{Findings, HealthTracker, Limits};
use super::board::Board;
use super::process::now_ms;
use super::report::{Health, Report};
use crate::sys::host::{Host, OsHost, Task};
use crate::sys::process_local::ProcessLocal;
use crate::sys::sync::lock;
use crate::{Error, Result, events};

/// Reads a board, frees the slots and locks of the dead, and logs a warning for each job whose
/// worker has just stalled or died. Dropping it stops its thread.
#[must_use = "nothing happens until `check` or `start`"]
pub struct Watchdog {
    checker: Checker,
    thread: Mutex<Option<Thread>>,
}

/// A tuple drops in order: hang up, then wait.
type Thread = ProcessLocal<(Sender<()>, Task)>;

type Callback<T> = Arc<dyn Fn(&T) + Send + Sync>;

#[derive(Clone)]
struct Checker {
    board: Board,
    limits: Limits,
    tracker: Arc<ProcessLocal<Mutex<HealthTracker>>>,
    on_change: Callback<[Report]>,
    on_trouble: Callback<Report>,
    warn: Callback<str>,
}

impl Watchdog {
    /// A watchdog for which no worker stalls, and one is dead after 10 s of silence.
    pub fn new(board: &Board) -> Self {
        let checker = Checker {
            board: board.clone(),
            limits: Limits {
                stall_after: None,
                dead_after: Duration::from_secs(10),
            },
            tracker: Arc::new(ProcessLocal::new(Mutex::default())),
            on_change: Arc::new(|_| {}),
            on_trouble: Arc::new(|_| {}),
            warn: Arc::new(events::warn),
        };
        Self {
            checker,
            thread: Mutex::default(),
        }
    }

    /// How long a job may go with no tick and no change of phase.
    pub fn stall_after(mut self, time: Duration) -> Self {
        self.checker.limits.stall_after = Some(time);
        self
    }

    /// How long a worker's heartbeat may be silent. It beats four times a second.
    pub fn dead_after(mut self, time: Duration) -> Self {
        self.checker.limits.dead_after = time;
        self
    }

    /// Calls back with the live workers that have a slot, whenever one has come or gone.
    pub fn on_change(mut self, callback: impl Fn(&[Report]) + Send + Sync + 'static) -> Self {
        self.checker.on_change = Arc::new(callback);
        self
    }

    /// Calls back once for each stall and each death.
    pub fn on_trouble(mut self, callback: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.checker.on_trouble = Arc::new(callback);
        self
    }

    /// Gives the warnings of stalls and deaths to `warn`, in place of the log.
    pub(crate) fn warning_to(mut self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.checker.warn = Arc::new(warn);
        self
    }

    /// Judges every worker, in the order of the slots. If one is silent, it waits half a second
    /// and looks again, since the whole machine may have been paused. A forked child sees none.
    pub fn check(&self) -> Vec<Report> {
        self.check_with(&now_ms, &std::thread::sleep)
    }

    pub(super) fn check_with(
        &self,
        now: &dyn Fn() -> u64,
        sleep: &dyn Fn(Duration),
    ) -> Vec<Report> {
        self.checker.check(now, sleep)
    }

    /// Checks on a thread, at an interval of at least 10 ms. It does nothing if that is running.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the thread cannot be started.
    pub fn start(&self, interval: Duration) -> Result<()> {
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let (checker, (stop, stopped)) = (self.checker.clone(), mpsc::channel());
            let interval = interval.max(Duration::from_millis(10));
            let watch = move || loop {
                checker.check(&now_ms, &std::thread::sleep);
                if stopped.recv_timeout(interval) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            };
            let task = OsHost::new().spawn("stepkeep-watchdog", Box::new(watch));
            let task = task.map_err(|cause| Error::system("start the watchdog", cause))?;
            *thread = Some(ProcessLocal::new((stop, task)));
        }
        Ok(())
    }

    /// Stops the thread, and waits for a callback on it to return. It can start again.
    pub fn stop(&self) {
        let thread = lock(&self.thread).take();
        drop(thread);
    }
}

impl Checker {
    fn check(&self, now: &dyn Fn() -> u64, sleep: &dyn Fn(Duration)) -> Vec<Report> {
        let (Some(memory), Ok(tracker)) = (self.board.memory(), self.tracker.get()) else {
            return Vec::new();
        };
        let Findings {
            reports,
            trouble,
            changed,
        } = lock(tracker).check(memory, self.limits, now, sleep);
        for report in trouble {
            // The workers of a pool may simply end between jobs.
            if report.job_s.is_some() {
                (self.warn)(&report.to_string());
            }
            (self.on_trouble)(&report);
        }
        if changed {
            let is_live = |report: &&Report| report.slot.is_some() && report.health != Health::Dead;
            (self.on_change)(&Vec::from_iter(reports.iter().filter(is_live).cloned()));
        }
        reports
    }
}

impl fmt::Debug for Watchdog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watchdog")
            .field(&self.checker.board)
            .finish()
    }
}
