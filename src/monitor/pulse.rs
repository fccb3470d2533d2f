//! What a run says of itself while it lives, and so leaves behind when it is killed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::store::{Root, read_pulse};
use crate::usage::{Reading, size};
use crate::workers::{Board, Report};

/// The contents of `PULSE`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Pulse {
    /// Counts the pulses, which come every second at least. The first release wrote none.
    pub(crate) beat: u64,
    /// Inside a step, the seconds since the loop or any worker advanced.
    pub(crate) quiet_s: Option<f64>,
    /// The job's own limit on that.
    pub(crate) stall_after_s: Option<f64>,
    pub(crate) last_seen: LastSeen,
    pub(crate) workers: Vec<Report>,
    /// Only while someone watches.
    pub(crate) readings: Vec<Reading>,
}

/// What a run was doing, when that was last known.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LastSeen {
    /// The position in the plan of the step that it was in. `None` before its first.
    pub step: Option<usize>,
    /// That step's name.
    pub step_name: Option<String>,
    /// Its phase. `None` while the job was loading.
    pub phase: Option<String>,
    /// The resident bytes of its process tree.
    pub memory: Option<u64>,
    /// How many more it could have taken.
    pub memory_available: Option<u64>,
    /// When the memory was read, in milliseconds since 1970.
    pub time_ms: Option<u64>,
}

impl LastSeen {
    /// Takes the step and the phase from the loop's own slot.
    pub(super) fn update(&mut self, workers: &[Report]) {
        if let Some(own) = workers.first().filter(|worker| worker.slot == Some(0)) {
            let step = own.job.map(|job| job as usize);
            self.step_name.take_if(|_| step != self.step);
            (self.step, self.phase) = (step, own.phase.clone());
        }
    }
}

impl Pulse {
    /// An attempt's last pulse. Its board, if that is on this machine, knows of the moments since.
    pub(crate) fn read(root: &Root, attempt: &str) -> Option<Self> {
        let mut pulse: Self = serde_json::from_slice(&read_pulse(root, attempt)?).ok()?;
        if let Ok(board) = Board::attach(attempt) {
            pulse.last_seen.update(&board.peek());
        }
        Some(pulse)
    }
}

impl fmt::Display for LastSeen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.step, &self.step_name) {
            (None, _) => f.write_str("before its first step")?,
            (Some(step), Some(name)) if *name != step.to_string() => {
                write!(f, "step {step} ({name})")?
            }
            (Some(step), _) => write!(f, "step {step}")?,
        }
        if let Some(phase) = &self.phase {
            write!(f, ", {phase}")?;
        }
        if let Some(memory) = self.memory {
            write!(f, ", using {} of memory", size(memory))?;
        }
        (self.memory_available).map_or(Ok(()), |room| write!(f, " with {} left", size(room)))
    }
}
