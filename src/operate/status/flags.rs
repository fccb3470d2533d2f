//! What is wrong with a run, and needs a person.

use std::time::Duration;

use super::recent::Recent;
use super::report::{Ending, Flag, State, Status};
use crate::monitor::Pulse;
use crate::operate::log::LoggedEvent;
use crate::operate::supervisor_records::Restarter;
use crate::store::Writers;

/// A job with no limit of its own is stalled after this many times its longest recent step.
const STALL_STEPS: f64 = 10.0;
/// But never sooner than this, since steps differ, or than the next while none has been timed.
const STALL_LEAST_S: f64 = 600.0;
const STALL_UNTIMED_S: f64 = 6.0 * 3600.0;
/// A supervisor has put the death of its job on record by then.
const SILENT_MS: u64 = 10_000;
/// How long a running job's commit may wait for its upload.
const MIRROR_LAG_MS: u64 = 30 * 60 * 1000;

/// What a root's flags are judged by, besides its status.
pub(super) struct Evidence<'a> {
    pub(super) recent: &'a Recent,
    pub(super) writers: &'a Writers,
    pub(super) pulse: Option<&'a Pulse>,
    pub(super) now_ms: u64,
}

impl Evidence<'_> {
    pub(super) fn quiet_s(&self) -> Option<f64> {
        let frozen = self.writers.live.as_ref()?.frozen;
        match (self.pulse.and_then(|pulse| pulse.quiet_s), frozen) {
            // A frozen job's pulse is as old as its heartbeat.
            (quiet, Some(frozen)) => Some(quiet.unwrap_or(0.0) + frozen.as_secs_f64()),
            (quiet, None) => quiet,
        }
    }

    /// `stall_after` takes the place of the job's own limit.
    pub(super) fn flags(&self, status: &Status, stall_after: Option<Duration>) -> Vec<Flag> {
        let is_raised = |flag: &Flag| match flag {
            Flag::Stalled => self.is_stalled(status, stall_after),
            Flag::Dead => self.is_dead(status),
            Flag::Failing => self.is_failing(status),
            Flag::MirrorBehind => self.is_mirror_behind(status),
            Flag::Damaged => status.damaged,
            Flag::Unreadable => false,
        };
        Flag::ALL.into_iter().filter(is_raised).collect()
    }

    fn is_stalled(&self, status: &Status, stall_after: Option<Duration>) -> bool {
        let is_stall = |ending: &Ending| ending.cause == "stall";
        let Some(holder) = &self.writers.live else {
            return status.last_ending.as_ref().is_some_and(is_stall) || self.is_silent(status);
        };
        let by_pace = || match self.recent.longest() {
            Some(longest) => STALL_LEAST_S.max(STALL_STEPS * longest),
            None => STALL_UNTIMED_S,
        };
        let own = self.pulse.and_then(|pulse| pulse.stall_after_s);
        let limit = stall_after.map(|limit| limit.as_secs_f64()).or(own);
        holder.frozen.is_some()
            || (status.quiet_s).is_some_and(|quiet| quiet >= limit.unwrap_or_else(by_pace))
            || (self.recent.ending_since_commit().as_ref()).is_some_and(is_stall)
    }

    /// Whether a writer reads as dead while its supervisor still waits for it. That is how a
    /// frozen one looks from another host.
    fn is_silent(&self, status: &Status) -> bool {
        let Some(Restarter::Supervisor { started_ms }) = status.restarter else {
            return false;
        };
        let ended_ms = status.last_ending.as_ref().map_or(0, |e| e.time_ms);
        let pulsed_ms = self.pulse.and_then(|pulse| pulse.last_seen.time_ms);
        let heard_ms = pulsed_ms.max(self.recent.last().map(|event| event.time_ms));
        let is_awaited = |heard_ms| {
            heard_ms > started_ms.max(ended_ms) && self.now_ms.saturating_sub(heard_ms) >= SILENT_MS
        };
        self.writers.died && heard_ms.is_some_and(is_awaited)
    }

    fn is_dead(&self, status: &Status) -> bool {
        let is_run = |last: &LoggedEvent| !matches!(last.name(), "rewound" | "repaired");
        let is_kill = |ending: &Ending| matches!(&*ending.cause, "signal" | "out_of_memory");
        match status.state {
            State::Running => false,
            _ if status.stop_reason.is_some() => false,
            _ if matches!(status.restarter, Some(Restarter::Supervisor { .. })) => false,
            // It was killed in its export.
            State::Finished => {
                self.writers.died || status.last_ending.as_ref().is_some_and(is_kill)
            }
            // A root that was only pulled, or only opened, has had no attempt.
            _ => self.writers.died || self.recent.last().is_some_and(is_run),
        }
    }

    fn is_failing(&self, status: &Status) -> bool {
        let has_failed = match status.state {
            // One crash is for the supervisor to mend, but not a second with no commit between.
            State::Running => {
                status.attempts_since_commit > 1 && self.recent.ending_since_commit().is_some()
            }
            _ => (status.last_ending.as_ref())
                .is_some_and(|ending| matches!(&*ending.cause, "error" | "exit")),
        };
        has_failed
            || status.failed_commits.is_some()
            || status.last_error.is_some()
            || status.gave_up.is_some()
    }

    fn is_mirror_behind(&self, status: &Status) -> bool {
        let Some(mirror) = &status.mirror else {
            return false;
        };
        let (lags, news) = (mirror.cursor < status.cursor, self.recent.mirror_news());
        let is_old = |time_ms| self.now_ms.saturating_sub(time_ms) > MIRROR_LAG_MS;
        let has_waited = || (self.recent.first_commit_after(mirror.cursor)).is_some_and(is_old);
        match status.state {
            State::Running => lags && (news == Some("mirror_failed") || has_waited()),
            _ => lags || news == Some("mirror_behind"),
        }
    }
}
