//! A checkpoint between prepare and close: when to commit, and what to tell the adapter.

mod ending;
mod saving;
mod starting;
mod together;
mod trial;

use std::time::Duration;

pub(super) use self::starting::Opened;
use self::together::Together;
use super::adapter::{Adapter, tell_committed};
use super::commit::committer::Publisher;
use super::commit::pipeline::Pipeline;
use super::commit::schedule::Schedule;
use super::config::Config;
use super::config::deadline::TimeLimit;
use super::config::options::OnCommitError;
use super::resume::restore::name_steps;
use super::stored::Artifacts;
use crate::looper::{Boundary, Plan, StopReason};
use crate::workers::Phase;
use crate::{Difference, Error, Result, events};

pub(super) struct Session {
    pipeline: Pipeline,
    /// The other ranks, if there is a group.
    together: Option<Together>,
    config: Config,
    plan: Plan,
    schedule: Schedule,
    /// The result of a background commit, until the adapter or the caller has heard of it.
    landed: Option<Result<()>>,
    limit: TimeLimit,
    /// Whether the mirror has been waited for, and reported if it was behind.
    mirror_settled: bool,
    /// How many steps are finished.
    cursor: usize,
    /// The cursor of the last capture that was made for a commit.
    captured_at: usize,
    /// Why the last commit failed, if it did. The next boundary then has to try again.
    overdue: Option<Error>,
    /// Whether the adapter can hear of a commit after the boundary that captured.
    committed_late: bool,
    /// Allowed changes of the identity that no manifest records yet.
    changed: Vec<Difference>,
    /// Whether a captured state was shown to convert back.
    restorable: bool,
}

impl Session {
    pub(super) fn cursor(&self) -> usize {
        self.cursor
    }

    pub(super) fn step_begins(&mut self) {
        self.pipeline.watch.step_began(self.cursor);
        if let Some(mirroring) = self.publisher().mirroring.get() {
            mirroring.step_begins(self.cursor);
        }
    }

    /// Asked at the end of a step, before its boundary.
    pub(super) fn wants_stop(&mut self) -> Option<StopReason> {
        if self.publisher().workspace.is_asked_to_stop() {
            return Some(StopReason::Operator);
        }
        self.take_result(false);
        // If Slurm does not answer, the limit that it last gave holds.
        let _ = self.limit.follow(&*self.pipeline.publisher.root.host);
        self.schedule.move_deadline(self.limit.deadline);
        if let Some(mirroring) = self.publisher().mirroring.get() {
            // The last upload may have to wait for the one before.
            let uploads = 2 * mirroring.uploader.pace();
            self.schedule.reserve(uploads.min(self.config.mirror_wait));
        }
        let cursor = self.cursor + 1;
        let late =
            self.schedule
                .is_out_of_time(&self.config, self.in_background(), cursor, self.now());
        (late && cursor < self.plan.len()).then_some(StopReason::Deadline)
    }

    pub(super) fn boundary(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
    ) -> Result<()> {
        let began = self.now();
        let outcome = match self.together.is_some() {
            true => self.boundary_together(adapter, boundary, began),
            false => self.boundary_alone(adapter, boundary, began),
        };
        self.schedule.step_began(self.now());
        outcome
    }

    fn boundary_alone(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
        began: Duration,
    ) -> Result<()> {
        let due = self.arrive(boundary, began)?;
        let landed = self.land(adapter, due);
        let landed = self.tolerate(landed);
        // Also after an earlier commit's error: the caller may go on, and reuse its buffers.
        let outcome = self.save(adapter, boundary, due, began);
        let outcome = match landed {
            // A newer failure takes its place, and a run that ends here has lost nothing by it.
            Err(earlier) if outcome.is_err() || boundary.is_closing() => {
                events::warn(&format!("the commit before this one failed: {earlier}"));
                outcome
            }
            landed => landed.and(outcome),
        };
        if self.is_in_doubt(boundary) {
            self.capture_again(adapter)?;
        }
        outcome.and(self.check_mirror())
    }

    /// Counts the step, and returns whether a commit is due.
    fn arrive(&mut self, boundary: &Boundary, began: Duration) -> Result<bool> {
        if boundary.cursor() > self.cursor + 1 {
            return Err(self.missed(boundary.cursor()));
        }
        self.plan.check_next(self.cursor, boundary.step())?;
        self.cursor += 1;
        self.schedule.step_ended(began);
        self.pipeline.watch.step_ended(self.cursor);
        let due = self.publisher().handle.take_commit_request()
            || boundary.is_closing()
            || self.overdue.is_some()
            // Damage is healed or reported now, and not many steps later.
            || self.publisher().root.has_suspects()
            || self.schedule.is_due(&self.config, self.cursor, began);
        self.pipeline.watch.enter(if due {
            Phase::COMMITTING
        } else {
            Phase::CAPTURING
        });
        Ok(due)
    }

