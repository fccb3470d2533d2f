//! What a loop calls between its steps.

use std::fmt;

use super::deferred::Deferred;
use super::plan::{Plan, Step};
use super::stop::{StopHandle, StopReason};
use crate::Result;

/// The exit code of a program that stopped and can resume.
pub(crate) const STOPPED: u8 = 75;

/// Something that acts at the boundaries of a loop over a job of type `J`.
///
/// Every call is made on the loop's thread, in the order in which the extensions were added,
/// and borrows the job for that call alone.
pub trait Extension<J: ?Sized> {
    /// Called just before `start`, so that a long wait in there can end at a stop.
    fn receive_stop_handle(&mut self, _stop: StopHandle) {}

    /// Called once, before any step. It may return the cursor to start from; two extensions
    /// that return different ones are an error. After an error, `finish` is not called.
    ///
    /// # Errors
    ///
    /// Any error ends the run before its first step, and reaches the caller unchanged.
    fn start(&mut self, _job: &mut J, _plan: &Plan) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Called once for each step, when the loop takes it up. It must be quick, and cannot fail.
    fn step_begins(&mut self, _cursor: usize) {}

    /// Asked after each finished step, before any extension's `boundary`. An answer makes that
    /// boundary a stop, whatever the stop handle says.
    fn wants_stop(&mut self) -> Option<StopReason> {
        None
    }

    /// Called after each finished step. An error skips the extensions after this one, so it vetoes
    /// a checkpoint that was added later, for the rest of the run.
    ///
    /// # Errors
    ///
    /// Any error reaches the caller unchanged. Wrap one of your own with
    /// [`Error::job`](crate::Error::job).
    fn boundary(&mut self, job: &mut J, boundary: &mut Boundary<'_>) -> Result<()>;

    /// Waits for whatever this extension is doing in the background. The job may be in the
    /// middle of a step.
    ///
    /// # Errors
    ///
    /// The failure of that background work, which reaches the caller unchanged.
    fn flush(&mut self, _job: &mut J) -> Result<()> {
        Ok(())
    }

    /// Called once at the end, also after an error, when no deferred work is left.
    ///
    /// # Errors
    ///
    /// Any error becomes the run's. If the run has failed already, it is only logged.
    fn finish(&mut self, _job: &mut J, _end: &End) -> Result<()> {
        Ok(())
    }
}

impl<J: ?Sized, E: Extension<J> + ?Sized> Extension<J> for &mut E {
    fn receive_stop_handle(&mut self, stop: StopHandle) {
        (**self).receive_stop_handle(stop);
    }

    fn start(&mut self, job: &mut J, plan: &Plan) -> Result<Option<usize>> {
        (**self).start(job, plan)
    }

    fn boundary(&mut self, job: &mut J, boundary: &mut Boundary<'_>) -> Result<()> {
        (**self).boundary(job, boundary)
    }

    fn step_begins(&mut self, cursor: usize) {
        (**self).step_begins(cursor);
    }

    fn wants_stop(&mut self) -> Option<StopReason> {
        (**self).wants_stop()
    }

    fn flush(&mut self, job: &mut J) -> Result<()> {
        (**self).flush(job)
    }

    fn finish(&mut self, job: &mut J, end: &End) -> Result<()> {
        (**self).finish(job, end)
    }
}

/// The moment after a step.
#[derive(Debug)]
pub struct Boundary<'a> {
    pub(super) plan: &'a Plan,
    pub(super) step: &'a Step,
    pub(super) cursor: usize,
    pub(super) stop: Option<StopReason>,
    pub(super) deferred: &'a Deferred,
}

impl Boundary<'_> {
    /// The step that just finished.
    pub fn step(&self) -> &Step {
        self.step
    }

    /// How many steps are finished, that one included.
    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// Whether that step was the plan's last.
    pub fn is_last(&self) -> bool {
        self.cursor == self.plan.len()
    }

    /// Why the run stops here, if it does. The request is read once for a boundary, and one that
    /// comes later counts at the next. Only a checkpoint can still turn it into a stop, for its
    /// deadline or for another rank.
    pub fn stop(&self) -> Option<StopReason> {
        self.stop
    }

    /// Whether there is deferred work that nobody has waited for.
    pub(crate) fn has_deferred_work(&self) -> bool {
        !self.deferred.is_idle()
    }

    /// Waits for all [`Deferred`] work of this and earlier steps, and only then reports the
    /// first failure. A failure stays pending until some call reports it.
    ///
    /// # Errors
    ///
    /// The error that the work returned, or [`Job`](crate::Error::Job) if it panicked.
    pub fn quiesce(&mut self) -> Result<()> {
        self.deferred.quiesce()
    }

    /// Whether no step follows.
    pub(crate) fn is_closing(&self) -> bool {
        self.is_last() || self.stop.is_some()
    }

    /// Makes this boundary a stop after all. A checkpoint that has not committed here does so
    /// when the run finishes.
    pub(crate) fn stop_here(&mut self, reason: StopReason) {
        self.stop = self.stop.or(Some(reason));
    }

    /// Makes this boundary a stop for `reason`, in place of any reason that it had.
    pub(crate) fn stop_with(&mut self, reason: StopReason) {
        self.stop = Some(reason);
    }

    /// Quiesces, and also fails if an earlier call reported a failure to someone else.
    pub(crate) fn quiesce_unfailed(&mut self) -> Result<()> {
        self.quiesce()?;
        self.deferred.check_unfailed()
    }
}

/// The end of a run.
#[derive(Debug)]
pub struct End {
    pub(super) cursor: usize,
    pub(super) outcome: Option<Outcome>,
    /// The error's message, if there is no outcome.
    pub(crate) failure: String,
}

impl End {
    /// How many steps are finished.
    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// What the run returns unless an extension fails now. `None` if it has failed already.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }
}

/// How a run ended, if not with an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "a run that was stopped has steps left"]
pub enum Outcome {
    /// Every step is finished.
    Finished,
    /// A stop was requested. With a checkpoint, `cursor` is durable. It may be the whole plan,
    /// so that a machine that is about to go does not begin an export.
    #[non_exhaustive]
    Stopped {
        /// How many steps are finished.
        cursor: usize,
        /// Who asked.
        reason: StopReason,
    },
    /// The caller's own loop finished the run early. Steps since the last commit are repeated.
    #[non_exhaustive]
    Left {
        /// How many steps are finished.
        cursor: usize,
    },
}

impl Outcome {
    /// The exit code of a program that stopped and can resume.
    #[doc(hidden)]
    pub const STOPPED_EXIT_CODE: u8 = STOPPED;

    /// Whether the job is complete, and its results should now be exported.
    pub fn is_finished(&self) -> bool {
        *self == Self::Finished
    }

    /// 0 if finished. Otherwise 75 (`EX_TEMPFAIL`), which tells a script to run it again.
    pub fn exit_code(&self) -> u8 {
        if self.is_finished() { 0 } else { STOPPED }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("finished"),
            Self::Stopped { cursor, reason } => write!(f, "stopped at {cursor} ({reason})"),
            Self::Left { cursor } => write!(f, "left at {cursor}"),
        }
    }
}
