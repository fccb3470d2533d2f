//! A checkpoint between its start and its end: what happens at each boundary, and what a failed
//! commit means for the run.

use std::sync::Arc;
use std::time::Duration;

use super::adapter::{Adapter, Handover};
use super::commit::capture::{Capturer, Trial, capture_again};
use super::commit::committer::{Committer, Request, Timing};
use super::commit::schedule::Schedule;
use super::commit::time_limit::TimeLimit;
use super::config::Config;
use super::config::options::OnCommitError;
use super::handle::CheckpointHandle;
use super::mirroring::Mirroring;
use super::ranks;
use super::ranks::seam::{Local, Ranks, Vote};
use super::reporter::Reporter;
use super::resume::open::Opened;
use super::resume::restore::{Restorer, Resumed};
use crate::events::Event;
use crate::looper::{Boundary, End, Outcome, Plan, StopReason};
use crate::mirror::Mirror;
use crate::store::gaps::Cause;
use crate::store::{Changes, LateCheck, Workspace};
use crate::sys::sync::lock;
use crate::workers::Phase;
use crate::{Error, Result, events};

pub(super) struct Session {
    // Fields drop in order: the last words, the uploads, the lease, and only then the other ranks.
    reporter: Reporter,
    mirroring: Arc<Mirroring>,
    committer: Committer,
    ranks: Box<dyn Ranks>,
    capturer: Capturer,
    handle: CheckpointHandle,
    workspace: Arc<Workspace>,
    config: Config,
    plan: Plan,
    schedule: Schedule,
    limit: TimeLimit,
    /// How many steps are finished.
    cursor: usize,
    /// The result of a background commit, until the adapter or the caller has heard of it.
    unheard: Option<Result<()>>,
    /// Why the last commit failed, if it did. The next boundary then has to try again.
    failure: Option<Error>,
    /// The check of the resumed artifacts, if that was put off, until the first step begins.
    late: Option<Arc<LateCheck>>,
    /// Whether the mirror has been waited for, and reported if it was behind.
    mirror_settled: bool,
}

impl Session {
    pub(super) fn start(
        opened: Opened,
        handle: CheckpointHandle,
        adapter: &mut (impl Adapter + ?Sized),
        plan: &Plan,
    ) -> Result<Self> {
        let Opened {
            reporter,
            leased,
            mut collective,
            mut mirror,
            mut config,
            limit,
            attempt,
        } = opened;
        reporter.watch.restoring(plan);
        let restorer = Restorer {
            config: &mut config,
            collective: &mut collective,
            mirror: mirror.as_mut(),
            reporter: &reporter,
            plan,
        };
        let Resumed {
            writer,
            cursor,
            heritage,
            is_own,
            late,
        } = restorer.resume(leased, attempt, adapter)?;

        let workspace = writer.workspace().clone();
        let mirrored: Vec<_> = mirror
            .iter()
            .flat_map(Mirror::generations)
            .cloned()
            .collect();
        let mirroring = Mirroring::start(mirror, &writer, &config, &reporter);
        let mirroring = Arc::new(collective.confirm("the mirror", mirroring)?);
        let on_commit = ranks::on_commit(&collective, &reporter, mirroring.clone());
        let committer = Committer::new(writer, plan, &config, &reporter, on_commit);
        handle.show_pending(committer.pending_artifacts());
        let world_size = collective.world_size();
        let local = Local {
            committer: &committer,
            mirroring: &mirroring,
            reporter: &reporter,
        };
        let ranks = ranks::start(collective, local, &mirrored, is_own)?;
        reporter.watch.idle();
        let session = Self {
            schedule: Schedule::new(committer.root().host.now(), limit.deadline),
            capturer: Capturer::new(
                adapter,
                config.clone(),
                handle.clone(),
                plan.len(),
                world_size,
                heritage,
            ),
            reporter,
            mirroring,
            committer,
            ranks,
            handle,
            workspace,
            config,
            plan: plan.clone(),
            limit,
            cursor,
            unheard: None,
            failure: None,
            late,
            mirror_settled: false,
        };
        session.open_log(true);
        Ok(session)
    }

    /// Makes logged numbers belong to the next step, if that `runs`.
    fn open_log(&self, runs: bool) {
        let next = Some(self.cursor as u64).filter(|_| runs && self.cursor < self.plan.len());
        lock(&self.reporter.progress.log).position = next;
    }

    pub(super) fn cursor(&self) -> usize {
        self.cursor
    }

    pub(super) fn step_begins(&mut self) {
        // Only now, so that what the job has read while it was restored is not read again.
        if let Some(late) = self.late.take() {
            let health = self.committer.root().health.clone();
            late.start(move |digest| health.note_damage(digest));
        }
        self.reporter.watch.step_began(self.cursor);
        self.mirroring.step_begins(self.cursor);
    }

