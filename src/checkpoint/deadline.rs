//! Stopping before the time runs out.

use std::collections::VecDeque;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::units::{ambiguity, parse_duration, parse_time};
use crate::{Error, Result, events};

/// Slurm checks time limits about twice a minute, and other clocks than its own may be off.
const SLURM_MARGIN: Duration = Duration::from_secs(60);
const SLURM_END: &str = "SLURM_JOB_END_TIME";

/// When an attempt must have ended. The run commits and stops at the last boundary after which
/// another step and its commit would not fit. Every attempt runs at least one step.
///
/// As text it is `auto`, `none`, a duration such as `3h50m` or `1-12:00:00`, or a time with its
/// zone, such as `2030-01-31T18:00:00Z` or `2030-01-31T18:00:00+01:00`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deadline {
    /// Slurm's `SLURM_JOB_END_TIME` if that is set, and otherwise none.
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
    pub(super) fn left(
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

pub(super) fn slurm_end() -> Option<String> {
    std::env::var(SLURM_END).ok()
}

fn parse_slurm_end(text: &str) -> Option<SystemTime> {
    let seconds = text.trim().parse().ok().filter(|seconds| *seconds > 0);
    let end = seconds.and_then(|s| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(s)));
    if end.is_none() && !text.trim().is_empty() {
        events::warn(&format!(
            "{SLURM_END} is {text:?}, not a Unix time, so there is no deadline"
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

/// The last few measurements of something, such as the time of a step.
#[derive(Default)]
pub(super) struct Recent(VecDeque<Duration>);

impl Recent {
    /// Enough to span a model whose layers alternate in size, and few enough to forget a warm-up.
    const KEPT: usize = 16;

    pub(super) fn add(&mut self, time: Duration) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(time);
    }

    /// What to allow for the next one.
    pub(super) fn longest(&self) -> Duration {
        self.0.iter().copied().max().unwrap_or_default()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
