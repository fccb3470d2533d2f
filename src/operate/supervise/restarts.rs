//! Whether a job that failed is started again, and after what wait.

use std::path::Path;
use std::time::{Duration, Instant};

use super::RunOptions;

/// The wait after an attempt that committed. It doubles with each that did not.
const BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Each call returns the wait, or why to give up.
pub(super) struct Restarts<'a> {
    options: &'a RunOptions,
    failures: u32,
    /// How many of them in a row made no commit.
    fruitless: u32,
    /// Since when the attempts have been blocked, and how many were.
    blocked: Option<(Instant, u32)>,
}

impl<'a> Restarts<'a> {
    pub(super) fn new(options: &'a RunOptions) -> Self {
        Self {
            options,
            failures: 0,
            fruitless: 0,
            blocked: None,
        }
    }

    pub(super) fn after_failure(
        &mut self,
        advanced: bool,
        has_root: bool,
        root: &Path,
    ) -> Result<Duration, String> {
        self.blocked = None;
        self.failures += 1;
        self.fruitless = if advanced { 0 } else { self.fruitless + 1 };
        let (attempts, in_a_row) = match self.fruitless {
            1 => ("an attempt".into(), ""),
            count => (format!("{count} attempts"), " in a row"),
        };
        match (
            self.fruitless >= self.options.patience,
            self.options.max_restarts,
        ) {
            (true, _) if has_root => Err(format!("{attempts}{in_a_row} made no new commit")),
            (true, _) => Err(format!(
                "{attempts} left no checkpoint in {}",
                root.display()
            )),
            (_, Some(most)) if self.failures > most => {
                Err(format!("the limit of {most} restarts is reached"))
            }
            _ => Ok(back_off(self.fruitless)),
        }
    }

    /// After an attempt that met a busy root or an outage.
    pub(super) fn after_block(&mut self, advanced: bool) -> Result<Duration, String> {
        if advanced {
            (self.blocked, self.fruitless) = (None, 0);
        }
        self.keep_waiting()?;
        let count = self.blocked.as_mut().map_or(0, |(_, count)| {
            *count += 1;
            *count - 1
        });
        Ok(back_off(count))
    }

    /// While the root is busy or the outage lasts.
    pub(super) fn keep_waiting(&mut self) -> Result<(), String> {
        let (since, _) = self.blocked.get_or_insert((Instant::now(), 0));
        if since.elapsed() >= self.options.max_wait {
            let limit = humantime::format_duration(self.options.max_wait);
            return Err(format!("it has waited for {limit} (--max-wait)"));
        }
        Ok(())
    }
}

fn back_off(doublings: u32) -> Duration {
    (BACK_OFF * 2_u32.saturating_pow(doublings)).min(LONGEST_WAIT)
}