    /// Asked at the end of a step, before its boundary.
    pub(super) fn wants_stop(&mut self) -> Option<StopReason> {
        if self.workspace.is_asked_to_stop() {
            return Some(StopReason::Operator);
        }
        self.poll_commit(false);
        // If Slurm does not answer, the limit that it last gave holds.
        let _ = self.limit.follow(&*self.committer.root().host);
        let uploads = self.mirroring.time_needed();
        let deadline = self.limit.deadline.map(|end| end.saturating_sub(uploads));
        self.schedule.move_deadline(deadline);
        let (cursor, background) = (self.cursor + 1, self.capturer.in_background());
        let late = (self.schedule).is_out_of_time(&self.config, background, cursor, self.now());
        (late && cursor < self.plan.len()).then_some(StopReason::Deadline)
    }

    pub(super) fn boundary(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
    ) -> Result<()> {
        let outcome = self.cross(adapter, boundary, self.now());
        self.open_log(!boundary.is_closing());
        self.schedule.step_began(self.now());
        outcome
    }

    /// One boundary: hear of the last commit, and then commit or keep the step's artifacts.
    fn cross(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
        began: Duration,
    ) -> Result<()> {
        let due = (self.count_step(boundary, began)).inspect_err(|error| self.ranks.fail(error))?;
        let earlier = self.await_commit(adapter, due);
        let vote = Vote {
            due,
            ..Vote::default()
        };
        let (all, earlier) = self.agree("the boundary after", boundary, vote, earlier)?;
        if all.due && all.in_flight {
            // Another rank's commit is due, and this one has not waited.
            let earlier = self.await_commit(adapter, true);
            self.agree("the commit before", boundary, vote, earlier)?
                .1?;
        }

        let (ranks, local) = self.ranks();
        ranks.before_saving(local, all.due);
        // Also after an earlier commit's error: the caller may go on, and reuse its buffers.
        let saved = self.save(adapter, boundary, all.due, began);
        let in_doubt = !boundary.is_closing()
            && self.failure.as_ref().is_some_and(|e| !e.is_interruption())
            && self.capturer.is_in_doubt(&self.committer, self.cursor);
        let (saved, vote) = (latest(earlier, saved, boundary), Vote { in_doubt, ..vote });
        let (all, mut saved) = self.agree("the commit of", boundary, vote, saved)?;
        if all.in_doubt {
            let failed = self.await_commit(adapter, true);
            let again = capture_again(adapter, &self.committer, self.cursor).and(failed);
            let (_, again) = self.agree("the failed commit of", boundary, vote, again)?;
            saved = latest(saved, again, boundary);
        }
        let (ranks, local) = self.ranks();
        saved.and(ranks.after_saving(local))
    }

