//! Runs a blocking call without the GIL, so that Ctrl-C still works.
//!
//! Python handles signals only on its main thread, between bytecodes. So the library's call runs
//! on a thread of its own, while the calling thread polls for signals and runs the callbacks.
//! Those stay on the caller's thread because torch keeps its device and modes there.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use stepkeep::Error;

use super::errors::{Raise, internal};
use super::interpreter::guarded;

pub(crate) const POLL: Duration = Duration::from_millis(20);

thread_local! {
    static IS_WAITING: Arc<AtomicBool> = Arc::default();
}

/// A flag that is set while this thread waits for the library.
pub(crate) fn waiting_flag() -> Arc<AtomicBool> {
    // A run may be closed while its thread ends.
    IS_WAITING.try_with(Arc::clone).unwrap_or_default()
}

/// Runs a wait for the library, without the GIL.
pub(crate) fn waiting<T: Send>(py: Python, wait: impl FnOnce() -> T + Send) -> T {
    let flag = waiting_flag();
    py.detach(|| {
        flag.store(true, Ordering::SeqCst);
        let outcome = wait();
        flag.store(false, Ordering::SeqCst);
        outcome
    })
}

type Callback = Box<dyn FnOnce(Python) + Send>;

/// A channel to the Python thread that is waiting for the current call.
#[derive(Clone, Default)]
pub(crate) struct Caller {
    callbacks: Arc<Mutex<Option<Sender<Option<Callback>>>>>,
    /// Set for good by an interrupt.
    pub(crate) aborted: Arc<AtomicBool>,
}

impl Caller {
    /// Runs `callback` on that thread, and waits for it.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        callback: impl FnOnce(Python) -> PyResult<T> + Send + 'static,
    ) -> stepkeep::Result<T> {
        let (reply, result) = mpsc::channel();
        if let Some(caller) = &*lock(&self.callbacks) {
            let _ = caller.send(Some(Box::new(move |py| drop(reply.send(callback(py))))));
        } else {
            drop(reply);
        }
        loop {
            match result.recv_timeout(POLL) {
                Ok(result) => return result.map_err(Error::job),
                Err(RecvTimeoutError::Timeout) if !self.is_aborted() => {}
                Err(_) => return Err(Error::job("the run was interrupted")),
            }
        }
    }

    /// Runs `work` on another thread. If a signal handler raises meanwhile, this aborts and returns
    /// that exception at once, while `work` may still be running.
    pub(crate) fn wait_for<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce() -> stepkeep::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (sender, mut callbacks) = mpsc::channel();
        *lock(&self.callbacks) = Some(sender.clone());
        let (reply, result) = mpsc::channel();
        let done = Done(sender);
        std::thread::Builder::new()
            .name("stepkeep-call".into())
            .spawn(move || {
                let _done = done;
                let _ = reply.send(work());
            })?;

        guarded(|| {
            loop {
                let callbacks = &mut callbacks;
                match waiting(py, move || callbacks.recv_timeout(POLL)) {
                    Ok(Some(callback)) => callback(py),
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => break,
                    Err(RecvTimeoutError::Timeout) => {
                        py.check_signals().inspect_err(|_| self.abort())?;
                    }
                }
            }
            let panicked = |_| internal("stepkeep panicked, as shown above");
            result.try_recv().map_err(panicked)?.raise()
        })
    }

    pub(crate) fn abort(&self) {
        // SeqCst: before the caller can touch the memory that a commit may be reading.
        self.aborted.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::SeqCst)
    }
}

/// Tells the caller that the work has ended, also if it panicked.
struct Done(Sender<Option<Callback>>);

impl Drop for Done {
    fn drop(&mut self) {
        let _ = self.0.send(None);
    }
}

/// Runs read-only work, which can simply be left behind on Ctrl-C.
pub(crate) fn interruptible<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> stepkeep::Result<T> + Send + 'static,
) -> PyResult<T> {
    Caller::default().wait_for(py, work)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
