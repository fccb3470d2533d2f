//! Work that a step starts and does not wait for.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::sys::sync;
use crate::sys::sync::lock;
use crate::{Error, Result};

type Wait = Box<dyn FnOnce() -> Result<()> + Send>;

/// The background work of a run, such as packing a layer while the next one starts. A commit
/// waits for all of it. Clones act on the same run, from any thread.
///
/// Once such work has failed the job's state is in doubt, so the run commits nothing more.
#[derive(Clone, Default)]
pub struct Deferred(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waits: VecDeque<Wait>,
    failed: bool,
}

impl Deferred {
    /// Runs `work` on a thread of its own.
    pub fn spawn(&self, work: impl FnOnce() -> Result<()> + Send + 'static) {
        let thread = sync::spawn("stepkeep-deferred", work);
        self.wait_for(move || {
            let thread = thread.map_err(|cause| Error::system("start deferred work", cause))?;
            thread.join().unwrap_or_else(|panic| {
                let message = sync::panic_message(&*panic);
                Err(Error::job(format!("deferred work panicked: {message}")))
            })
        });
    }

    /// Registers work that runs elsewhere, such as in a pool or on a GPU stream. `wait` is
    /// called on the loop's thread, and returns the work's result once it has ended.
    pub fn wait_for(&self, wait: impl FnOnce() -> Result<()> + Send + 'static) {
        lock(&self.0).waits.push_back(Box::new(wait));
    }

    /// Waits for all work, also what is added meanwhile, and only then reports the first failure.
    pub(super) fn quiesce(&self) -> Result<()> {
        let mut outcome = Ok(());
        // The lock is not held during a wait: the work may add more.
        while let Some(wait) = self.pop() {
            outcome = outcome.and(wait());
        }
        lock(&self.0).failed |= outcome.is_err();
        outcome
    }

    pub(super) fn is_idle(&self) -> bool {
        lock(&self.0).waits.is_empty()
    }

    fn pop(&self) -> Option<Wait> {
        lock(&self.0).waits.pop_front()
    }

    /// Fails if any work has failed, even if that was reported before.
    pub(super) fn check_unfailed(&self) -> Result<()> {
        match lock(&self.0).failed {
            true => Err(Error::invalid(
                "deferred work of this run has failed, so its state cannot be trusted; start \
                 again from the last commit, by running the job again",
            )),
            false => Ok(()),
        }
    }
}

impl fmt::Debug for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deferred").finish_non_exhaustive()
    }
}
