//! What a watchdog says of a worker.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::phase::name_of;
use super::shared::layout::SharedMemory;
use super::shared::slot::View;

/// How a worker is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Health {
    /// It has no job.
    Idle,
    /// Its job is younger than the time that counts as a stall.
    Working,
    /// Its job is older than that, and advancing. A worker with no slot is never worse than this.
    Slow,
    /// It is alive, and has not advanced for that time.
    Stalled,
    /// Its process is gone, or its heartbeat has stopped. It is reported once.
    Dead,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One worker at one instant. Of a worker with no slot, only the job and its duration are known.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// How it is doing.
    pub health: Health,
    /// Its slot.
    pub slot: Option<usize>,
    /// Its process.
    pub pid: Option<u32>,
    /// The job that it started.
    pub job: Option<u64>,
    /// The seconds since then.
    pub job_s: Option<f64>,
    /// The name of its phase.
    pub phase: Option<String>,
    /// The seconds since it entered that.
    pub phase_s: Option<f64>,
    /// How often it has ticked in this job.
    pub progress: Option<u64>,
    /// The seconds since its last tick or change of phase.
    pub quiet_s: Option<f64>,
}

impl Report {
    pub(super) fn of(
        view: &View,
        memory: &SharedMemory,
        stall_after: Option<Duration>,
        now: u64,
    ) -> Self {
        let (record, index) = (&view.record, view.ticket.index());
        let (has_slot, is_busy) = (index < memory.slots(), record.phase != 0);
        let since = |then| Duration::from_millis(now.saturating_sub(then));
        let is_long = |then| stall_after.is_some_and(|limit| since(then) >= limit);
        let detailed = has_slot && is_busy;
        Self {
            health: match () {
                () if !is_busy => Health::Idle,
                () if has_slot && is_long(record.advanced) => Health::Stalled,
                () if is_long(record.job_began) => Health::Slow,
                () => Health::Working,
            },
            slot: has_slot.then_some(index),
            pid: has_slot.then_some(view.member.pid),
            job: record.job,
            job_s: is_busy.then(|| since(record.job_began).as_secs_f64()),
            phase: name_of(record.phase, memory).filter(|_| has_slot),
            phase_s: detailed.then(|| since(record.phase_began).as_secs_f64()),
            progress: detailed.then_some(record.progress),
            quiet_s: detailed.then(|| since(record.advanced).as_secs_f64()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(f, "the worker with pid {pid} is {}", self.health)?,
            None => write!(f, "a worker with no slot is {}", self.health)?,
        }
        if let Some((job, seconds)) = self.job.zip(self.job_s) {
            write!(f, ", {seconds:.1} s into job {job}")?;
        }
        if let Some((phase, seconds)) = self.phase.as_ref().zip(self.phase_s) {
            write!(f, ", in the phase {phase:?} for {seconds:.1} s")?;
        }
        Ok(())
    }
}
