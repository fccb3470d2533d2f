//! Generations that stay whatever retention says: those that ranks agreed on, and those that
//! someone is reading.

use std::sync::{Arc, Weak};

use crate::Result;
use crate::store::read::loader::Generation;
use crate::store::write::leased_root::Writer;

/// A generation that no commit drops while a clone of this lives.
pub(crate) type Pinned = Arc<Generation>;

#[derive(Default)]
pub(crate) struct Pins {
    /// Newest first.
    pub(crate) agreed: Vec<u64>,
    /// The cursors that were pinned when the last commit began.
    pub(crate) cursors: Vec<u64>,
    readers: Vec<Weak<Generation>>,
}

impl Pins {
    /// Fixes what a commit keeps, since readers let go at any time.
    pub(crate) fn refresh(&mut self) {
        self.readers.retain(|reader| reader.strong_count() > 0);
        let read = self.readers.iter().filter_map(Weak::upgrade);
        let read = read.map(|generation| generation.listed.cursor);
        self.cursors = read.chain(self.agreed.iter().copied()).collect();
        self.cursors.sort_unstable_by(|a, b| b.cmp(a));
        self.cursors.dedup();
    }
}

impl Writer {
    /// The newest durable generation, if there is one.
    pub(crate) fn pin_head(&mut self) -> Option<Pinned> {
        let pinned = Arc::new(self.head.clone()?);
        self.pins.readers.push(Arc::downgrade(&pinned));
        Some(pinned)
    }

    /// Notes that every rank holds the head. The next `CURRENT` records it.
    pub(crate) fn agree_on_head(&mut self) {
        if let Some(head) = &self.head {
            let (cursor, agreed) = (head.listed.cursor, &mut self.pins.agreed);
            agreed.retain(|earlier| *earlier < cursor);
            agreed.insert(0, cursor);
            agreed.truncate(2);
        }
    }

    /// Records that now, with no commit.
    pub(crate) fn record_agreed(&mut self) -> Result<()> {
        self.guarded(|writer| writer.publish(writer.write_current(&writer.retained)?))
    }

    /// The cursors that an earlier run kept by its settings, and the next commit drops.
    pub(crate) fn surplus(&self) -> Vec<u64> {
        let mut surplus = self.retention.surplus(self.cursors());
        surplus.retain(|cursor| !self.pins.cursors.contains(cursor));
        surplus
    }
}
