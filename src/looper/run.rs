//! Driving a plan: our runner, or the caller's own loop.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::deferred::Deferred;
use super::extension::{Boundary, End, Extension, Outcome};
use super::plan::{Plan, Step};
use super::signals::{Handler, Signal};
use super::stop::{StopHandle, StopReason};
use crate::{Error, Result, events};

/// A plan and its extensions, ready to run over a job of type `J`.
#[must_use = "nothing happens until `run` or `start`"]
pub struct Looper<'a, J: ?Sized> {
    plan: Plan,
    extensions: Vec<Box<dyn Extension<J> + Send + 'a>>,
    stop: StopHandle,
    deferred: Deferred,
    handlers: Vec<Handler>,
}

impl<'a, J: ?Sized> Looper<'a, J> {
    /// A loop over `plan`, with no extension.
    pub fn new(plan: Plan) -> Self {
        Self::with_stop_handle(plan, StopHandle::default())
    }

    /// A loop that obeys a stop handle which was made before the plan was known.
    #[doc(hidden)]
    pub fn with_stop_handle(plan: Plan, stop: StopHandle) -> Self {
        Self {
            plan,
            extensions: Vec::new(),
            stop,
            deferred: Deferred::default(),
            handlers: Vec::new(),
        }
    }

    /// Adds an extension, or a `&mut` to one.
    pub fn with(mut self, extension: impl Extension<J> + Send + 'a) -> Self {
        self.extensions.push(Box::new(extension));
        self
    }

    /// Makes these signals ask for a stop, from now until the run ends. A handler that the
    /// program had is still called, and is put back afterwards.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the system refuses a handler.
    pub fn stop_on_signals(mut self, signals: impl IntoIterator<Item = Signal>) -> Result<Self> {
        for signal in signals {
            self.handlers.push(self.stop.signals().listen(signal)?);
        }
        Ok(self)
    }

    /// A handle that stops this run.
    pub fn stop_handle(&self) -> StopHandle {
        self.stop.clone()
    }

    /// A handle through which steps leave work running in the background.
    pub fn deferred(&self) -> Deferred {
        self.deferred.clone()
    }

    /// Calls `work` for each step that is still to do. An error ends the run at once, and
    /// nothing of the step that failed is committed.
    ///
    /// # Errors
    ///
    /// The first error of `work`, of deferred work or of an extension, unchanged, and those of
    /// [`Looper::start`].
    pub fn run(
        self,
        job: &mut J,
        mut work: impl FnMut(&mut J, &Step) -> Result<()>,
    ) -> Result<Outcome> {
        let mut run = self.start(job)?;
        while let Some(step) = run.next_step() {
            if let Err(error) = work(job, &step).and_then(|()| run.boundary(job, &step)) {
                let cursor = run.cursor();
                return run.looper.end(job, cursor, Err(error));
            }
        }
        run.finish(job)
    }

    /// Starts the extensions, for a program that has its own loop.
    ///
    /// # Errors
    ///
    /// An extension's error, unchanged. [`Error::Invalid`] if two extensions want to start at
    /// different cursors, or one wants to start beyond the plan.
    pub fn start(mut self, job: &mut J) -> Result<Run<'a, J>> {
        let mut cursor = None;
        let mut waiting = std::mem::take(&mut self.extensions).into_iter();
        let started = waiting.try_for_each(|mut extension| {
            extension.receive_stop_handle(self.stop.clone());
            let wish = extension.start(job, &self.plan)?;
            self.extensions.push(extension);
            cursor = agree(cursor, wish, self.plan.len())?;
            Ok(())
        });
        let cursor = cursor.unwrap_or(0);
        match started {
            Ok(()) => Ok(Run {
                looper: self,
                cursor: Arc::new(cursor.into()),
                stopping: None,
                begun: false,
            }),
            Err(error) => Err(self.fail(job, cursor, error)),
        }
    }

    fn end(mut self, job: &mut J, cursor: usize, outcome: Result<Outcome>) -> Result<Outcome> {
        let settled = outcome.and_then(|outcome| {
            self.deferred.quiesce()?;
            self.deferred.check_unfailed()?;
            Ok(outcome)
        });
        let end = match settled {
            Ok(outcome) => End {
                cursor,
                outcome: Some(outcome),
                failure: String::new(),
            },
            Err(error) => return Err(self.fail(job, cursor, error)),
        };
        while !self.extensions.is_empty() {
            if let Err(error) = self.extensions.remove(0).finish(job, &end) {
                return Err(self.fail(job, cursor, error));
            }
        }
        settled
    }

    /// Ends the run because of `error`. Further errors can only be logged.
    fn fail(self, job: &mut J, cursor: usize, error: Error) -> Error {
        let end = End {
            cursor,
            outcome: None,
            failure: error.to_string(),
        };
        let quiesced = self.deferred.quiesce();
        let finished = self.extensions.into_iter().map(|mut e| e.finish(job, &end));
        for later in std::iter::once(quiesced)
            .chain(finished)
            .filter_map(Result::err)
        {
            events::warn(&format!("while the run ended after another error: {later}"));
        }
        error
    }
}

