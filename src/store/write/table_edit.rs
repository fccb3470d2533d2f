//! What a commit does to the table of artifacts.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::draft::Changes;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::index::{Entry, Table};

/// The head's table with a commit's changes applied.
pub(crate) struct TableEdit {
    pub(crate) table: Table,
    pub(super) next_order: u64,
    pub(crate) changed: BTreeSet<Arc<str>>,
    /// References to objects that the table gained and lost.
    pub(crate) added: Vec<ObjectRef>,
    pub(crate) removed: Vec<ObjectRef>,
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
        };
        let all = changes.complete.then(|| table.keys()).into_iter().flatten();
        let absent = all.filter(|name| !changes.puts.contains_key(*name));
        for name in absent.chain(&changes.removed) {
            edit.set(name, None);
        }
        for ((name, put), &at) in changes.puts.iter().zip(places) {
            let old = edit.table.get(name).copied();
            let same = old.filter(|old| old.at.content == at.content);
            let step = same.map_or(put.step, |old| old.step);
            let order = old.map_or(edit.next_order, |old| old.order);
            edit.next_order = edit.next_order.max(order.saturating_add(1));
            edit.set(name, Some(Entry { at, step, order }));
        }
        edit
    }

    pub(crate) fn set(&mut self, name: &Arc<str>, new: Option<Entry>) {
        let old = self.table.get(name).copied();
        if old == new {
            return;
        }
        self.changed.insert(name.clone());
        self.removed.extend(old.map(|entry| entry.at.object));
        self.added.extend(new.map(|entry| entry.at.object));
        match new {
            Some(entry) => self.table.insert_mut(name.clone(), entry),
            None => drop(self.table.remove_mut(name)),
        }
    }
}
