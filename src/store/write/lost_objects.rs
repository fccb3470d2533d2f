//! Objects that are damaged under a live writer: finding them, saving what is left of them, and
//! refusing a generation that needs one.
//!
//! A lost object is no longer trusted, so a commit that is given its bytes writes it again.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::batch::{Batch, Item};
use super::draft::Source;
use super::leased_root::Writer;
use super::table_edit::Edit;
use crate::Result;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::index::{Entry, Table};
use crate::store::read::loader::name_artifacts;
use crate::store::read::objects::{Settle, split_damage};

impl Writer {
    /// Checks that all the head needs is still there, without reading it.
    pub(crate) fn check_head(&mut self) -> Result<()> {
        self.guarded(Self::find_lost)?;
        self.refuse_known_damage()
    }

    /// Fails if the head needs an object that is known to be damaged.
    pub(crate) fn refuse_known_damage(&mut self) -> Result<()> {
        self.guarded(|writer| {
            writer.examine_suspects()?;
            let head = writer.head.as_ref();
            head.map_or(Ok(()), |h| {
                writer.refuse_lost(&writer.batch(), &h.table, h.frame())
            })
        })
    }

    /// Looks for objects that went missing, or were cut, since they were written or verified.
    pub(crate) fn find_lost(&mut self) -> Result<()> {
        for object in self.ledger.all_present() {
            self.lose_unless(object, self.root.check_present(object))?;
        }
        Ok(())
    }

    /// Verifies the objects that readers found damaged. One may have been written again since.
    pub(crate) fn examine_suspects(&mut self) -> Result<()> {
        for digest in self.root.suspects() {
            if let Some(object) = self.ledger.present(digest) {
                self.lose_unless(object, self.root.verify(object, Settle::No))?;
            }
            self.root.forget(digest);
        }
        Ok(())
    }

    fn lose_unless(&mut self, object: ObjectRef, check: Result<()>) -> Result<()> {
        if let Err(damage) = split_damage(check)? {
            self.ledger.set_trusted(object.digest, false);
            self.lost.extend(damage.into_iter().map(|d| (object, d)));
        }
        Ok(())
    }

    /// Moves the artifacts that are still whole out of lost packs.
    pub(crate) fn salvage(&self, batch: &mut Batch, places: &mut [Location]) -> Result<()> {
        let (mut moved, mut sources) = (Vec::new(), Vec::new());
        for at in places.iter_mut().filter(|at| is_in_lost_pack(batch, at)) {
            if let Ok(bytes) = split_damage(self.root.read(*at, Settle::No))? {
                sources.push(Source::Held(Bytes::from_owner(bytes).into()));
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
        Ok(())
    }

    /// The same for the artifacts that a commit carries over.
    pub(crate) fn salvage_carried(&self, batch: &mut Batch, edit: &mut Edit) -> Result<()> {
        if self.lost.is_empty() {
            return Ok(());
        }
        let table = edit.table.clone();
        let mut carried: Vec<_> = table
            .iter()
            .filter(|(_, e)| is_in_lost_pack(batch, &e.at))
            .collect();
        carried.sort_unstable_by_key(|(_, entry)| entry.order);
        let mut places: Vec<_> = carried.iter().map(|(_, entry)| entry.at).collect();
        self.salvage(batch, &mut places)?;
        for ((name, entry), at) in carried.into_iter().zip(places) {
            edit.set(name, Some(Entry { at, ..*entry }));
        }
        Ok(())
    }

    /// Fails if the table or the other objects name a lost one that the batch does not rewrite.
    pub(crate) fn refuse_lost(
        &self,
        batch: &Batch,
        table: &Table,
        others: impl Iterator<Item = ObjectRef>,
    ) -> Result<()> {
        if self.lost.is_empty() {
            return Ok(());
        }
        let needed = table.values().map(|entry| entry.at.object).chain(others);
        let needed: BTreeSet<_> = needed.filter(|o| !batch.has(o.digest)).collect();
        let lost = self
            .lost
            .iter()
            .filter(|(object, _)| needed.contains(object));
        let mut damage: Vec<_> = lost.map(|(_, damage)| damage.clone()).collect();
        name_artifacts(&mut damage, table);
        match damage.is_empty() {
            true => Ok(()),
            false => Err(self.root.corrupt(damage)),
        }
    }
}

fn is_in_lost_pack(batch: &Batch, at: &Location) -> bool {
    !at.is_whole() && !batch.has(at.object.digest)
}
