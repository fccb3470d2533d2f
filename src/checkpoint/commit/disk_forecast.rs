//! Whether the disk will hold the rest of the plan.

use crate::store::Receipt;

/// Follows the size of the head from commit to commit, until it has warned once.
pub(crate) struct Forecast {
    steps: u64,
    keep_every: Option<u64>,
    /// The cursor and the size of this attempt's first generation.
    first: Option<(u64, u64)>,
    previous_size: u64,
    warned: bool,
}

impl Forecast {
    pub(crate) fn new(steps: usize, keep_every: Option<u64>) -> Self {
        Self {
            steps: steps as u64,
            keep_every,
            first: None,
            previous_size: 0,
            warned: false,
        }
    }

    /// Takes in a commit. Returns a warning if the steps left need more than what `free` says.
    pub(crate) fn check(
        &mut self,
        cursor: u64,
        receipt: &Receipt,
        free: impl FnOnce() -> Option<u64>,
    ) -> Option<String> {
        let size = receipt.written + receipt.reused;
        let growth = size.saturating_sub(std::mem::replace(&mut self.previous_size, size));
        let (first_cursor, first_size) = *self.first.get_or_insert((cursor, size));
        let left = self.steps.saturating_sub(cursor);
        if self.warned || cursor == first_cursor || left == 0 {
            return None;
        }
        let per_step = size.saturating_sub(first_size) / (cursor - first_cursor);
        // What a commit replaces, mostly the state, needs room once more while it is written,
        // and again for each generation that `keep_every` keeps.
        let replaced = receipt.written.saturating_sub(growth);
        let copies = 1 + self.keep_every.map_or(0, |steps| left / steps);
        let needed = per_step
            .saturating_mul(left)
            .saturating_add(replaced.saturating_mul(copies));
        let free = free().filter(|free| *free < needed)?;
        self.warned = true;
        let [needed, free] = [needed, free].map(|bytes| bytes.div_ceil(1 << 20));
        Some(format!(
            "at the rate so far, the {left} steps left need {needed} MiB, and the disk has {free} MiB free"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Digest;

    /// The cursors that warn, where each of 10 steps adds 1 MiB and replaces a state of 5 MiB.
    fn warnings(keep_every: Option<u64>, free_mib: u64) -> Vec<(u64, String)> {
        let mut forecast = Forecast::new(10, keep_every);
        let check = |cursor: u64| {
            let receipt = Receipt {
                continuation: Digest::of(b""),
                table: Default::default(),
                written: 6 << 20,
                reused: (cursor - 1) << 20,
            };
            Some((
                cursor,
                forecast.check(cursor, &receipt, || Some(free_mib << 20))?,
            ))
        };
        (1..=10).filter_map(check).collect()
    }

    #[test]
    fn warns_once_and_early_only_if_the_rest_does_not_fit() {
        assert_eq!(warnings(None, 13), []);
        let message =
            "at the rate so far, the 8 steps left need 13 MiB, and the disk has 12 MiB free";
        assert_eq!(warnings(None, 12), [(2, message.into())]);
        assert!(warnings(Some(2), 13)[0].1.contains("need 33 MiB"));
    }
}