fn agree(so_far: Option<usize>, wish: Option<usize>, steps: usize) -> Result<Option<usize>> {
    match (so_far, wish) {
        (_, Some(wish)) if wish > steps => Err(Error::invalid(format!(
            "an extension wants to start after {wish} steps, but the plan has {steps}"
        ))),
        (Some(one), Some(other)) if one != other => Err(Error::invalid(format!(
            "two extensions disagree on where to start: after {one} steps, and after {other}"
        ))),
        _ => Ok(so_far.or(wish)),
    }
}

/// A loop that has started, and that the caller drives.
///
/// ```
/// # use stepkeep::{Looper, Plan};
/// # let mut job = ();
/// let mut run = Looper::new(Plan::numbered("layer", 3)?).start(&mut job)?;
/// while let Some(step) = run.next_step() {
///     // Do the step's work here.
///     run.boundary(&mut job, &step)?;
/// }
/// assert!(run.finish(&mut job)?.is_finished());
/// # Ok::<(), stepkeep::Error>(())
/// ```
///
/// Dropping it, as `?` does, drops the extensions. A checkpoint then waits for the commit in
/// flight and frees its root, but can only log an error.
#[must_use = "call `finish`, which reports the errors of background work"]
pub struct Run<'a, J: ?Sized> {
    looper: Looper<'a, J>,
    /// Shared with each [`Run::cursor_reader`]. Relaxed: the number is all that is communicated.
    cursor: Arc<AtomicUsize>,
    stopping: Option<StopReason>,
    /// Whether the extensions know that the step at the cursor has begun.
    begun: bool,
}

impl<J: ?Sized> Run<'_, J> {
    /// How many steps are finished, in this attempt and in earlier ones.
    pub fn cursor(&self) -> usize {
        self.cursor.load(Ordering::Relaxed)
    }

    /// Reads the cursor from any thread, also during a boundary and after the run has ended.
    #[doc(hidden)]
    pub fn cursor_reader(&self) -> Box<dyn Fn() -> usize + Send + Sync> {
        let cursor = self.cursor.clone();
        Box::new(move || cursor.load(Ordering::Relaxed))
    }

    /// The step to do now. `None` after the last one, and after a boundary that took a stop.
    /// The step counts as begun from the first call that returns it.
    pub fn next_step(&mut self) -> Option<Step> {
        let cursor = self.cursor();
        let next = self.looper.plan.steps().get(cursor);
        let step = next.filter(|_| self.stopping.is_none())?.clone();
        if !std::mem::replace(&mut self.begun, true) {
            (self.looper.extensions.iter_mut()).for_each(|e| e.step_begins(cursor));
        }
        Some(step)
    }

    /// Says that `step` is finished, and calls the extensions.
    ///
    /// The step counts as finished even if an extension fails. After a commit that failed for
    /// a passing reason, such as a full disk, the loop may therefore go on: the next boundary
    /// tries again, or [`Run::finish`] if there is none.
    ///
    /// # Errors
    ///
    /// An extension's error, unchanged. [`Error::Invalid`] if `step` is not the next one, or the
    /// run has stopped.
    pub fn boundary(&mut self, job: &mut J, step: &Step) -> Result<()> {
        // For a loop that knows its steps, and never asks.
        self.next_step();
        let cursor = self.cursor();
        let Looper {
            plan,
            extensions,
            stop,
            deferred,
            ..
        } = &mut self.looper;
        if self.stopping.is_some() {
            return Err(Error::invalid(format!(
                "a boundary came for {step}, but the run has stopped at {cursor}"
            )));
        }
        plan.check_next(cursor, step)?;
        self.cursor.store(cursor + 1, Ordering::Relaxed);
        self.begun = false;
        // Read once: a request that lands after a checkpoint chose not to commit must not
        // turn this boundary into a stop.
        let wish = extensions
            .iter_mut()
            .find_map(|extension| extension.wants_stop());
        self.stopping = wish.or_else(|| stop.requested());
        let (cursor, stop) = (cursor + 1, self.stopping);
        let mut boundary = Boundary {
            plan,
            step,
            cursor,
            stop,
            deferred,
        };
        let outcome = (extensions.iter_mut()).try_for_each(|e| e.boundary(job, &mut boundary));
        self.stopping = boundary.stop;
        outcome
    }

    /// Waits for the extensions' background work, such as the commit in flight.
    ///
    /// # Errors
    ///
    /// An extension's error, unchanged, such as [`Error::Storage`] for a commit that failed.
    pub fn flush(&mut self, job: &mut J) -> Result<()> {
        (self.looper.extensions.iter_mut()).try_for_each(|extension| extension.flush(job))
    }

    /// Waits for all background work, and ends the run.
    ///
    /// # Errors
    ///
    /// The first error of deferred work or of an extension, unchanged. [`Error::Invalid`] if
    /// deferred work has failed earlier in the run.
    pub fn finish(self, job: &mut J) -> Result<Outcome> {
        let cursor = self.cursor();
        let outcome = match self.stopping {
            Some(reason) => Outcome::Stopped { cursor, reason },
            None if cursor == self.looper.plan.len() => Outcome::Finished,
            None => Outcome::Left { cursor },
        };
        self.looper.end(job, cursor, Ok(outcome))
    }
}

impl<J: ?Sized> fmt::Debug for Looper<'_, J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.plan.len();
        f.debug_struct("Looper")
            .field("steps", &steps)
            .finish_non_exhaustive()
    }
}

impl<J: ?Sized> fmt::Debug for Run<'_, J> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("cursor", &self.cursor())
            .finish_non_exhaustive()
    }
}
