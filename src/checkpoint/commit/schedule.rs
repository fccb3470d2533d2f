//! When to commit, and when to stop for the deadline, from measured times.

use std::collections::VecDeque;
use std::time::Duration;

use crate::checkpoint::config::Config;

/// The most step times that one event lists.
const STEPS_LISTED: usize = 1000;

/// All times are on the host's monotonic clock.
pub(crate) struct Schedule {
    /// When the last commit must be durable.
    deadline: Option<Duration>,
    /// When the step that is running began.
    step_began: Duration,
    last_commit: Option<Duration>,
    started: Duration,
    steps: Recent,
    /// From the start of a boundary until its commit was durable.
    commits: Recent,
    /// Those times, divided by the steps that each commit covered.
    commits_per_step: Recent,
    /// How long each boundary that committed held the loop up, and all of them together.
    blocks: Recent,
    blocked: Duration,
    /// When the boundary that is being crossed began, if it commits.
    committing_since: Option<Duration>,
    /// Whether a commit has begun and is not durable yet.
    is_in_flight: bool,
    /// How many steps have ended since the last commit began, and how many that one covered.
    uncommitted: u32,
    covered: u32,
    /// The times of the steps since the last commit, in seconds.
    unreported: Vec<f64>,
}

impl Schedule {
    pub(crate) fn new(now: Duration, deadline: Option<Duration>) -> Self {
        Self {
            deadline,
            step_began: now,
            last_commit: None,
            started: now,
            steps: Recent::default(),
            commits: Recent::default(),
            commits_per_step: Recent::default(),
            blocks: Recent::default(),
            blocked: Duration::ZERO,
            committing_since: None,
            is_in_flight: false,
            uncommitted: 0,
            covered: 1,
            unreported: Vec::new(),
        }
    }

    pub(crate) fn move_deadline(&mut self, deadline: Option<Duration>) {
        self.deadline = deadline;
    }

    pub(crate) fn step_began(&mut self, now: Duration) {
        self.step_began = now;
        if let Some(began) = self.committing_since.take() {
            self.blocks.add(now.saturating_sub(began));
            self.blocked += now.saturating_sub(began);
        }
    }

    pub(crate) fn step_ended(&mut self, now: Duration) {
        let time = now.saturating_sub(self.step_began);
        self.steps.add(time);
        self.uncommitted += 1;
        if self.unreported.len() == 2 * STEPS_LISTED {
            self.unreported.drain(..STEPS_LISTED);
        }
        self.unreported.push(time.as_micros() as f64 / 1e6);
    }

    /// Notes a capture, and returns the times of the latest steps that it covers.
    pub(crate) fn commit_began(&mut self, now: Duration) -> Vec<f64> {
        (self.last_commit, self.committing_since) = (Some(now), Some(now));
        self.is_in_flight = true;
        self.covered = std::mem::take(&mut self.uncommitted).max(1);
        let mut times = std::mem::take(&mut self.unreported);
        times.split_off(times.len().saturating_sub(STEPS_LISTED))
    }

    pub(crate) fn commit_took(&mut self, time: Duration) {
        self.is_in_flight = false;
        self.commits.add(time);
        self.commits_per_step.add(time / self.covered);
    }

    pub(crate) fn is_due(&self, config: &Config, cursor: usize, now: Duration) -> bool {
        let since = now.saturating_sub(self.last_commit.unwrap_or(self.started));
        config.interval.is_due(cursor, since, self.overhead_with_a_commit(now))
            || config.retention.keeps_forever(cursor as u64)
            // A deadline cannot allow for a commit before one has been timed.
            || (self.deadline.is_some() && self.last_commit.is_none())
            || self.backlog_may_not_fit(now)
    }

    /// The share of its time that the loop will have waited for commits, if it commits now. A
    /// commit behind one that is in flight would wait for nobody knows how long.
    fn overhead_with_a_commit(&self, now: Duration) -> f64 {
        let next = self.blocks.longest();
        match (self.is_in_flight, self.blocked + next) {
            (true, _) => 1.0,
            (false, Duration::ZERO) => 0.0,
            (false, blocked) => blocked.div_duration_f64(now.saturating_sub(self.started) + next),
        }
    }

    /// Artifacts and deferred work pile up between commits. At worst all of a commit's time grows
    /// with them, so they are committed while even that would fit.
    fn backlog_may_not_fit(&self, now: Duration) -> bool {
        let worst = self.commits_per_step.longest() * (self.uncommitted + 1);
        self.deadline
            .is_some_and(|end| now + self.steps.longest() + worst > end)
    }

    /// Whether, now that a boundary's commit has been made or begun, another step and its commit
    /// would miss the deadline. That commit may have taken longer than any before.
    pub(crate) fn is_out_of_time_after_commit(&self, now: Duration) -> bool {
        self.deadline
            .is_some_and(|end| now + self.steps.longest() + self.commits.longest() > end)
    }

    /// Whether the deadline needs the time of the commit in flight, having no other.
    pub(crate) fn lacks_commit_time(&self) -> bool {
        self.deadline.is_some() && self.commits.is_empty()
    }

    /// Whether another step and its commit would miss the deadline, if the loop went on from
    /// the boundary that begins `now`.
    pub(crate) fn is_out_of_time(
        &self,
        config: &Config,
        background: bool,
        cursor: usize,
        now: Duration,
    ) -> bool {
        let step = self
            .steps
            .longest()
            .max(now.saturating_sub(self.step_began));
        let commit = self.commits.longest();
        let until_next = match (self.is_due(config, cursor, now), background) {
            (false, _) => step,
            (true, true) => step.max(commit),
            (true, false) => step + commit,
        };
        self.deadline
            .is_some_and(|end| now + until_next + commit > end)
    }
}

/// The last few measurements of something, such as the time of a step.
#[derive(Default)]
struct Recent(VecDeque<Duration>);

impl Recent {
    /// Enough to span a model whose layers alternate in size, and few enough to forget a warm-up.
    const KEPT: usize = 16;

    fn add(&mut self, time: Duration) {
        if self.0.len() == Self::KEPT {
            self.0.pop_front();
        }
        self.0.push_back(time);
    }

    /// What to allow for the next one.
    fn longest(&self) -> Duration {
        self.0.iter().copied().max().unwrap_or_default()
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
