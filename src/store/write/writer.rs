//! A commit: store what is new, publish `CURRENT`, and only then believe it.

use std::sync::Arc;

use bytes::Bytes;

use super::adoption::{self, Adopted};
use super::batch::{Batch, Files, Item};
use super::draft::{Blob, Changes, Draft, Source};
use super::leased_root::LeasedRoot;
use super::lost_objects::{LostObjects, salvage};
use super::object_writer::ObjectWriter;
use super::repack::Compaction;
use super::table_edit::TableEdit;
use crate::store::format::current::{Current, Listed};
use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::format::gaps::Gap;
use crate::store::format::generation::Generation;
use crate::store::format::index::{Level, Table};
use crate::store::format::manifest::Manifest;
use crate::store::format::{index, manifest};
use crate::store::gc::catalog::{Catalog, Pinned};
use crate::store::gc::retention::Retention;
use crate::store::lease::workspace::Workspace;
use crate::store::read::late_check::LateCheck;
use crate::store::read::locator::Locator;
use crate::store::read::verify::Verified;
use crate::store::root::Root;
use crate::sys::pool::Pool;
use crate::{Error, Result};

/// The one writer of a root. It may move between threads.
pub(crate) struct Writer {
    /// The check of the resumed artifacts, if that was put off and has not passed yet.
    late: Option<Arc<LateCheck>>,
    // Before the lease, so that unlinking has ended when the workspace is removed.
    catalog: Catalog,
    run: RunSettings,
    /// The name of the job's object, from the first commit on, so that it is not hashed again.
    job_object: Option<ObjectRef>,
    /// The generation that the next commit builds on.
    head: Option<Generation>,
    /// What takes the place of the head's artifacts, until the next commit.
    adopted: Option<Adopted>,
    next_order: u64,
    lost: LostObjects,
    compaction: Compaction,
    locator: Locator,
    object_writer: ObjectWriter,
    leased: LeasedRoot,
}

/// What is the same for all the commits of one attempt.
pub(crate) struct RunSettings {
    /// The identity and the plan.
    pub(crate) job: Bytes,
    /// What manifests name as their attempt.
    pub(crate) attempt: String,
    pub(crate) retention: Retention,
}

/// What a durable commit did.
pub(crate) struct Receipt {
    pub(crate) continuation: Digest,
    pub(crate) table: Table,
    /// Bytes in new objects.
    pub(crate) written: u64,
    /// Bytes in the objects of the generation that were there already.
    pub(crate) reused: u64,
}

impl Writer {
    /// Publishes `listing`, clears what earlier writers left, and goes on from `head`, which is in
    /// that listing. The first commit drops the generations that are newer.
    pub(crate) fn begin(
        leased: LeasedRoot,
        listing: Current,
        head: Option<Verified>,
        run: RunSettings,
    ) -> Result<Self> {
        let late = head.as_ref().and_then(Verified::late_check).cloned();
        let head = head.as_deref().cloned();
        let orders = head.iter().flat_map(|head| head.table.values());
        let last_order = orders.map(|entry| entry.order).max();
        Ok(Self {
            object_writer: ObjectWriter::new(leased.root.host.cores())?,
            catalog: Catalog::count(&leased.root, listing, head.as_ref()).publish(&leased)?,
            late,
            run,
            job_object: None,
            next_order: last_order.map_or(0, |last| last.saturating_add(1)),
            head,
            adopted: None,
            lost: LostObjects::default(),
            compaction: Compaction::default(),
            locator: Locator::default(),
            leased,
        })
    }

