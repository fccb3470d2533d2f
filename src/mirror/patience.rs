//! Waiting for a mirror that is away, or that throttles its requests.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::bucket::Tuning;
use crate::error::Outage;
use crate::events;
use crate::sys::sync::lock;

/// How often a wait says so, and how often it looks whether it should end.
const WARN_EVERY: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

/// How long a call is tried again. The default tries once.
#[derive(Clone, Default)]
pub(crate) struct Patience {
    limit: Duration,
    /// Any of these ends the wait early.
    stops: Vec<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// Shared by calls that wait side by side, so that only one of them speaks.
    warned: Arc<Mutex<Option<Instant>>>,
}

impl Patience {
    pub(crate) const DEFAULT_LIMIT: Duration = Duration::from_secs(300);

    pub(crate) fn new(limit: Duration) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub(crate) fn end_when(&mut self, is_stopped: impl Fn() -> bool + Send + Sync + 'static) {
        self.stops.push(Arc::new(is_stopped));
    }

    /// Repeats `call` while it fails with an [`Outage`]. `action` completes "cannot …".
    pub(super) fn wait_for<T>(
        &self,
        tuning: Tuning,
        action: impl Fn() -> String,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let (began, mut pause) = (Instant::now(), tuning.first_pause);
        let left = || self.limit.saturating_sub(began.elapsed());
        let is_stopped = || self.stops.iter().any(|is_stopped| is_stopped());
        loop {
            let error = match call() {
                Err(error) if Outage::caused(&error) && !self.limit.is_zero() => error,
                outcome => return outcome,
            };
            let give_up = |why| {
                let waited = seconds(began.elapsed());
                Err(Outage::error(
                    error.kind(),
                    format!("{error}; {why} after {waited}"),
                ))
            };
            if left().is_zero() {
                return give_up("gave up waiting");
            }
            if self.is_time_to_warn() {
                let (action, left) = (action(), seconds(left()));
                events::warn(&format!(
                    "cannot {action}: {error}; waiting for the mirror, for up to {left} more"
                ));
            }
            let end = Instant::now() + pause.min(left());
            while !is_stopped() && Instant::now() < end {
                std::thread::sleep(POLL.min(pause));
            }
            if is_stopped() {
                return give_up("a stop has ended the wait");
            }
            pause = tuning.longest_pause.min(pause * 2);
        }
    }

    fn is_time_to_warn(&self) -> bool {
        let mut warned = lock(&self.warned);
        warned.take_if(|last| last.elapsed() >= WARN_EVERY);
        warned.is_none() && warned.replace(Instant::now()).is_none()
    }
}

fn seconds(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(time.as_secs_f64().round() as u64))
}
