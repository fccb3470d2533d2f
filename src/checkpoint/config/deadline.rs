//! Stopping before the time runs out.

use std::collections::VecDeque;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use super::Config;
use crate::slurm::{self, END_TIME, Job};
use crate::sys::host::Host;
use crate::units::{ambiguity, parse_duration, parse_time};
use crate::{Error, Result, events};

/// Slurm checks time limits about twice a minute, and other clocks than its own may be off.
const SLURM_MARGIN: Duration = Duration::from_secs(60);
/// The longest time between two questions to Slurm.
const ASK_SELDOM: Duration = Duration::from_secs(300);
/// The loop waits for each answer, so a slow controller is left alone this many times as long.
const PAUSE_PER_ANSWER: u32 = 50;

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

/// A [`Deadline`] on the host's monotonic clock.
pub(crate) struct TimeLimit {
    /// When the last commit must be durable.
    pub(crate) deadline: Option<Duration>,
    /// When a wait for the mirror has to end. It may take half of the margin.
    pub(crate) last_moment: Option<Duration>,
    margin: Option<Duration>,
    /// The Slurm job whose limit this follows, and when to ask about it next.
    followed: Option<(u32, Duration)>,
    /// The least time between two questions.
    pause: Duration,
}

impl TimeLimit {
    pub(crate) fn new(config: &Config, host: &dyn Host) -> Self {
        let deadline = config.deadline;
        let job = slurm::own_job().filter(|_| deadline == Deadline::Auto);
        let mut limit = Self {
            deadline: None,
            last_moment: None,
            margin: config.deadline_margin,
            followed: job.map(|job| (job, Duration::ZERO)),
            // One rank's deadline stops them all, so the others spare the controller.
            pause: match config.group.as_ref().map(|group| group.0.rank()) {
                None | Some(0) => slurm::ASK_EVERY,
                Some(_) => ASK_SELDOM,
            },
        };
        limit.set(deadline, host, std::env::var(END_TIME).ok().as_deref());
        if let Err(error) = limit.follow(host)
            && limit.deadline.is_none()
        {
            events::warn(&format!(
                "{error}; Slurm's time limit is unknown, so there is no deadline"
            ));
        }
        limit
    }

    /// Asks Slurm again, unless that was done a moment ago. A failure changes nothing.
    pub(crate) fn follow(&mut self, host: &dyn Host) -> Result<()> {
        let Some((number, _)) = self.followed.filter(|(_, next)| host.now() >= *next) else {
            return Ok(());
        };
        let (began, answer, now) = (host.now(), Job::ask(number), host.now());
        let pause = (now.saturating_sub(began) * PAUSE_PER_ANSWER).clamp(self.pause, ASK_SELDOM);
        self.followed = Some((number, now + pause));
        // The end of a job that was cancelled is no deadline.
        if let Some(job) = answer?.filter(Job::is_running) {
            self.margin.get_or_insert(SLURM_MARGIN);
            self.set(job.end.map_or(Deadline::None, Deadline::At), host, None);
        }
        Ok(())
    }

    fn set(&mut self, deadline: Deadline, host: &dyn Host, slurm_end: Option<&str>) {
        let now = host.now();
        let wall = SystemTime::UNIX_EPOCH + Duration::from_millis(host.wall_ms());
        let end = |margin| Some(now.saturating_add(deadline.left(margin, wall, slurm_end)?));
        self.deadline = end(self.margin);
        self.last_moment = (self.deadline)
            .and_then(|early| Some(early + (end(Some(Duration::ZERO))? - early) / 2));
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

/// The last few measurements of something, such as the time of a step.
#[derive(Default)]
pub(crate) struct Recent(VecDeque<Duration>);

impl Recent {
    /// Enough to span a model whose layers alternate in size, and few enough to forget a warm-up.
    const KEPT: usize = 16;

    pub(crate) fn add(&mut self, time: Duration) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(time);
    }

    /// What to allow for the next one.
    pub(crate) fn longest(&self) -> Duration {
        self.0.iter().copied().max().unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
