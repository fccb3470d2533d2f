//! What the end of an attempt means, and which of the traces in the roots are its own.

use std::time::{Duration, Instant};

use super::attempt::{Exit, POLL, Signals};
use super::survey::{JobRoot, Survey};
use super::{Conclusion, Supervision};
use crate::StopReason;
use crate::events::{self, Cause, Event};
use crate::looper::STOPPED;
use crate::operate::{State, Status, job_roots};
use crate::store::{DEAD_AFTER, Holder, RENEWED_WITHIN};
use crate::sys::host::Liveness;

impl Supervision<'_> {
    /// Records how an attempt ended, and returns the wait before the next.
    pub(super) fn judge(
        &mut self,
        mut exit: Exit,
        signals: Signals,
    ) -> Result<Duration, Conclusion> {
        self.dying = exit.dying.take();
        // Slurm would call the job completed, though a script around it may have hidden its code.
        let is_in_doubt = self.allocation.is_some() && exit.code == 0;
        if is_in_doubt {
            self.linger(&mut exit, signals, DEAD_AFTER, |holder| holder.is_none());
        }
        let before = std::mem::take(&mut self.survey);
        let rival = self.rival(&mut exit, &before, signals);
        let now = Survey::of(self.root);
        let inbox = &exit.inbox;
        self.is_occupied = rival.is_some() || inbox.met_rival() || now.was_taken(inbox, &before);
        let was_kept_out = inbox.blocked().is_some() && !inbox.has_opened;
        let has_traces = !self.is_occupied && !was_kept_out;
        let own = now.opened_since(&before).filter(|_| has_traces);
        let status = own.and_then(|job| job.status.as_ref());
        let stop = status.filter(|_| own.is_some_and(|job| job.has_stop_since(&before)));
        let is_stopped = stop.is_some_and(|status| status.state == State::Stopped);
        let reason = stop.and_then(|status| status.stop_reason);
        let is_asked = reason == Some(StopReason::Operator) || self.presence.is_asked_to_stop();

        let has_complained = inbox.error().or(inbox.blocked()).is_some();
        let is_hidden =
            is_in_doubt && status.map_or(has_complained || self.is_occupied, has_steps_left);
        if is_hidden && !is_stopped {
            exit.failure = Some(match inbox.error() {
                Some(error) => (Cause::Error, format!("failed: {error}")),
                None => (Cause::Exit, "exited with 0 before its run finished".into()),
            });
        }
        // One that failed or was stopped may not have got that far.
        let was_left_alone = exit.failure.is_none() && exit.signal.is_none() && !is_asked;
        if was_left_alone && own.is_none() && !inbox.has_opened {
            events::warn(&format!(
                "the job never opened {}; give `stepkeep run` the folder that it checkpoints into",
                self.root.path.display()
            ));
        }
        // A job in another container cannot report, and then the root has to tell.
        let seen = rival.filter(|_| !inbox.has_any());
        let blocked = (inbox.blocked().map(String::from))
            .or_else(|| Some(seen?.busy(self.root).to_string()))
            .filter(|_| matches!(exit.failure, Some((Cause::Error | Cause::Exit, _))));
        self.last_seen = status.and_then(|status| status.last_seen.clone());
        let failure =
            (blocked.as_ref()).map(|why| (Cause::Error, format!("could not begin: {why}")));
        let furthest = now.furthest().filter(|_| !is_stopped);
        self.last_failure = (failure.as_ref().or(exit.failure.as_ref()))
            .map(|(cause, how)| self.explain(*cause, how, own, furthest));
        let advanced = has_traces && now.steps() > before.steps();
        // Again, so that what was just recorded is not taken for the next attempt's traces.
        self.survey = Survey::of(self.root);

        // Also if a launcher, such as torchrun, has turned 75 into another code.
        let code = match is_stopped || is_hidden {
            true => STOPPED,
            false => exit.code,
        };
        let failure = match (&self.last_failure, exit.signal) {
            _ if exit.code == 0 && !is_hidden => return Err(Conclusion::Finished),
            (_, Some(_)) if is_asked => return Err(Conclusion::Stopped(code)),
            (_, Some(_)) => return Err(Conclusion::Unfinished(code)),
            (Some(failure), None) if !is_asked && !is_stopped && self.dying.is_none() => failure,
            (failure, None) => {
                if let Some(failure) = failure.as_ref().filter(|_| is_asked || is_stopped) {
                    events::warn(&format!(
                        "{failure}; it was asked to stop, so it is not started again"
                    ));
                }
                return Err(match is_asked {
                    true => Conclusion::Stopped(STOPPED),
                    false => Conclusion::Unfinished(STOPPED),
                });
            }
        };
        let next = match blocked {
            Some(_) => self.restarts.after_block(advanced),
            None => self
                .restarts
                .after_failure(advanced, now.has_root(), &self.root.path),
        };
        let wait = next.map_err(Conclusion::GaveUp)?;
        let when = match self.is_occupied {
            true => "once the root is free".into(),
            false => format!("in {} s", wait.as_secs()),
        };
        events::warn(&format!("{failure}; starting it again {when}"));
        Ok(wait)
    }

    /// The live writer that is not the attempt's, where the attempt has not named its own.
    fn rival(&mut self, exit: &mut Exit, before: &Survey, signals: Signals) -> Option<Holder> {
        if exit.inbox.has_opened {
            return None;
        }
        let holder = self.holder()?;
        if self.root.host.liveness(&holder.process) == Liveness::Alive {
            return Some(holder);
        }
        // Ours reads as live too, for a while after it was killed on another host.
        let has_renewed = |now: Option<Holder>| {
            now.is_some_and(|now| now.is_same(&holder) && now.renewed_ms != holder.renewed_ms)
        };
        (before.knows(&holder.attempt()) || self.linger(exit, signals, RENEWED_WITHIN, has_renewed))
            .then_some(holder)
    }

    pub(super) fn holder(&self) -> Option<Holder> {
        job_roots::writers(self.root).ok()?.live
    }

    /// Watches the holder for a while, if there is time. Returns whether it became as `is_awaited`.
    fn linger(
        &mut self,
        exit: &mut Exit,
        signals: Signals,
        limit: Duration,
        is_awaited: impl Fn(Option<Holder>) -> bool,
    ) -> bool {
        let began = Instant::now();
        while !is_awaited(self.holder()) {
            exit.signal = exit.signal.or_else(&mut *signals);
            let is_late = (self.allocation.as_mut()).is_some_and(|a| a.is_out_of_time());
            if is_late || exit.signal.is_some() || began.elapsed() >= limit {
                return false;
            }
            std::thread::sleep(POLL);
        }
        true
    }

    /// Puts a failure into words, and into the journal unless the job has done that itself.
    /// `furthest` is `None` if the run stopped in good order, whatever its launcher made of that.
    fn explain(
        &self,
        cause: Cause,
        how: &str,
        own: Option<&JobRoot>,
        furthest: Option<&JobRoot>,
    ) -> String {
        let mut message = format!("the job {how}");
        let mut said = own.into_iter().flat_map(JobRoot::last_words);
        match said.find(|said| cause == Cause::Exit || *said == message) {
            Some(said) => message = said.into(),
            None if self.is_occupied => {}
            None => furthest.into_iter().for_each(|furthest| {
                let event = Event::attempt_ended(0, cause, &message);
                let event = event.with("last_seen", &self.last_seen);
                own.unwrap_or(furthest).record(event, own.is_some());
            }),
        }
        match &self.last_seen {
            Some(seen) => format!("{message} (last seen: {seen})"),
            None => message,
        }
    }
}

/// A plan of no steps commits nothing.
fn has_steps_left(status: &Status) -> bool {
    status.state != State::Finished && status.steps != Some(0)
}
