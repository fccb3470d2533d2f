//! Objects that are damaged under a live writer: finding them, saving what is left of them, and
//! refusing a generation that needs one.
//!
//! A lost object is no longer trusted, so a commit that is given its bytes writes it again.

use std::collections::BTreeSet;

use super::batch::Batch;
use super::repack::{move_artifacts, move_contents};
use super::table_edit::TableEdit;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::generation::name_artifacts;
use crate::store::format::index::Table;
use crate::store::gc::refcounts::Refcounts;
use crate::store::read::objects;
use crate::store::read::objects::{Fsync, split_damage};
use crate::store::root::Root;
use crate::{Damage, Result};

#[derive(Default)]
pub(super) struct LostObjects(Vec<(ObjectRef, Damage)>);

impl LostObjects {
    pub(super) fn contains(&self, object: ObjectRef) -> bool {
        self.0.iter().any(|(lost, _)| *lost == object)
    }

    /// Looks for objects that went missing, or were cut, since they were written or verified.
    pub(super) fn find_missing(&mut self, root: &Root, refcounts: &mut Refcounts) -> Result<()> {
        for object in refcounts.all_present() {
            self.add_unless(objects::check_present(root, object), object, refcounts)?;
        }
        Ok(())
    }

    /// Verifies the objects that readers found damaged. One may have been written again since.
    pub(super) fn examine_suspects(
        &mut self,
        root: &Root,
        refcounts: &mut Refcounts,
    ) -> Result<()> {
        for digest in root.health.suspects() {
            if let Some(object) = refcounts.present(digest) {
                self.add_unless(objects::verify(root, object, Fsync::No), object, refcounts)?;
            }
            root.health.forget(digest);
        }
        Ok(())
    }

    fn add_unless(
        &mut self,
        check: Result<()>,
        object: ObjectRef,
        refcounts: &mut Refcounts,
    ) -> Result<()> {
        if let Err(damage) = split_damage(check)? {
            refcounts.set_trusted(object.digest, false);
            self.0.extend(damage.into_iter().map(|d| (object, d)));
        }
        Ok(())
    }

    /// Forgets the objects that were written again, or that no generation needs any more.
    pub(super) fn forget_mended(&mut self, refcounts: &Refcounts) {
        (self.0).retain(|(o, _)| refcounts.reaches(o.digest) && !refcounts.is_present(o.digest));
    }

    /// Moves the artifacts that a commit carries over out of lost packs, if they are still whole.
    pub(super) fn salvage_carried(&self, batch: &mut Batch, edit: &mut TableEdit) -> Result<()> {
        match self.0.is_empty() {
            true => Ok(()),
            false => move_artifacts(batch, edit, is_in_lost_pack),
        }
    }

    /// Fails if the table or the other objects name a lost one that the batch does not rewrite.
    pub(super) fn refuse_needed(
        &self,
        batch: &Batch,
        table: &Table,
        others: impl Iterator<Item = ObjectRef>,
    ) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let needed = table.values().map(|entry| entry.at.object).chain(others);
        let needed: BTreeSet<_> = needed.filter(|o| !batch.has(o.digest)).collect();
        let lost = self.0.iter().filter(|(object, _)| needed.contains(object));
        let mut damage: Vec<_> = lost.map(|(_, damage)| damage.clone()).collect();
        name_artifacts(&mut damage, table);
        match damage.is_empty() {
            true => Ok(()),
            false => Err(batch.root().corrupt(damage)),
        }
    }
}

/// Moves the artifacts that are still whole out of lost packs.
pub(super) fn salvage(batch: &mut Batch, places: &mut [Location]) -> Result<()> {
    let lost = places.iter_mut().filter(|at| is_in_lost_pack(batch, at));
    let lost = lost.collect();
    move_contents(batch, lost)
}

fn is_in_lost_pack(batch: &Batch, at: &Location) -> bool {
    !at.is_whole() && !batch.has(at.object.digest)
}
