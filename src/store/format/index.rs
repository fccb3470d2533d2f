//! The table of a generation's artifacts, and the indexes that store it.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::digest::{Digest, Location, ObjectRef};
use super::version::{Magic, Unreadable};
use crate::{Result, limits, wire};

/// One artifact.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) at: Location,
    /// The position in the plan of the step that saved these bytes.
    pub(crate) step: u64,
    /// Rises with each new name, so that artifacts come back in the order they were given.
    pub(crate) order: u64,
}

/// Artifacts by name. Copies share their structure, so a commit pays for its changes alone
/// however many copies are held.
pub(crate) type Table = rpds::HashTrieMapSync<Arc<str>, Entry>;

/// A stored index, with the names that it speaks of: enough to merge it without reading it.
#[derive(Clone)]
pub(crate) struct Level {
    pub(crate) object: ObjectRef,
    pub(crate) names: Arc<[Arc<str>]>,
}

#[derive(Serialize, Deserialize)]
struct Index<'a> {
    objects: Vec<ObjectRef>,
    #[serde(borrow)]
    rows: Vec<(&'a str, Option<Row>)>,
}

#[derive(Serialize, Deserialize)]
struct Row {
    digest: Digest,
    len: u64,
    step: u64,
    order: u64,
    /// A position in `Index::objects`.
    object: u64,
    offset: u64,
}

/// Takes from the end of `levels` those that the index of `changed` should absorb, and returns
/// the names of the merged index, sorted.
///
/// Each level that stays has at least twice the rows of the next, so there are O(log n) levels
/// and a row is rewritten O(log n) times.
pub(crate) fn merge(
    levels: &mut Vec<Level>,
    changed: BTreeSet<Arc<str>>,
    table: &Table,
) -> Arc<[Arc<str>]> {
    let mut changed = Vec::from_iter(changed);
    while let Some(level) = levels.pop_if(|level| level.names.len() < 2 * changed.len()) {
        changed.extend(level.names.iter().cloned());
        // The stable sort finds the two sorted runs, and only merges them.
        changed.sort();
        changed.dedup();
    }
    // The oldest index has nothing under it to remove from.
    let needed = |name: &Arc<str>| !levels.is_empty() || table.contains_key(name);
    changed.into_iter().filter(needed).collect()
}

/// An index that gives each of `names` its entry in `table`, or removes it if it has none.
pub(crate) fn encode(names: &[Arc<str>], table: &Table) -> Result<Vec<u8>> {
    let mut objects = IndexSet::new();
    let mut row = |entry: &Entry| Row {
        digest: entry.at.content.digest,
        len: entry.at.content.len,
        step: entry.step,
        order: entry.order,
        object: objects.insert_full(entry.at.object).0 as u64,
        offset: entry.at.offset,
    };
    let rows = names
        .iter()
        .map(|name| (&**name, table.get(name).map(&mut row)));
    let rows = rows.collect();
    let objects = objects.into_iter().collect();
    let mut bytes = Magic::INDEX.header();
    wire::encode(&Index { objects, rows }, &mut bytes)?;
    Ok(bytes)
}

/// Applies a stored index to `table`, and returns the names that it speaks of.
pub(crate) fn apply(bytes: &[u8], table: &mut Table) -> Result<Arc<[Arc<str>]>, Unreadable> {
    let (index, rest) = wire::decode::<Index>(Magic::INDEX.strip(bytes)?)?;
    if !rest.is_empty() {
        return Err("has bytes after its table".into());
    }
    let mut names = Vec::with_capacity(index.rows.len());
    for (name, row) in index.rows {
        if name.len() > limits::NAME_BYTES {
            return Err("has a name above the limit".into());
        }
        let name = Arc::<str>::from(name);
        match row {
            None => drop(table.remove_mut(&name)),
            Some(row) => table.insert_mut(name.clone(), row.entry(&index.objects)?),
        }
        names.push(name);
    }
    Ok(names.into())
}

impl Row {
    fn entry(&self, objects: &[ObjectRef]) -> Result<Entry, Unreadable> {
        let end = self.offset.checked_add(self.len);
        let object = (objects.get(self.object as usize))
            .filter(|object| end.is_some_and(|end| end <= object.len))
            .ok_or("places an artifact outside its object")?;
        let content = ObjectRef {
            digest: self.digest,
            len: self.len,
        };
        Ok(Entry {
            at: Location {
                content,
                object: *object,
                offset: self.offset,
            },
            step: self.step,
            order: self.order,
        })
    }
}
