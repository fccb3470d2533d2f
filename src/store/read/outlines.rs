//! Going through many generations at the cost of what changed between them.

use std::collections::HashSet;

use super::metadata::MetadataReader;
use super::objects::Fsync;
use crate::Result;
use crate::store::format::current::Listed;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::generation::frame;
use crate::store::format::index::{Level, Table};
use crate::store::root::Root;

/// The objects that one generation names. The default names none.
#[derive(Default)]
pub(crate) struct Outline {
    frame: Vec<ObjectRef>,
    /// Its indexes, each with the table that results from it and those before it.
    levels: Vec<(Level, Table)>,
}

/// How one generation's references differ from another's.
pub(crate) struct Change {
    /// All that it names outside its table.
    frame: Vec<ObjectRef>,
    /// Where its new and changed artifacts lie.
    pub(crate) artifacts: Vec<Location>,
    pub(crate) removed: Vec<ObjectRef>,
}

impl Change {
    pub(crate) fn added(&self) -> impl Iterator<Item = ObjectRef> {
        let artifacts = self.artifacts.iter().map(|at| at.object);
        self.frame.iter().copied().chain(artifacts)
    }
}

impl Outline {
    /// Outlines another generation, and reads only the indexes that this one lacks. That is
    /// cheapest from each generation to the next newer one.
    pub(crate) fn followed_by(&self, root: &Root, listed: Listed) -> Result<(Self, Change)> {
        let reader = MetadataReader::new(root, Fsync::No);
        let manifest = reader.manifest(listed)?;
        let parts = reader.continuation(&manifest)?.parts;
        let pairs = self.levels.iter().zip(&manifest.indexes);
        let shared = pairs.take_while(|((level, _), index)| level.object == **index);
        let shared = shared.count();
        let mut next = Self {
            frame: frame(listed, &manifest, &parts).collect(),
            levels: self.levels[..shared].to_vec(),
        };
        for &index in &manifest.indexes[shared..] {
            let mut table = next.table();
            next.levels
                .push((reader.apply_index(index, &mut table)?, table));
        }
        let (old, new) = (self.table(), next.table());
        reader.check_count(listed, &new)?;

        let mut change = Change {
            frame: next.frame.clone(),
            artifacts: Vec::new(),
            removed: self.frame.clone(),
        };
        let differing = self.levels[shared..].iter().chain(&next.levels[shared..]);
        let mut seen = HashSet::new();
        for name in differing.flat_map(|(level, _)| level.names.iter()) {
            let [was, is] = [&old, &new].map(|table| table.get(name).map(|entry| entry.at));
            if was != is && seen.insert(name) {
                change.removed.extend(was.map(|at| at.object));
                change.artifacts.extend(is);
            }
        }
        Ok((next, change))
    }

    /// Every object that it names, once for each time it is named.
    pub(crate) fn reach(&self) -> impl Iterator<Item = ObjectRef> {
        let entries = self.levels.last().into_iter().flat_map(|(_, t)| t.values());
        (self.frame.iter().copied()).chain(entries.map(|entry| entry.at.object))
    }

    fn table(&self) -> Table {
        let last = self.levels.last();
        last.map_or_else(Table::new_sync, |(_, table)| table.clone())
    }
}

/// For each of the generations, oldest first: how it differs from the last one that could be read.
pub(crate) fn changes<'a>(
    root: &'a Root,
    newest_first: &'a [Listed],
) -> impl Iterator<Item = Result<Change>> + 'a {
    let mut last = Outline::default();
    newest_first.iter().rev().map(move |listed| {
        let (next, change) = last.followed_by(root, *listed)?;
        last = next;
        Ok(change)
    })
}
