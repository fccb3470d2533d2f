//! The earlier cursors whose artifacts a generation cannot give back.
//!
//! Each artifact names the step that saved it, so the artifacts at an earlier cursor are those of
//! the steps before it. A *gap* is a range of cursors for which that is not the whole truth.

use serde::{Deserialize, Serialize};

use super::index::{Entry, Table};

/// Beyond this many, the oldest gaps are merged, so that a manifest does not grow with its job.
const MOST: usize = 64;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gap {
    /// The first and the last cursor in it.
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) cause: Cause,
    /// Empty if it is not known.
    pub(crate) artifact: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// The artifact had the bytes that the step at `first - 1` saved, and lost them later.
    Replaced,
    /// The artifact, and perhaps others, had bytes in this range that were lost later.
    Changed,
    /// No commit was made at these cursors, and it is not known which step made which artifact.
    Uncommitted,
    /// The steps were committed by a release that noted no gaps.
    Unrecorded,
}

impl Gap {
    pub(crate) fn new(first: u64, last: u64, cause: Cause, artifact: &str) -> Self {
        Self {
            first,
            last,
            cause,
            artifact: artifact.into(),
        }
    }

    pub(crate) fn contains(&self, cursor: u64) -> bool {
        (self.first..=self.last).contains(&cursor)
    }
}

/// Sorts gaps, drops the empty ones, and merges the oldest of too many. No cursor leaves a gap.
pub(crate) fn tidy(mut gaps: Vec<Gap>) -> Vec<Gap> {
    gaps.retain(|gap| gap.first <= gap.last);
    gaps.sort_by_key(|gap| (gap.first, gap.last));
    gaps.dedup();
    // Merging gaps that touch costs only a name. Merging others costs the cursors between them.
    for only_touching in [true, false] {
        let mut surplus = gaps.len().saturating_sub(MOST);
        gaps.dedup_by(|later, earlier| {
            let merges = surplus > 0
                && ![earlier.cause, later.cause].contains(&Cause::Unrecorded)
                && (!only_touching || later.first <= earlier.last.saturating_add(1));
            if merges {
                surplus -= 1;
                (earlier.last, earlier.cause) = (earlier.last.max(later.last), Cause::Changed);
            }
            merges
        });
    }
    gaps
}

/// The gaps that the order of a table's names gives away, for steps that noted none. `older` is the
/// table of an earlier generation.
///
/// Names are numbered as they first appear. So a missing number is a removed artifact, and a name
/// whose bytes are newer than those of a later name was replaced.
pub(crate) fn infer(table: &Table, older: &Table, cursor: u64) -> Vec<Gap> {
    let mut entries: Vec<(_, &Entry)> = table.iter().collect();
    entries.sort_unstable_by_key(|(_, entry)| entry.order);
    let mut earliest_later = vec![u64::MAX; entries.len() + 1];
    for (position, (_, entry)) in entries.iter().enumerate().rev() {
        earliest_later[position] = entry.step.min(earliest_later[position + 1]);
    }
    let (mut gaps, mut first, mut next_order) = (Vec::new(), 1, 0);
    for ((name, entry), &later) in entries.iter().zip(&earliest_later[1..]) {
        if entry.order != next_order {
            gaps.push(Gap::new(first, cursor, Cause::Changed, ""));
        }
        next_order = entry.order.saturating_add(1);
        match entry.step > later || older.get(*name).is_some_and(|old| old.step != entry.step) {
            true => gaps.push(Gap::new(first, entry.step, Cause::Changed, name)),
            false => first = entry.step.saturating_add(1),
        }
    }
    let removed = older.keys().filter(|name| !table.contains_key(*name));
    gaps.extend(removed.map(|name| Gap::new(1, cursor, Cause::Changed, name)));
    // A step with no artifact of its own may have left them to a later commit.
    let mut steps: Vec<_> = entries.iter().map(|(_, entry)| entry.step).collect();
    steps.sort_unstable();
    let mut first = 1;
    for step in steps {
        gaps.push(Gap::new(first, step, Cause::Uncommitted, ""));
        first = step.saturating_add(2);
    }
    gaps.retain(|gap| gap.first <= gap.last);
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_gaps_are_merged_and_no_cursor_leaves_one() {
        let (mut rng, mut all, mut kept) = (fastrand::Rng::with_seed(1), Vec::new(), Vec::new());
        for last in (1..2000).step_by(3) {
            let gap = Gap::new(last - rng.u64(..=last.min(3)), last, Cause::Replaced, "a");
            all.push(gap.clone());
            kept = tidy([kept, vec![gap]].concat());
            assert!(kept.len() <= MOST);
        }
        for gap in &all {
            let is_kept = |cursor| kept.iter().any(|kept| kept.contains(cursor));
            assert!((gap.first..=gap.last).all(is_kept), "{gap:?}");
        }
        // Only a gap that is still exact may be filled from an older generation.
        assert!(
            kept.iter()
                .all(|gap| gap.cause == Cause::Changed || all.contains(gap))
        );
    }
}
