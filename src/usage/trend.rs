//! Whether memory will last to the end of the plan.

use std::collections::VecDeque;

use super::memory::size;

/// How many of the latest steps count, and how many it takes to speak of a trend.
const MOST: usize = 16;
const FEWEST: usize = 4;

/// Follows the memory in use from step to step, until it has warned once.
#[derive(Default)]
pub(crate) struct Trend {
    /// A cursor, and the peak during the step before it.
    peaks: VecDeque<(usize, u64)>,
    warned: bool,
}

impl Trend {
    /// Takes in a step's peak and the room above it. Returns a warning if the growth so far
    /// fills that room before `steps` are done.
    pub(crate) fn check(
        &mut self,
        cursor: usize,
        steps: usize,
        peak: u64,
        room: u64,
    ) -> Option<String> {
        if self.peaks.len() == MOST {
            self.peaks.pop_front();
        }
        self.peaks.push_back((cursor, peak));
        // Two steps apart, so that layers of two kinds that take turns are no trend.
        let pairs = self.peaks.iter().zip(self.peaks.iter().skip(2));
        let mut rises: Vec<_> = pairs
            .map(|((from, a), (to, b))| {
                b.saturating_sub(*a) / to.saturating_sub(*from).max(1) as u64
            })
            .collect();
        rises.sort_unstable();
        // The lower median, so that caches that fill during the first steps are no trend.
        let rise = *rises.get(rises.len().checked_sub(1)? / 2)?;
        let last = cursor.saturating_add(room.checked_div(rise)? as usize);
        if self.warned || self.peaks.len() < FEWEST || last >= steps {
            return None;
        }
        self.warned = true;
        Some(format!(
            "memory may run out: it grows by {} a step, and the {} that are left last until step \
             {last} of {steps}; look for something that each step keeps alive",
            size(rise),
            size(room)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The warnings of a plan of 30 steps, with peaks and a limit in GiB.
    fn warnings(limit: u64, peak: impl Fn(u64) -> u64) -> Vec<(usize, String)> {
        let mut trend = Trend::default();
        let check = |cursor: usize| {
            let peak = peak(cursor as u64);
            let room = limit.saturating_sub(peak);
            Some((cursor, trend.check(cursor, 30, peak << 30, room << 30)?))
        };
        (1..=30).filter_map(check).collect()
    }

    #[test]
    fn warns_once_and_early_of_a_leak_that_will_not_fit() {
        let message = "memory may run out: it grows by 1.0 GiB a step, and the 25.0 GiB that are \
                       left last until step 29 of 30; look for something that each step keeps alive";
        assert_eq!(warnings(39, |step| 10 + step), [(4, message.into())]);
        assert_eq!(warnings(40, |step| 10 + step), []);
    }

    #[test]
    fn one_jump_and_a_saw_tooth_are_no_trend() {
        assert_eq!(warnings(21, |step| if step < 2 { 1 } else { 20 }), []);
        assert_eq!(warnings(21, |step| 20 - 10 * (step % 2)), []);
    }
}
