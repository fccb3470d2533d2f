//! The time by which an attempt must have ended.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::slurm::{self, END_TIME};
use crate::units::{ambiguity, parse_duration, parse_time};
use crate::{Error, Result, events};

/// Slurm checks time limits about twice a minute, and other clocks than its own may be off.
pub(crate) const SLURM_MARGIN: Duration = Duration::from_secs(60);

/// When an attempt must have ended. The run commits and stops at the last boundary after which
/// another step and its commit would not fit. Every attempt runs at least one step.
///
/// As text it is `auto`, `none`, a duration such as `3h50m` or `1-12:00:00`, or a time with its
/// zone, such as `2030-01-31T18:00:00Z` or `2030-01-31T18:00:00+01:00`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deadline {
    /// In a Slurm job its time limit, and otherwise none. `squeue` is asked at boundaries, so a
    /// changed limit is followed. Where it cannot be, `SLURM_JOB_END_TIME` counts.
    #[default]
    Auto,
    /// No deadline.
    None,
    /// This long after the checkpoint was opened.
    After(Duration),
    /// This instant. The wall clock is read once, when the checkpoint is opened.
    At(SystemTime),
}

impl Deadline {
    /// The time that is left at `now`, less the margin. `slurm_end` is Slurm's variable.
    pub(crate) fn left(
        self,
        margin: Option<Duration>,
        now: SystemTime,
        slurm_end: Option<&str>,
    ) -> Option<Duration> {
        let until = |end: SystemTime| end.duration_since(now).unwrap_or_default();
        let (left, usual_margin) = match self {
            Self::None => return None,
            Self::After(duration) => (duration, Duration::ZERO),
            Self::At(end) => (until(end), Duration::ZERO),
            Self::Auto => (until(parse_slurm_end(slurm_end?)?), SLURM_MARGIN),
        };
        Some(left.saturating_sub(margin.unwrap_or(usual_margin)))
    }
}

fn parse_slurm_end(text: &str) -> Option<SystemTime> {
    let end = slurm::unix_time(text);
    if end.is_none() && !text.trim().is_empty() {
        events::warn(&format!(
            "{END_TIME} is {text:?}, not a Unix time, so there is no deadline"
        ));
    }
    end
}

impl FromStr for Deadline {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = match &*text.trim().to_uppercase() {
            "AUTO" => Some(Self::Auto),
            // The last two are how Slurm writes a job without a limit.
            "NONE" | "UNLIMITED" | "INFINITE" => Some(Self::None),
            _ => (parse_time(text).map(Self::At)).or(parse_duration(text).ok().map(Self::After)),
        };
        parsed.ok_or_else(|| {
            let why = ambiguity(text).map_or(String::new(), |why| format!(": {why}"));
            Error::invalid(format!(
                "{text:?} is not a deadline{why}; use `auto`, `none`, a duration like `3h50m` or \
                 `1-12:00:00`, a UTC time like `2030-01-31T18:00:00Z`, or a time with an offset \
                 like `2030-01-31T18:00:00+01:00`"
            ))
        })
    }
}
