//! The thread that runs a run's watchdog and writes its pulse.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::instruments::Instruments;
use super::pulse::{LastSeen, Pulse};
use crate::looper::Plan;
use crate::store::{Workspace, take_watched, write_pulse};
use crate::workers::{Report, Watchdog};

const ROUND: Duration = Duration::from_millis(250);
/// A pulse that has not changed is written again after this, and so within a second.
const REPEAT_AFTER: Duration = Duration::from_millis(700);
/// How long after the last look the pulse still carries the history, and how much of it.
const WATCHED_FOR: Duration = Duration::from_secs(5);
const POINTS: usize = 301;

#[derive(Clone)]
pub(super) struct PulseWriter {
    pub(super) instruments: Instruments,
    pub(super) plan: Arc<OnceLock<Plan>>,
    pub(super) workspace: Arc<Workspace>,
    pub(super) stall_after: Option<Duration>,
}

impl PulseWriter {
    /// Returns once `stop` is hung up.
    pub(super) fn run(&self, watchdog: &Watchdog, stop: &Receiver<()>) {
        let (sampler, mut watched, mut written) = (&self.instruments.sampler, None, None);
        let (mut beat, mut wrote, mut advanced) = (0, Instant::now(), Instant::now());
        loop {
            if take_watched(&self.workspace) {
                sampler.kick();
                watched = Some(Instant::now());
            }
            let is_watched = watched.is_some_and(|then| then.elapsed() < WATCHED_FOR);
            let workers = watchdog.check();
            let last_seen = self.last_seen(&workers);
            // Kept from round to round, since a worker that leaves takes its record along.
            let on_board = Instant::now().checked_sub(self.instruments.board.quiet());
            advanced = advanced.max(on_board.unwrap_or(advanced));
            if is_watched || wrote.elapsed() > REPEAT_AFTER || written.as_ref() != Some(&last_seen)
            {
                (beat, wrote) = (beat + 1, Instant::now());
                let readings = sampler.history(if is_watched { POINTS } else { 0 });
                let pulse = Pulse {
                    beat,
                    quiet_s: last_seen.step.map(|_| advanced.elapsed().as_secs_f64()),
                    stall_after_s: self.stall_after.map(|limit| limit.as_secs_f64()),
                    last_seen,
                    workers,
                    readings,
                };
                write_pulse(
                    &self.workspace,
                    &serde_json::to_vec(&pulse).unwrap_or_default(),
                );
                written = Some(pulse.last_seen);
            }
            if stop.recv_timeout(ROUND) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    pub(super) fn last_seen(&self, workers: &[Report]) -> LastSeen {
        let reading = self.instruments.sampler.latest();
        let mut seen = LastSeen {
            memory: reading.as_ref().and_then(|reading| reading.memory),
            memory_available: reading
                .as_ref()
                .and_then(|reading| reading.memory_available),
            time_ms: reading.map(|reading| reading.time_ms),
            ..LastSeen::default()
        };
        seen.update(workers);
        let step = (self.plan.get().zip(seen.step)).and_then(|(plan, at)| plan.steps().get(at));
        seen.step_name = step.map(|step| step.name().into());
        seen
    }
}
