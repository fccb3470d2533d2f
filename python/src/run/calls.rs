//! Makes a run's blocking calls one at a time, and closes the run.
//!
//! A run is closed on a thread of its own, which first waits for the call in progress. So the root
//! is freed whatever becomes of the Python thread that asked for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, RwLock};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use stepkeep::Error;
use tracing::Dispatch;
use tracing::dispatcher::with_default;

use crate::runtime::blocking::{Caller, POLL, interruptible, lock, waiting};
use crate::runtime::errors::invalid;
use crate::runtime::interpreter;
use crate::values::memory;

/// How long an interrupt or a finalizer waits for the run to close. It then closes unattended.
const GRACE: Duration = Duration::from_secs(1);

/// Lends a run's `T` to one call at a time. The default `T` is that of a closed run.
pub(crate) struct Calls<T: Default + Send + 'static> {
    shared: Arc<Shared<T>>,
    pub(crate) caller: Caller,
    busy: AtomicBool,
    closing: AtomicBool,
    /// When an aborted run was first waited for.
    aborted_at: OnceLock<Instant>,
    pid: u32,
}

struct Shared<T> {
    run: Mutex<T>,
    /// Held by each read of an artifact, which keeps the lease meanwhile.
    reads: RwLock<()>,
    closed: (Mutex<bool>, Condvar),
    dispatch: Dispatch,
}

impl<T: Default + Send + 'static> Calls<T> {
    pub(crate) fn new(dispatch: Dispatch) -> Self {
        Self {
            shared: Arc::new(Shared {
                run: Mutex::default(),
                reads: RwLock::default(),
                closed: Default::default(),
                dispatch,
            }),
            caller: Caller::default(),
            busy: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            aborted_at: OnceLock::new(),
            pid: std::process::id(),
        }
    }

    /// Runs `work` on the run. An interrupt aborts it, and closes the run.
    pub(crate) fn make<R: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(&mut T) -> stepkeep::Result<R> + Send + 'static,
    ) -> PyResult<R> {
        if self.is_forked() {
            let pid = self.pid;
            return Err(invalid(&format!(
                "this run belongs to process {pid}; a forked child cannot use it, so send the \
                 child's results to that process"
            )));
        }
        interpreter::hang_if_exiting(py);
        if self.caller.is_aborted() {
            return Err(invalid(
                "this run was interrupted; make a new Run to resume",
            ));
        }
        if self.is_closing() {
            return Err(invalid("the run has ended; make a new Run to resume"));
        }
        // Acquire and release: the next call may come from another thread.
        if self.busy.swap(true, Ordering::Acquire) {
            return Err(invalid(
                "this run is in the middle of another call; drive it from one thread, and do not \
                 call it from on_event or from an adapter",
            ));
        }
        let (shared, caller) = (self.shared.clone(), self.caller.clone());
        let outcome = self.caller.wait_for(py, move || {
            let mut run = lock(&shared.run);
            // Under the lock: a root that was opened after the run had closed would stay held.
            match caller.is_aborted() {
                true => Err(Error::job("the run was interrupted")),
                false => with_default(&shared.dispatch, || work(&mut run)),
            }
        });
        if self.caller.is_aborted() {
            self.begin_closing(py);
            // A disk that hangs must not hold Ctrl-C up, but the caller may free its tensors as
            // soon as we return. Further interrupts stay pending until then.
            while !self.wait(py, POLL) && (!self.is_grace_over() || memory::may_be_freed()) {}
        }
        self.busy.store(false, Ordering::Release);
        interpreter::hang_if_exiting(py);
        outcome
    }

    /// Runs a read of the run's artifacts, which may go on beside a call.
    pub(crate) fn read<R: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce() -> stepkeep::Result<R> + Send + 'static,
    ) -> PyResult<R> {
        let (shared, is_ours) = (self.shared.clone(), !self.is_forked());
        interruptible(py, move || {
            // A forked child may have inherited it locked.
            let _reading = is_ours.then(|| shared.reads.read());
            work()
        })
    }

    /// Closes the run, and waits for that. An interrupt aborts the commit in flight.
    pub(crate) fn close(&self, py: Python) -> PyResult<()> {
        if self.busy.load(Ordering::Acquire) && !self.is_forked() {
            // This may be one of that call's own callbacks.
            self.abandon(py);
            if !interpreter::is_exiting() || self.is_closed() {
                return Ok(());
            }
            self.caller.abort();
        }
        self.begin_closing(py);
        let mut outcome = Ok(());
        while !self.wait(py, POLL) && !self.is_grace_over() {
            if outcome.is_ok() {
                outcome = py.check_signals().inspect_err(|_| self.caller.abort());
            }
        }
        outcome
    }

    /// Closes the run from a finalizer. That may be running on the commit's own thread, or under
    /// a lock that the commit needs for its events, so the wait is short.
    pub(crate) fn abandon(&self, py: Python) {
        if self.begin_closing(py) {
            self.wait(py, GRACE);
        }
    }

    pub(crate) fn wait_until_closed(&self, py: Python) -> PyResult<()> {
        while !self.wait(py, POLL) {
            py.check_signals()?;
        }
        Ok(())
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing.load(Ordering::SeqCst)
    }

    /// Whether the root is free. In a forked child it is true, since that has nothing to close.
    pub(crate) fn is_closed(&self) -> bool {
        self.is_forked() || *lock(&self.shared.closed.0)
    }

    /// Starts the closing thread. Returns whether this call was the first to do so.
    fn begin_closing(&self, py: Python) -> bool {
        if self.is_forked() || self.closing.swap(true, Ordering::SeqCst) {
            return false;
        }
        let shared = self.shared.clone();
        let thread = std::thread::Builder::new().name("stepkeep-close".into());
        if thread.spawn(move || shared.close()).is_err() {
            py.detach(|| self.shared.close());
        }
        true
    }

    /// Waits up to `most`, and returns whether the run has closed.
    fn wait(&self, py: Python, most: Duration) -> bool {
        let (closed, changed) = &self.shared.closed;
        if !self.is_closed() {
            waiting(py, || {
                drop(changed.wait_timeout_while(lock(closed), most, |closed| !*closed))
            });
        }
        self.is_closed()
    }

    fn is_grace_over(&self) -> bool {
        self.caller.is_aborted() && self.aborted_at.get_or_init(Instant::now).elapsed() > GRACE
    }

    fn is_forked(&self) -> bool {
        self.pid != std::process::id()
    }
}

impl<T: Default> Shared<T> {
    fn close(&self) {
        let close = || with_default(&self.dispatch, || *lock(&self.run) = T::default());
        // Those who wait must hear of the end also after a panic, which has printed itself.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(close));
        drop(self.reads.write());
        *lock(&self.closed.0) = true;
        self.closed.1.notify_all();
    }
}

impl<T: Default + Send + 'static> Drop for Calls<T> {
    fn drop(&mut self) {
        Python::attach(|py| self.abandon(py));
    }
}
