//! What a commit does to the table of artifacts.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::draft::{Changes, Draft};
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::gaps::{Cause, Gap, tidy};
use crate::store::format::index::{Entry, Table};
use crate::{Error, Result};

/// The head's table with a commit's changes applied.
pub(crate) struct TableEdit {
    pub(crate) table: Table,
    pub(super) next_order: u64,
    pub(crate) changed: BTreeSet<Arc<str>>,
    /// References to objects that the table gained and lost.
    pub(crate) added: Vec<ObjectRef>,
    pub(crate) removed: Vec<ObjectRef>,
    /// One for each artifact that was replaced or removed. That of a removal has no end yet.
    losses: Vec<Gap>,
    /// The packs that gained a reference, and the bytes in packs that lost one.
    packs: HashSet<ObjectRef>,
    unpacked_bytes: u64,
}

impl TableEdit {
    /// Applies `changes`, whose puts now lie at `places`.
    pub(crate) fn new(
        table: Table,
        next_order: u64,
        changes: &Changes,
        places: &[Location],
    ) -> Self {
        let mut edit = Self {
            table: table.clone(),
            next_order,
            changed: BTreeSet::new(),
            added: Vec::new(),
            removed: Vec::new(),
            losses: Vec::new(),
            packs: HashSet::new(),
            unpacked_bytes: 0,
        };
        let all = changes.complete.then(|| table.keys()).into_iter().flatten();
        let absent = all.filter(|name| !changes.puts.contains_key(*name));
        for name in absent.chain(&changes.removed) {
            edit.note_loss(name, u64::MAX);
            edit.set(name, None);
        }
        for ((name, put), &at) in changes.puts.iter().zip(places) {
            let old = edit.table.get(name).copied();
            let same = old.filter(|old| old.at.content == at.content);
            if same.is_none() {
                edit.note_loss(name, put.step);
            }
            let step = same.map_or(put.step, |old| old.step);
            let order = old.map_or(edit.next_order, |old| old.order);
            edit.next_order = edit.next_order.max(order.saturating_add(1));
            edit.set(name, Some(Entry { at, step, order }));
        }
        edit
    }

    fn note_loss(&mut self, name: &str, step: u64) {
        let lost = |old: &Entry| Gap::new(old.step.saturating_add(1), step, Cause::Replaced, name);
        self.losses.extend(self.table.get(name).map(lost));
    }

    /// The gaps of the draft's generation, which follows one at the cursor `before` with `gaps`.
    pub(super) fn gaps_after(
        &mut self,
        before: u64,
        mut gaps: Vec<Gap>,
        draft: &Draft,
    ) -> Result<Vec<Gap>> {
        let (settled, last) = (before.max(draft.reused), draft.cursor - 1);
        for mut loss in self.losses.drain(..) {
            if loss.last > last && settled < last {
                // It is not known which of these steps removed it.
                loss.cause = Cause::Changed;
            }
            loss.last = loss.last.min(last);
            if loss.last < draft.reused {
                return Err(Error::invalid(format!(
                    "a reused step changed or removed the artifact {:?}; the first {} steps of this \
                     fork have their results already, and must only make the state again",
                    loss.artifact, draft.reused
                )));
            }
            gaps.push(loss);
        }
        gaps.extend(draft.changes.gap.clone().map(|gap| Gap {
            first: gap.first.max(settled + 1),
            last,
            ..gap
        }));
        Ok(tidy(gaps))
    }

    /// The most bytes in packs that this edit can have left dead.
    pub(super) fn changed_pack_bytes(&self) -> u64 {
        self.unpacked_bytes + self.packs.iter().map(|pack| pack.len).sum::<u64>()
    }

    pub(crate) fn set(&mut self, name: &Arc<str>, new: Option<Entry>) {
        let old = self.table.get(name).copied();
        if old == new {
            return;
        }
        self.changed.insert(name.clone());
        self.removed.extend(old.map(|entry| entry.at.object));
        self.added.extend(new.map(|entry| entry.at.object));
        let [was, is] = [old, new].map(|entry| Some(entry?.at).filter(|at| !at.is_whole()));
        self.unpacked_bytes += was.map_or(0, |at| at.content.len);
        self.packs.extend(is.map(|at| at.object));
        match new {
            Some(entry) => self.table.insert_mut(name.clone(), entry),
            None => drop(self.table.remove_mut(name)),
        }
    }
}