    /// Commits, or else keeps the step's artifacts for a later commit.
    fn save(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
        due: bool,
        began: Duration,
    ) -> Result<()> {
        let closing = boundary.is_closing();
        let outcome = match due {
            true => self.commit(adapter, boundary.quiesce_unfailed(), boundary.stop(), began),
            false => self.hold(adapter, boundary, began),
        };
        if due && !closing && outcome.is_ok() {
            self.take_result(self.schedule.lacks_commit_time());
            if self.schedule.is_out_of_time_after_commit(self.now()) {
                boundary.stop_here(StopReason::Deadline);
            }
        }
        match outcome {
            Ok(()) if closing => self.pipeline.watch.idle(),
            Ok(()) => self.pipeline.watch.enter(Phase::RUNNING),
            Err(_) => {}
        }
        if closing {
            outcome
        } else {
            self.tolerate(outcome)
        }
    }

    /// Fails once another writer has taken the mirror over.
    fn check_mirror(&self) -> Result<()> {
        let mirroring = self.publisher().mirroring.get();
        mirroring.map_or(Ok(()), |mirroring| mirroring.uploader.check())
    }

    pub(super) fn flush(&mut self, adapter: &mut (impl Adapter + ?Sized)) -> Result<()> {
        let landed = self.land(adapter, true);
        self.tolerate(landed)?;
        let durable = self.publisher().handle.stats().durable();
        let note = format!("only {durable} steps are durable, and the next boundary tries again");
        let failure = self.overdue.as_ref().filter(|error| !self.tolerates(error));
        failure.map_or(Ok(()), |error| Err(error.duplicate().noting(&note)))
    }

    /// Whether the policy is to go on after this error.
    fn tolerates(&self, error: &Error) -> bool {
        self.config.on_commit_error == OnCommitError::Continue
            && matches!(error, Error::Storage { .. })
            && !error.is_interruption()
    }

    /// Turns a refusal by the system into a warning, if that is the policy.
    fn tolerate(&self, outcome: Result<()>) -> Result<()> {
        match &outcome {
            Err(error) if self.tolerates(error) => {
                let durable = self.publisher().handle.stats().durable();
                events::warn(&format!(
                    "{error}; going on with {durable} steps durable, to try again at the next boundary"
                ));
                Ok(())
            }
            _ => outcome,
        }
    }

    fn in_background(&self) -> bool {
        self.config.background && self.committed_late
    }

    /// Takes the result of the commit in flight, if it has one or `wait` is set.
    fn take_result(&mut self, wait: bool) {
        if let Some(outcome) = self.pipeline.land(wait) {
            self.landed = Some(outcome.map(|time| self.schedule.commit_took(time)));
        }
    }

    /// The same, and acts on it.
    fn land(&mut self, adapter: &mut (impl Adapter + ?Sized), wait: bool) -> Result<()> {
        self.take_result(wait);
        match self.landed.take() {
            Some(outcome) => self.conclude(adapter, outcome),
            None => Ok(()),
        }
    }

    fn conclude(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        outcome: Result<()>,
    ) -> Result<()> {
        let outcome = outcome.map_err(|error| self.with_step_names(error));
        self.overdue = outcome.as_ref().err().map(Error::duplicate);
        outcome?;
        self.changed.clear();
        let handle = &self.publisher().handle;
        self.committed_late =
            tell_committed(adapter, Artifacts::new(handle.shelf(), handle.table()));
        Ok(())
    }

    fn with_step_names(&self, mut error: Error) -> Error {
        if let Error::Corrupt { damage, .. } = &mut error {
            name_steps(damage, &self.plan);
        }
        error
    }

    fn missed(&self, cursor: usize) -> Error {
        let (durable, missed) = (self.publisher().handle.stats().durable(), self.cursor + 1);
        Error::invalid(format!(
            "only {durable} of {cursor} steps are durable, and no more can be: the checkpoint was \
             not called at boundary {missed}, as when an extension before it fails"
        ))
    }

    fn now(&self) -> Duration {
        self.publisher().root.host.now()
    }

    fn publisher(&self) -> &Publisher {
        &self.pipeline.publisher
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.take_result(true);
        if let Some(Err(error)) = &self.landed {
            events::warn(&format!(
                "the last commit failed, and the run was dropped: {error}"
            ));
        }
        let stats = self.publisher().handle.stats();
        if !self.mirror_settled && stats.mirrored() < stats.durable() {
            self.report_behind();
        }
    }
}