    /// Makes these the artifacts that the commits after `cursor` build on, in place of the head's.
    /// `lender` names the root that has the object of a handle.
    ///
    /// `CURRENT` stays as it is. Until the next commit, their objects are garbage to any other writer.
    pub(crate) fn adopt<'a>(
        &mut self,
        cursor: u64,
        mut changes: Changes,
        gaps: Vec<Gap>,
        lender: impl Fn(ObjectRef) -> Result<&'a Root>,
    ) -> Result<()> {
        changes.check()?;
        changes.check_count(&Table::new_sync())?;
        let places = adoption::store(&self.leased, self.batch(), &mut changes, lender);
        let edit = TableEdit::new(
            Table::new_sync(),
            0,
            &changes,
            &self.leased.explain(places)?,
        );
        self.catalog.refcounts.add(cursor + 1, edit.added, true);
        (self.adopted, self.next_order) = (
            Some(Adopted {
                cursor,
                table: edit.table,
                gaps,
            }),
            edit.next_order,
        );
        Ok(())
    }

    /// Stores a generation, and returns once it is durable. After a failure the writer is as it
    /// was, and the same changes can be committed again.
    pub(crate) fn commit(&mut self, draft: &Draft) -> Result<Receipt> {
        self.check(draft)?;
        self.guarded(|writer| {
            writer.await_late_check()?;
            writer.find_lost(draft.check_carried)?;
            let (head, edit, files) = writer.write_objects(draft)?;
            draft.confirm()?;
            let Self {
                catalog, leased, ..
            } = writer;
            catalog.drop_passed_over(leased)?;
            let listing = catalog.next(&head, writer.run.retention);
            // Before any rename, so that a full disk leaves `objects/` as it was.
            let current = leased.write_current(&listing)?;
            for (digest, (_, temp)) in &files {
                // Should this commit fail, its objects go once a later `CURRENT` is durable.
                catalog.suspect(*digest);
                temp.move_to(&leased.root.object(*digest))?;
            }
            // The names must be durable before a `CURRENT` that needs them can be.
            leased.sync_objects()?;
            leased.publish(current)?;
            Ok(writer.advance(head, edit, listing, &files))
        })
    }

    fn write_objects(&self, draft: &Draft) -> Result<(Generation, TableEdit, Files)> {
        let mut batch = self.batch();
        let table = self.table();
        let mut places = batch.place(&items(draft, &table).collect::<Vec<_>>())?;
        let puts = draft.changes.puts.iter();
        for (at, (name, put)) in places[draft.parts.len()..].iter_mut().zip(puts) {
            if put.source.handle().is_some() {
                *at = self.follow_handle(name, *at)?;
            }
        }
        salvage(&mut batch, &mut places)?;
        let (parts, artifacts) = places.split_at(draft.parts.len());
        let parts: Vec<_> = parts.iter().map(|at| at.object).collect();
        let mut edit = TableEdit::new(table, self.next_order, &draft.changes, artifacts);
        let gaps = match (&self.adopted, self.head.as_ref().map(|head| &head.manifest)) {
            (Some(adopted), _) => edit.gaps_after(adopted.cursor, adopted.gaps.clone(), draft),
            (_, Some(head)) => edit.gaps_after(head.cursor, head.gaps(), draft),
            (None, None) => edit.gaps_after(0, Vec::new(), draft),
        }?;
        self.lost.salvage_carried(&mut batch, &mut edit)?;
        (self.lost).refuse_needed(&batch, &edit.table, parts.iter().copied())?;
        self.compaction.run(&mut batch, &mut edit)?;

        let mut continuation = Blob::from(manifest::encode_parts(&parts)?);
        continuation.0.extend(draft.body.0.iter().cloned());
        let continuation = batch.put_borrowed(&continuation)?;
        let levels = self.write_index(&mut batch, &mut edit)?;
        let job = match self.job_object.filter(|job| batch.has(job.digest)) {
            Some(job) => job,
            None => batch.put(&self.run.job.clone().into())?,
        };
        for part in &draft.log {
            if !batch.has(part.object.digest) {
                batch.put(&part.bytes.clone().into())?;
            }
        }
        let inherited = self.head.as_ref().map(|head| head.manifest.version);
        let manifest = Manifest {
            version: draft.format.max(inherited.unwrap_or_default()),
            cursor: draft.cursor,
            timeline: self.catalog.current.timeline,
            time_ms: self.root().host.wall_ms(),
            attempt: self.run.attempt.clone(),
            job,
            continuation,
            indexes: levels.iter().map(|level| level.object).collect(),
            log: draft.log.iter().map(|part| part.object).collect(),
            gaps: Some(gaps),
            notes: draft.notes.clone(),
        };
        let listed = Listed {
            cursor: draft.cursor,
            manifest: batch.put(&manifest.encode()?.into())?,
        };
        let head = Generation {
            listed,
            manifest,
            parts,
            levels,
            table: edit.table.clone(),
        };
        Ok((head, edit, batch.finish()?))
    }

    fn write_index(&self, batch: &mut Batch, edit: &mut TableEdit) -> Result<Vec<Level>> {
        let mut levels = self.head.as_ref().map_or(Vec::new(), |h| h.levels.clone());
        let mut changed = std::mem::take(&mut edit.changed);
        if self.adopted.is_some() {
            levels.clear();
            changed.extend(edit.table.keys().cloned());
        }
        // An index that was lost is written again from memory, with all that came after it.
        if let Some(lost) = levels.iter().position(|l| !batch.has(l.object.digest)) {
            for level in levels.drain(lost..) {
                changed.extend(level.names.iter().cloned());
            }
        }
        let names = index::merge(&mut levels, changed, &edit.table);
        if !names.is_empty() {
            let object = batch.put(&index::encode(&names, &edit.table)?.into())?;
            levels.push(Level { object, names });
        }
        Ok(levels)
    }

    /// Takes a generation that is now durable as the head. Nothing here can fail the commit.
    fn advance(
        &mut self,
        head: Generation,
        edit: TableEdit,
        listing: Current,
        files: &Files,
    ) -> Receipt {
        let refcounts = &mut self.catalog.refcounts;
        let added = head.frame().chain(edit.added);
        let removed: Vec<_> = match self.adopted.take() {
            Some(_) => self.head.iter().flat_map(Generation::reach).collect(),
            None => self.head.iter().flat_map(Generation::frame).collect(),
        };
        let removed = removed.into_iter().chain(edit.removed);
        refcounts.advance(head.listed.cursor, added, removed, true);
        for digest in files.keys() {
            refcounts.set_trusted(*digest, true);
        }
        let written = files.values().map(|(len, _)| len).sum();
        let receipt = Receipt {
            continuation: head.manifest.continuation.digest,
            table: edit.table,
            written,
            reused: refcounts.head_bytes().saturating_sub(written),
        };
        self.catalog.advance(&self.leased, listing);
        self.lost.forget_mended(&self.catalog.refcounts);
        self.job_object = Some(head.manifest.job);
        self.next_order = edit.next_order;
        self.head = Some(head);
        receipt
    }

    /// Writes the sources that `wanted` picks into the workspace now, so that the draft no
    /// longer needs the caller's memory or files. After a failure the draft is unchanged.
    pub(crate) fn spool(&mut self, draft: &mut Draft, wanted: &[bool]) -> Result<()> {
        let (places, files) = self.guarded(|writer| {
            writer.find_lost(false)?;
            let table = writer.table();
            let all = items(draft, &table).zip(wanted);
            let picked: Vec<_> = all.filter_map(|(item, w)| w.then_some(item)).collect();
            let mut batch = writer.batch();
            // Synced now: a later failure would lose bytes that no one else has any more.
            Ok((batch.place(&picked)?, batch.finish()?))
        })?;
        let picked = draft.sources_mut().zip(wanted).filter(|(_, w)| **w);
        for ((source, _), at) in picked.zip(places) {
            let spool = files.get(&at.object.digest).map(|(_, temp)| temp.clone());
            *source = Source::Placed { at, spool };
        }
        Ok(())
    }

    /// Refuses a draft that cannot be committed, before anything is written.
    pub(crate) fn check(&self, draft: &Draft) -> Result<()> {
        let (cursor, at) = (
            draft.cursor,
            self.head.as_ref().map_or(0, |h| h.listed.cursor),
        );
        if cursor <= at {
            return Err(Error::internal(format!(
                "cannot commit cursor {cursor}: the root is already at {at}"
            )));
        }
        draft.changes.check()?;
        self.check_handles(&draft.changes)?;
        draft.changes.check_count(&self.table())
    }

    /// Refuses a handle to bytes that the root does not hold.
    pub(crate) fn check_handles(&self, changes: &Changes) -> Result<()> {
        for (name, put) in &changes.puts {
            if let Some(at) = put.source.handle() {
                self.follow_handle(name, at)?;
            }
        }
        Ok(())
    }

    /// Where the bytes of a handle lie now, since their pack may have been compacted. A lost
    /// object passes here, and is reported as damage.
    fn follow_handle(&self, name: &str, at: Location) -> Result<Location> {
        let is_present = |at: &Location| self.present(at.object.digest).is_some();
        let is_known = |at: &Location| is_present(at) || self.lost.contains(at.object);
        let named = self.head.as_ref().and_then(|head| head.table.get(name));
        let named = named.map(|entry| entry.at);
        let mut near = (named
            .filter(|named| named.content == at.content)
            .into_iter())
        .chain([at]);
        let found = match (near.clone().find(is_present)).or_else(|| near.find(is_known)) {
            None => self.locator.locate(self.root(), at)?.filter(is_known),
            found => found,
        };
        found.ok_or_else(|| {
            Error::invalid(format!(
                "artifact {name:?} was given as a handle to bytes that this root does not hold: \
                 it is from another root, or was replaced and collected; give its data instead"
            ))
        })
    }

    /// Fails if the head needs an object that a reader has found damaged or, with `list_all`, one
    /// that is missing or cut.
    pub(crate) fn check_head(&mut self, list_all: bool) -> Result<()> {
        self.guarded(|writer| {
            writer.await_late_check()?;
            writer.find_lost(list_all)?;
            let Some(head) = &writer.head else {
                return Ok(());
            };
            (writer.lost).refuse_needed(&writer.batch(), &head.table, head.frame())
        })
    }

    /// Returns once the resumed artifacts are all in the root, and verified.
    pub(crate) fn await_late_check(&mut self) -> Result<()> {
        if let Some(late) = &self.late {
            late.finish()?;
            // For the names of what it has fetched.
            self.leased.sync_objects()?;
            self.late = None;
        }
        Ok(())
    }

    fn find_lost(&mut self, list_all: bool) -> Result<()> {
        if self.late.is_some() {
            // What is missing may yet be fetched.
            return Ok(());
        }
        let (root, refcounts) = (&self.leased.root, &mut self.catalog.refcounts);
        if list_all {
            self.lost.find_missing(root, refcounts)?;
        }
        self.lost.examine_suspects(root, refcounts)
    }

    /// The newest durable generation, if there is one. No commit drops it while it is pinned.
    pub(crate) fn pin_head(&mut self) -> Option<Pinned> {
        Some(self.catalog.pin(self.head.clone()?))
    }

    /// Notes that every rank holds the head. The next `CURRENT` records it.
    pub(crate) fn agree_on_head(&mut self) {
        if let Some(head) = &self.head {
            self.catalog.current.agree_on(head.listed.cursor);
        }
    }

    /// Records the ranks' agreement now, with no commit.
    pub(crate) fn record_agreed(&mut self) -> Result<()> {
        self.guarded(
            |Self {
                 leased, catalog, ..
             }| { leased.publish(leased.write_current(&catalog.current)?) },
        )
    }

    /// The whole object with this digest, if a commit may name it without writing it.
    pub(crate) fn present(&self, digest: Digest) -> Option<Location> {
        self.catalog.refcounts.present(digest).map(Location::whole)
    }

    /// The artifacts that the next commit builds on.
    pub(crate) fn table(&self) -> Table {
        let adopted = self.adopted.as_ref().map(|adopted| &adopted.table);
        let table = adopted.or(self.head.as_ref().map(|head| &head.table));
        table.cloned().unwrap_or_else(Table::new_sync)
    }

    /// The head and the older generations that the root lists, newest first.
    pub(crate) fn retained(&self) -> impl DoubleEndedIterator<Item = &Listed> {
        let head = self.head.as_ref().map(|head| head.listed.cursor);
        let listed = self.catalog.current.generations.iter();
        listed.filter(move |listed| Some(listed.cursor) <= head)
    }

    pub(crate) fn root(&self) -> &Root {
        &self.leased.root
    }

    pub(crate) fn workspace(&self) -> &Arc<Workspace> {
        self.leased.workspace()
    }

    pub(crate) fn hashers(&self) -> &Pool {
        &self.leased.hashers
    }

    fn batch(&self) -> Batch<'_> {
        let (workspace, refcounts) = (self.workspace(), &self.catalog.refcounts);
        Batch::new(workspace, self.hashers(), &self.object_writer, refcounts)
    }

    /// Runs `work`, and reports a takeover as that and not as its symptom.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        self.leased.explain(outcome)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.late.iter().for_each(|late| late.cancel());
    }
}

/// A draft's sources, in the order of [`Draft::sources_mut`].
fn items<'a>(draft: &'a Draft, table: &'a Table) -> impl Iterator<Item = Item<'a>> {
    let parts = draft.parts.iter().map(|source| Item {
        source,
        artifact: false,
        before: None,
    });
    parts.chain(draft.changes.puts.iter().map(|(name, put)| Item {
        source: &put.source,
        artifact: true,
        before: table.get(name).map(|entry| entry.at),
    }))
}
