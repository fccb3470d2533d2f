//! Moving small artifacts out of a pack that is damaged, or that holds mostly dead bytes.

use std::cell::Cell;
use std::collections::HashMap;

use bytes::Bytes;

use super::batch::{Batch, Item};
use super::draft::Source;
use super::table_edit::TableEdit;
use crate::Result;
use crate::limits::SMALL_BYTES;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::index::Entry;
use crate::store::read::objects;
use crate::store::read::objects::{Fsync, split_damage};

/// How much is held in memory at once.
const MOVED_BYTES: u64 = 8 << 20;
/// Fewer dead bytes than this are not worth any work.
const TOLERATED_BYTES: u64 = SMALL_BYTES as u64;

/// Keeps a generation's packs within about two and a half times the artifacts that lie in them.
#[derive(Default)]
pub(super) struct Compaction {
    /// How many bytes of packs may change before the table is searched again. It is half of what
    /// the last search found alive, so that searches cost a fixed share of the commits.
    allowance: Cell<u64>,
}

impl Compaction {
    /// Empties the packs that are less than half alive, if it is time to look for them.
    pub(super) fn run(&self, batch: &mut Batch, edit: &mut TableEdit) -> Result<()> {
        let left = self
            .allowance
            .get()
            .saturating_sub(edit.changed_pack_bytes());
        self.allowance.set(left);
        if left > 0 {
            return Ok(());
        }
        let mut packs: HashMap<ObjectRef, u64> = HashMap::new();
        for Entry { at, .. } in edit.table.values().filter(|entry| !entry.at.is_whole()) {
            *packs.entry(at.object).or_default() += at.content.len;
        }
        // Before the move, so that a commit which fails in it is not stopped by it again.
        (self.allowance).set(packs.values().sum::<u64>() / 2 + TOLERATED_BYTES);
        packs.retain(|pack, alive| *alive < pack.len / 2 && batch.is_in_root(pack.digest));
        let dead: u64 = packs.iter().map(|(pack, alive)| pack.len - alive).sum();
        match dead < TOLERATED_BYTES {
            true => Ok(()),
            false => move_artifacts(batch, edit, |_, at| packs.contains_key(&at.object)),
        }
    }
}

/// Moves the artifacts whose place `picks` is true of into new packs, as far as they are whole.
pub(super) fn move_artifacts(
    batch: &mut Batch,
    edit: &mut TableEdit,
    picks: impl Fn(&Batch, &Location) -> bool,
) -> Result<()> {
    let picked = edit.table.iter().filter(|(_, e)| picks(batch, &e.at));
    let mut picked: Vec<_> = picked.map(|(name, entry)| (name.clone(), *entry)).collect();
    picked.sort_unstable_by_key(|(_, entry)| entry.order);
    move_contents(batch, picked.iter_mut().map(|(_, e)| &mut e.at).collect())?;
    for (name, entry) in picked {
        edit.set(&name, Some(entry));
    }
    Ok(())
}

/// Packs the content at each place anew, and updates the place. Damaged content stays where it is.
pub(super) fn move_contents(batch: &mut Batch, places: Vec<&mut Location>) -> Result<()> {
    let mut places = places.into_iter().peekable();
    while places.peek().is_some() {
        let (mut moved, mut sources, mut held) = (Vec::new(), Vec::new(), 0);
        while let Some(at) = places.next_if(|_| held < MOVED_BYTES) {
            if let Ok(bytes) = split_damage(objects::read(batch.root(), *at, Fsync::No))? {
                held += at.content.len;
                sources.push(Source::Owned(Bytes::from_owner(bytes).into()));
                moved.push(at);
            }
        }
        let item = |source| Item {
            source,
            artifact: true,
            before: None,
        };
        let items: Vec<_> = sources.iter().map(item).collect();
        for (at, new) in moved.into_iter().zip(batch.place(&items)?) {
            *at = new;
        }
    }
    Ok(())
}