    /// Counts the step, and returns whether a commit is due.
    fn count_step(&mut self, boundary: &Boundary, began: Duration) -> Result<bool> {
        if boundary.cursor() > self.cursor + 1 {
            return Err(self.missed(boundary.cursor()));
        }
        self.plan.check_next(self.cursor, boundary.step())?;
        self.cursor += 1;
        self.schedule.step_ended(began);
        self.reporter.watch.step_ended(self.cursor);
        let due = self.handle.take_commit_request()
            || boundary.is_closing()
            || self.failure.is_some()
            // Damage is healed or reported now, and not many steps later.
            || self.committer.root().health.has_suspects()
            || self.schedule.is_due(&self.config, self.cursor, began);
        let phase = if due {
            Phase::COMMITTING
        } else {
            Phase::CAPTURING
        };
        self.reporter.watch.enter(phase);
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
            true => self.capture_and_commit(
                adapter,
                boundary.quiesce_unfailed(),
                boundary.stop(),
                began,
            ),
            false => self.take_artifacts(adapter, boundary, began),
        };
        if due && !closing && outcome.is_ok() {
            self.poll_commit(self.schedule.lacks_commit_time());
            if self.schedule.is_out_of_time_after_commit(self.now()) {
                boundary.stop_here(StopReason::Deadline);
            }
        }
        match outcome {
            Ok(()) if closing => self.reporter.watch.idle(),
            Ok(()) => self.reporter.watch.enter(Phase::RUNNING),
            Err(_) => {}
        }
        if closing {
            outcome
        } else {
            self.tolerate(outcome)
        }
    }

    fn capture_and_commit(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        quiesced: Result<()>,
        stop: Option<StopReason>,
        began: Duration,
    ) -> Result<()> {
        self.reporter.watch.enter(Phase::CAPTURING);
        let request = quiesced.and_then(|()| {
            let message = format!("capturing {}", self.cursor);
            self.record(Event::new(
                "checkpoint_capture_begin",
                self.cursor as u64,
                message,
            ));
            (self.capturer).capture(adapter, &self.committer, self.cursor, stop)
        });
        self.commit(adapter, request, began)
    }

    fn commit(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        request: Result<Request>,
        began: Duration,
    ) -> Result<()> {
        self.reporter.watch.enter(Phase::COMMITTING);
        let steps = self.schedule.commit_began(began);
        let outcome = (self.committer).commit(request, self.cursor, Timing { began, steps });
        self.note_outcome(outcome.transpose());
        self.hear_of_commit(adapter)
    }

    /// Takes a step's artifacts when no commit is due, and keeps them for the next one.
    fn take_artifacts(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
        began: Duration,
    ) -> Result<()> {
        let (handover, mut outcome) = Handover::of(adapter);
        if handover.has_paths() {
            // Deferred work may still be writing those files.
            boundary.quiesce_unfailed()?;
            self.poll_commit(true);
            outcome = outcome.and(self.hear_of_commit(adapter));
        }
        let mut changes = self.committer.changes(handover, self.cursor - 1);
        if (adapter.has_deferred_work()).unwrap_or_else(|| boundary.has_deferred_work()) {
            // It may yet make artifacts of the steps so far.
            changes.note_gap(self.cursor as u64, Cause::Uncommitted, "");
        }
        let checked = self.committer.check(&changes);
        outcome
            .and(checked)
            .and(self.keep_for_later(adapter, changes))?;
        if !self.capturer.wants_trial(adapter) {
            return Ok(());
        }
        boundary.quiesce_unfailed()?;
        match self.capturer.trial(adapter, &self.committer, self.cursor)? {
            Trial::Commit(request) => self.commit(adapter, Ok(request), began),
            Trial::Keep(given, outcome) => outcome.and(self.keep_for_later(adapter, given)),
        }
    }

    fn keep_for_later(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        changes: Changes,
    ) -> Result<()> {
        let Some(too_large) = self.committer.keep_in_memory(changes) else {
            return Ok(());
        };
        self.poll_commit(true);
        let earlier = self.hear_of_commit(adapter);
        earlier.and(self.committer.keep_anywhere(too_large))
    }

    pub(super) fn flush(&mut self, adapter: &mut (impl Adapter + ?Sized)) -> Result<()> {
        self.await_commit(adapter, true)?;
        self.tolerate(self.committer.await_late_check())?;
        let durable = self.handle.stats().durable();
        let note = format!(
            "only {durable} steps are durable, and the commit is tried again after the next step"
        );
        let failure = self.failure.as_ref().filter(|error| !self.tolerates(error));
        failure.map_or(Ok(()), |error| Err(error.duplicate().noting(&note)))
    }

    /// Ends the run. Nothing is reported until it is durable, and the mirror gets its time.
    pub(super) fn finish(mut self, adapter: &mut (impl Adapter + ?Sized), end: &End) -> Result<()> {
        let closed = self.close(adapter, end);
        match (end.outcome(), &closed) {
            (None, _) => self.handle.note_failure(&end.failure),
            (Some(_), Err(error)) => self.handle.note_failure(&error.to_string()),
            (Some(_), Ok(())) => {}
        }
        closed
    }

    fn close(&mut self, adapter: &mut (impl Adapter + ?Sized), end: &End) -> Result<()> {
        self.poll_commit(true);
        let (last, cursor) = (self.hear_of_commit(adapter), end.cursor());
        let stop = match end.outcome() {
            Some(Outcome::Finished) => None,
            Some(Outcome::Stopped { reason, .. }) => Some(reason),
            // The job may be in the middle of a step.
            outcome => {
                let left = format!("it left the run after {cursor} steps");
                self.ranks.leave(outcome.map_or(&end.failure, |_| &left));
                return last;
            }
        };
        let durable = (self.tolerate(last)).and_then(|()| self.make_durable(adapter, cursor, stop));
        let most = self.config.mirror_wait.unwrap_or(Duration::MAX);
        let until = (self.limit).end_of_wait(most, &*self.committer.root().host);
        let (ranks, local) = self.ranks();
        let mirrored = ranks.finish(local, durable, until)?;
        self.mirror_settled = true;
        if !mirrored {
            self.mirroring.report_behind(&self.reporter);
        }
        if let Some(reason) = stop {
            let message = format!("stopped at {cursor} ({reason})");
            let event = Event::new("checkpoint_stopped", cursor as u64, message);
            self.record(event.with("reason", reason));
        }
        Ok(())
    }

    fn make_durable(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        cursor: usize,
        stop: Option<StopReason>,
    ) -> Result<()> {
        if cursor != self.cursor {
            return Err(self.missed(cursor));
        }
        if self.handle.stats().committed < cursor {
            // The last boundary failed, and no step has run since.
            self.capture_and_commit(adapter, Ok(()), stop, self.now())?;
            // A commit that was only dropped must not pass for the last one.
            self.failure.take().map_or(Ok(()), Err)?;
        }
        // A stop that was decided after its commit began has not listed the objects yet.
        self.committer.check_head(stop.is_some())?;
        self.reporter.watch.idle();
        Ok(())
    }

    /// Acts on the background commit's result, if it has one or `wait` is set. A failure that the
    /// policy tolerates becomes a warning.
    fn await_commit(&mut self, adapter: &mut (impl Adapter + ?Sized), wait: bool) -> Result<()> {
        self.poll_commit(wait);
        let outcome = self.hear_of_commit(adapter);
        self.tolerate(outcome)
    }

    /// Notes the background commit's result, if it has one or `wait` is set.
    fn poll_commit(&mut self, wait: bool) {
        let outcome = self.committer.poll(wait);
        self.note_outcome(outcome);
    }

    fn note_outcome(&mut self, outcome: Option<Result<Duration>>) {
        if let Some(outcome) = outcome {
            self.unheard = Some(outcome.map(|time| self.schedule.commit_took(time)));
        }
    }

    /// Tells the adapter of a commit that has become durable, or returns why it failed.
    fn hear_of_commit(&mut self, adapter: &mut (impl Adapter + ?Sized)) -> Result<()> {
        let Some(outcome) = self.unheard.take() else {
            return Ok(());
        };
        self.failure = outcome.as_ref().err().map(Error::duplicate);
        if let Err(error) = &outcome
            && error.is_changed_while_borrowed()
        {
            events::warn(&format!(
                "{error}; the run goes on, and copies its state from now on. Replace that value \
                 instead of changing it, or use snapshot=\"copy\""
            ));
            return Ok(());
        }
        outcome.map(|()| (self.capturer).committed(adapter, self.reporter.progress.artifacts()))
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
                let durable = self.handle.stats().durable();
                events::warn(&format!(
                    "{error}; going on with {durable} steps durable, to try again after the next \
                     step"
                ));
                Ok(())
            }
            _ => outcome,
        }
    }

    /// Votes with the boundary's stop, and makes it that of all ranks. See [`Ranks::agree`].
    fn agree(
        &mut self,
        place: &str,
        boundary: &mut Boundary,
        vote: Vote,
        outcome: Result<()>,
    ) -> Result<(Vote, Result<()>)> {
        let (cursor, stop) = (self.cursor, boundary.stop());
        let (ranks, local) = self.ranks();
        let (all, outcome) = ranks.agree(
            local,
            format_args!("{place} {cursor} steps"),
            Vote { stop, ..vote },
            outcome,
        )?;
        all.stop
            .into_iter()
            .for_each(|reason| boundary.stop_with(reason));
        Ok((all, outcome))
    }

    fn ranks(&mut self) -> (&mut dyn Ranks, Local<'_>) {
        let local = Local {
            committer: &self.committer,
            mirroring: &self.mirroring,
            reporter: &self.reporter,
        };
        (&mut *self.ranks, local)
    }

    fn missed(&self, cursor: usize) -> Error {
        let (durable, missed) = (self.handle.stats().durable(), self.cursor + 1);
        Error::invalid(format!(
            "only {durable} of {cursor} steps are durable, and no more can be: the checkpoint was \
             not called at boundary {missed}, as when an extension before it fails"
        ))
    }

    fn record(&self, event: Event) {
        self.reporter.journal.record(&event);
    }

    fn now(&self) -> Duration {
        self.committer.root().host.now()
    }
}

/// The one outcome to report of two. A newer failure takes the place of an earlier one, and a run
/// that ends here has lost nothing by an earlier one.
fn latest(earlier: Result<()>, newer: Result<()>, boundary: &Boundary) -> Result<()> {
    match earlier {
        Err(earlier) if newer.is_err() || boundary.is_closing() => {
            events::warn(&format!("the commit before this one failed: {earlier}"));
            newer
        }
        earlier => earlier.and(newer),
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.open_log(false);
        self.poll_commit(true);
        if let Some(Err(error)) = &self.unheard {
            events::warn(&format!(
                "the last commit failed, and the run was dropped: {error}"
            ));
        }
        let stats = self.handle.stats();
        if !self.mirror_settled && stats.mirrored() < stats.durable() {
            self.mirroring.report_behind(&self.reporter);
        }
    }
}
