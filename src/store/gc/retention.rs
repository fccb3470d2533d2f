//! Which generations stay.

use crate::store::format::current::Current;

/// Retention follows the order in `CURRENT` and the cursors, never a clock or an mtime.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Retention {
    pub(crate) keep_last: usize,
    pub(crate) keep_every: Option<u64>,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            keep_last: 2,
            keep_every: None,
        }
    }
}

impl Retention {
    /// Whether to keep a generation that has `newer` good ones before it.
    pub(crate) fn keeps(&self, newer: usize, cursor: u64) -> bool {
        newer < self.keep_last || self.keeps_forever(cursor)
    }

    /// Those of the listed cursors, newest first, that these settings would not have kept.
    pub(crate) fn surplus(&self, listed: impl Iterator<Item = u64>) -> Vec<u64> {
        let surplus = listed
            .enumerate()
            .filter(|(newer, cursor)| !self.keeps(*newer, *cursor));
        surplus.map(|(_, cursor)| cursor).collect()
    }

    /// The cursors that an earlier run kept by its settings, and the next commit drops.
    pub(crate) fn surplus_of(&self, current: &Current) -> Vec<u64> {
        let mut surplus = self.surplus(current.cursors());
        surplus.retain(|cursor| !current.pinned.contains(cursor));
        surplus
    }

    /// Whether this cursor is kept however old it gets.
    pub(crate) fn keeps_forever(&self, cursor: u64) -> bool {
        self.keep_every.is_some_and(|n| cursor.is_multiple_of(n))
    }
}
