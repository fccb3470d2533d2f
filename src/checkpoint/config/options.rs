//! Options that people type: whether to resume, when to commit, and what to do if that fails.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::time::Duration;

use crate::units::{ambiguity, parse_duration};
use crate::{Error, Result};

/// What to do with what a root already holds. A root that is damaged or belongs to another job
/// is an error under every policy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// Resume if there is a generation, and start at 0 if there is none.
    #[default]
    Auto,
    /// Resume. No generation is [`Error::NotFound`].
    Required,
    /// Start at 0. A generation is [`Error::Exists`]: nothing is ever overwritten.
    Never,
}

impl FromStr for Resume {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut policies = [Self::Auto, Self::Required, Self::Never].into_iter();
        let found = policies.find(|policy| text.trim().eq_ignore_ascii_case(&policy.to_string()));
        found.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a resume policy; use `auto`, `required` or `never`"
            ))
        })
    }
}

impl fmt::Display for Resume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Required => "required",
            Self::Never => "never",
        })
    }
}

/// What to do when the system refuses a commit, as a full disk does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnCommitError {
    /// Return the error.
    #[default]
    Raise,
    /// Warn, keep the commit's artifacts in memory, and try again at the next boundary. A stop
    /// and the last step still fail if they cannot commit, and so does any error but
    /// [`Error::Storage`].
    Continue,
}

impl FromStr for OnCommitError {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_lowercase() {
            "raise" => Ok(Self::Raise),
            "continue" => Ok(Self::Continue),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a policy for commit errors; use `raise` or `continue`"
            ))),
        }
    }
}

/// When a resume verifies the artifacts. The state is always verified before the job sees it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// Before the job is restored. Damage makes the run fall back to an older generation.
    #[default]
    Eager,
    /// Each when it is read, and the rest behind the first step. The first commit waits for that.
    /// Damage that no mirror can mend ends the run, and the next start then verifies eagerly.
    Lazy,
}

impl FromStr for Verify {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_lowercase() {
            "eager" => Ok(Self::Eager),
            "lazy" => Ok(Self::Lazy),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a time to verify; use `eager` or `lazy`"
            ))),
        }
    }
}

/// How a background commit takes the large values of the state. Artifacts are always copied.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SnapshotMode {
    /// Copy them before the boundary returns. This suits a job that changes its tensors in place.
    #[default]
    Copy,
    /// Keep references, and let go of each once it is written. This suits a job that replaces its
    /// tensors. One that changes a [`Tensor`](crate::Tensor) meanwhile pays for a copy of it.
    Borrow,
}

impl FromStr for SnapshotMode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match &*text.trim().to_lowercase() {
            "copy" => Ok(Self::Copy),
            "borrow" => Ok(Self::Borrow),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a way to take a snapshot; use `copy` or `borrow`"
            ))),
        }
    }
}

/// How often to commit: every N steps (`"N"`, `"step:N"` or `"layer:N"`), or after a
/// [duration](parse_duration) (`"10m"`, `"time:10m"` or `"04:00:00"`), or as often as a
/// share of the time allows (`"overhead:1%"`). The last step and a stop always commit. The default is every step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Interval(Every);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Every {
    Steps(NonZeroUsize),
    Time(Duration),
    /// In millionths.
    Overhead(u32),
}

impl Interval {
    /// Commits whenever the cursor is a multiple of `steps`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `steps` is 0.
    pub fn steps(steps: usize) -> Result<Self> {
        let steps = NonZeroUsize::new(steps).map(Every::Steps).map(Self);
        steps.ok_or_else(|| Error::invalid("an interval must be at least 1 step"))
    }

    /// Commits at the first boundary that comes this long after the last commit began.
    pub fn time(time: Duration) -> Self {
        Self(Every::Time(time))
    }

    /// Commits as often as keeps the time that the loop waits for commits below this percentage of
    /// all its time. The first boundary of each attempt commits, to measure that wait.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `percent` is at least 0.0001 and below 100.
    pub fn overhead(percent: f64) -> Result<Self> {
        match (1e-4..100.0).contains(&percent) {
            true => Ok(Self(Every::Overhead((percent * 1e4).round() as u32))),
            false => Err(Error::invalid(format!(
                "an overhead of {percent}% is not between 0.0001% and 100%"
            ))),
        }
    }

    /// `overhead` is the share of its time that the loop will have waited, if it commits now.
    pub(crate) fn is_due(&self, cursor: usize, since_commit: Duration, overhead: f64) -> bool {
        match self.0 {
            Every::Steps(steps) => cursor.is_multiple_of(steps.get()),
            Every::Time(time) => since_commit >= time,
            Every::Overhead(millionths) => overhead <= f64::from(millionths) / 1e6,
        }
    }
}

impl Default for Interval {
    fn default() -> Self {
        Self(Every::Steps(NonZeroUsize::MIN))
    }
}

impl FromStr for Interval {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| {
            Error::invalid(format!(
                "{text:?} is not an interval{why}; use `N`, `step:N` or `layer:N`, with N at least \
                 1, a time like `time:90s`, `time:10m` or `04:00:00`, or a percentage like \
                 `overhead:1%`"
            ))
        };
        let lower = text.trim().to_lowercase();
        let (unit, amount) = match lower.split_once(':') {
            Some((unit, amount)) if unit.starts_with(char::is_alphabetic) => (unit.trim(), amount),
            _ if lower.parse::<usize>().is_ok() => ("step", &*lower),
            _ if lower.ends_with('%') => ("overhead", &*lower),
            _ => ("time", &*lower),
        };
        let every = match unit {
            "step" | "steps" | "layer" | "layers" => amount.trim().parse().ok().map(Every::Steps),
            "time" => (parse_duration(amount).ok())
                .filter(|time| !time.is_zero())
                .map(Every::Time),
            "overhead" => (amount.strip_suffix('%'))
                .and_then(|percent| Self::overhead(percent.trim().parse().ok()?).ok())
                .map(|interval| interval.0),
            _ => None,
        };
        every.map(Self).ok_or_else(|| match ambiguity(amount) {
            Some(why) if unit == "time" => refuse(&format!(": {why}")),
            _ => refuse(""),
        })
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Every::Steps(steps) => write!(f, "step:{steps}"),
            Every::Time(time) => write!(f, "time:{}", humantime::format_duration(time)),
            Every::Overhead(millionths) => write!(f, "overhead:{}%", f64::from(millionths) / 1e4),
        }
    }
}
