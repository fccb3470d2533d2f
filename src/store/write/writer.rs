//! A commit: store what is new, publish `CURRENT`, and only then believe it.

use std::sync::Arc;

use super::batch::{Batch, Files, Item, open_plain_file};
use super::draft::{Blob, Changes, Draft, Source};
use super::leased_root::{Standing, Writer};
use super::table_edit::Edit;
use crate::store::format::current::Listed;
use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::format::index::{Level, Table};
use crate::store::format::layout::OBJECTS;
use crate::store::format::manifest::Manifest;
use crate::store::format::{index, manifest};
use crate::store::hashing;
use crate::store::read::loader::Generation;
use crate::{Error, Result, limits};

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
    /// Refuses a draft that cannot be committed, before anything is written.
    pub(crate) fn check(&self, draft: &Draft) -> Result<()> {
        let at = self.head.as_ref().map_or(0, |head| head.listed.cursor);
        if draft.cursor <= at {
            let cursor = draft.cursor;
            return Err(Error::invalid(format!(
                "cannot commit cursor {cursor}: the root is already at {at}"
            )));
        }
        let (changes, table) = (&draft.changes, self.table());
        changes.check()?;
        self.check_handles(changes)?;
        let untouched = |name: &&Arc<str>| !changes.puts.contains_key(*name);
        let gone = changes
            .puts
            .keys()
            .chain(changes.removed.iter().filter(untouched));
        let kept = match changes.complete {
            true => 0,
            false => table.size() - gone.filter(|name| table.contains_key(*name)).count(),
        };
        match kept + changes.puts.len() {
            count if count > limits::ARTIFACTS => Err(Error::invalid(format!(
                "{count} artifacts are above the limit of {}",
                limits::ARTIFACTS
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses a handle to bytes that the root does not hold.
    pub(crate) fn check_handles(&self, changes: &Changes) -> Result<()> {
        for (name, put) in &changes.puts {
            if put
                .source
                .handle()
                .is_some_and(|at| !self.vouches_for(at.object))
            {
                return Err(Error::invalid(format!(
                    "artifact {name:?} was given as a handle to bytes that this root does not \
                     hold: it is from another root, or was replaced and collected"
                )));
            }
        }
        Ok(())
    }

    /// Whether a handle may name the object. A lost one passes here, and is reported as damage.
    fn vouches_for(&self, object: ObjectRef) -> bool {
        self.ledger.is_present(object.digest) || self.lost.iter().any(|(o, _)| *o == object)
    }

    /// The whole object with this digest, if a commit may name it without writing it.
    pub(crate) fn present(&self, digest: Digest) -> Option<Location> {
        self.ledger.present(digest).map(Location::whole)
    }

    /// Writes the sources that `wanted` picks into the workspace now, so that the draft no
    /// longer needs the caller's memory or files. After a failure the draft is unchanged.
    pub(crate) fn spool(&mut self, draft: &mut Draft, wanted: &[bool]) -> Result<()> {
        let (places, files) = self.guarded(|writer| {
            writer.examine_suspects()?;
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

    /// Notes what the files of a failed commit hold now, so that a later commit stores those
    /// bytes or fails, even if the caller has used the paths again by then.
    pub(crate) fn pin_files(&self, changes: &mut Changes) {
        for source in changes.sources_mut() {
            if let Source::File {
                path,
                frozen: false,
                expect: expect @ None,
            } = source
            {
                let file = open_plain_file(&self.root, path);
                match file.and_then(|file| hashing::hash_file(&self.hashers, &*file, path)) {
                    Ok(object) => *expect = Some(object.digest),
                    Err(error) => *source = Source::Refused(format!("{error}; give it again")),
                }
            }
        }
    }

    /// Stores a generation, and returns once it is durable. After a failure the writer is as it
    /// was, and the same changes can be committed again.
    pub(crate) fn commit(&mut self, draft: &Draft) -> Result<Receipt> {
        self.check(draft)?;
        self.guarded(|writer| {
            if draft.check_carried {
                writer.find_lost()?;
            }
            writer.examine_suspects()?;
            let (head, edit, files) = writer.write_objects(draft)?;
            writer.drop_passed_over()?;
            writer.pins.refresh();
            writer.format = writer.format.max(head.manifest.version);
            let retained = writer.retained_after(head.listed);
            // Before any rename, so that a full disk leaves `objects/` as it was.
            let current = writer.write_current(&retained)?;
            for (digest, (_, temp)) in &files {
                // Should this commit fail, its objects go once a later `CURRENT` is durable.
                writer.collector.suspect([*digest]);
                temp.move_to(&writer.root.object(*digest))?;
            }
            // The names must be durable before a `CURRENT` that needs them can be.
            writer.sync_dir(&writer.root.join(OBJECTS))?;
            writer.publish(current)?;
            Ok(writer.advance(head, edit, retained, &files))
        })
    }

    pub(crate) fn batch(&self) -> Batch<'_> {
        Batch::new(self.workspace(), &self.hashers, &self.lanes, &self.ledger)
    }

    fn write_objects(&self, draft: &Draft) -> Result<(Generation, Edit, Files)> {
        let Some((job_bytes, job)) = &self.job else {
            return Err(Error::invalid("a commit came before the run began"));
        };
        let mut batch = self.batch();
        let table = self.table();
        let mut places = batch.place(&items(draft, &table).collect::<Vec<_>>())?;
        self.salvage(&mut batch, &mut places)?;
        let (parts, artifacts) = places.split_at(draft.parts.len());
        let parts: Vec<_> = parts.iter().map(|at| at.object).collect();
        let mut edit = Edit::new(table, self.next_order, &draft.changes, artifacts);
        self.salvage_carried(&mut batch, &mut edit)?;
        self.refuse_lost(&batch, &edit.table, parts.iter().copied())?;

        let mut continuation = Blob::from(manifest::encode_parts(&parts)?);
        continuation.0.extend(draft.body.0.iter().cloned());
        let continuation = batch.put_borrowed(&continuation)?;
        let levels = self.write_index(&mut batch, &mut edit)?;
        let job = match job.filter(|job| batch.has(job.digest)) {
            Some(job) => job,
            None => batch.put(&job_bytes.clone().into())?,
        };
        let inherited = self.head.as_ref().map(|head| head.manifest.version);
        let manifest = Manifest {
            version: draft.format.max(inherited.unwrap_or_default()),
            cursor: draft.cursor,
            timeline: self.timeline,
            time_ms: self.root.host.wall_ms(),
            attempt: self.attempt.clone(),
            job,
            continuation,
            indexes: levels.iter().map(|level| level.object).collect(),
            notes: draft.notes.clone(),
        };
        let listed = Listed {
            cursor: draft.cursor,
            manifest: batch.put(&manifest.encode()?.into())?,
        };
        let table = edit.table.clone();
        let head = Generation {
            listed,
            manifest,
            parts,
            levels,
            table,
        };
        Ok((head, edit, batch.finish()?))
    }

    fn write_index(&self, batch: &mut Batch, edit: &mut Edit) -> Result<Vec<Level>> {
        let mut levels = self.head.as_ref().map_or(Vec::new(), |h| h.levels.clone());
        let mut changed = std::mem::take(&mut edit.changed);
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

    /// Takes damaged generations out of `CURRENT` before a commit can write their objects again.
    /// If the sync of those names failed, such a generation would verify and yet not be durable.
    fn drop_passed_over(&mut self) -> Result<()> {
        let is_good = |(_, standing): &(Listed, Standing)| *standing != Standing::PassedOver;
        if !self.retained.iter().all(is_good) {
            let good: Vec<_> = self.retained.iter().copied().filter(is_good).collect();
            self.publish(self.write_current(&good)?)?;
            self.retained = good;
        }
        Ok(())
    }

    /// What the next `CURRENT` lists.
    fn retained_after(&self, head: Listed) -> Vec<(Listed, Standing)> {
        let all = std::iter::once((head, Standing::Counted))
            .chain(self.retained.iter().copied())
            .enumerate();
        let kept = all.filter(|(newer, (Listed { cursor, .. }, _))| {
            self.retention.keeps(*newer, *cursor) || self.pins.cursors.contains(cursor)
        });
        kept.map(|(_, retained)| retained).collect()
    }

    /// Takes a generation that is now durable as the head. Nothing here can fail the commit.
    fn advance(
        &mut self,
        head: Generation,
        edit: Edit,
        retained: Vec<(Listed, Standing)>,
        files: &Files,
    ) -> Receipt {
        let old_frame = self.head.iter().flat_map(Generation::frame);
        let (added, removed) = (
            head.frame().chain(edit.added),
            old_frame.chain(edit.removed),
        );
        self.ledger
            .advance(head.listed.cursor, added, removed, true);
        for (listed, standing) in &self.retained {
            let stays = retained.binary_search_by(|(kept, _)| listed.cursor.cmp(&kept.cursor));
            if *standing == Standing::Counted && stays.is_err() {
                self.collector
                    .suspect(self.ledger.drop_generation(listed.cursor));
            }
        }
        for digest in files.keys() {
            self.ledger.set_trusted(*digest, true);
        }
        let ledger = &self.ledger;
        (self.lost).retain(|(o, _)| ledger.reaches(o.digest) && !ledger.is_present(o.digest));

        let written = files.values().map(|(len, _)| len).sum();
        let receipt = Receipt {
            continuation: head.manifest.continuation.digest,
            table: edit.table,
            written,
            reused: ledger.head_bytes().saturating_sub(written),
        };
        if let Some((_, job)) = &mut self.job {
            *job = Some(head.manifest.job);
        }
        self.retained = retained;
        self.next_order = edit.next_order;
        self.head = Some(head);
        self.collect();
        receipt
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
