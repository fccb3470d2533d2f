//! Following a deadline, which Slurm may move.

use std::time::{Duration, Instant, SystemTime};

use crate::checkpoint::config::Config;
use crate::checkpoint::config::deadline::{Deadline, SLURM_MARGIN};
use crate::slurm::{self, END_TIME, Job};
use crate::sys::host::Host;
use crate::{Result, events};

/// The longest time between two questions to Slurm.
const ASK_SELDOM: Duration = Duration::from_secs(300);
/// The loop waits for each answer, so a slow controller is left alone this many times as long.
const PAUSE_PER_ANSWER: u32 = 50;

/// A [`Deadline`] on the host's monotonic clock.
pub(crate) struct TimeLimit {
    /// When the last commit must be durable.
    pub(crate) deadline: Option<Duration>,
    /// When a wait for the mirror has to end. It may take half of the margin.
    last_moment: Option<Duration>,
    margin: Option<Duration>,
    /// The Slurm job whose limit this follows, and when to ask about it next.
    followed: Option<(u32, Duration)>,
    /// The least time between two questions.
    pause: Duration,
}

impl TimeLimit {
    pub(crate) fn new(config: &Config, rank: usize, host: &dyn Host) -> Self {
        let deadline = config.deadline;
        let job = slurm::own_job().filter(|_| deadline == Deadline::Auto);
        let mut limit = Self {
            deadline: None,
            last_moment: None,
            margin: config.deadline_margin,
            followed: job.map(|job| (job, Duration::ZERO)),
            // One rank's deadline stops them all, so the others spare the controller.
            pause: if rank == 0 {
                slurm::ASK_EVERY
            } else {
                ASK_SELDOM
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

    /// When a wait of at most `most` that begins now has to end, if ever.
    pub(crate) fn end_of_wait(&self, most: Duration, host: &dyn Host) -> Option<Instant> {
        let left = self.last_moment.map(|end| end.saturating_sub(host.now()));
        Instant::now().checked_add(left.map_or(most, |left| left.min(most)))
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
