//! Adding a generation to a mirror: upload what it lacks, replace the head, and only then delete.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::mirror::bucket::Condition;
use crate::mirror::head::{Head, MirroredGeneration};
use crate::mirror::keys::{Key, Row};
use crate::mirror::remote::Mirror;
use crate::mirror::{keys, transfer};
use crate::store::{Digest, Generation, Retention, Root};
use crate::{Result, events};

impl Mirror {
    /// Sets what later heads keep, beside the generations that the ranks agreed on. Returns the
    /// cursors that then go.
    pub(crate) fn retain(&mut self, retention: Retention) -> Vec<u64> {
        self.head.retention = retention;
        let mut surplus =
            retention.surplus(self.generations().iter().map(|held| held.listed.cursor));
        surplus.retain(|cursor| !self.head.agreed.contains(cursor));
        surplus
    }

    /// Sets the cursors that the mirrors of all ranks are known to hold.
    pub(crate) fn agree(&mut self, agreed: Vec<u64>) {
        self.head.agreed = agreed;
    }

    /// Makes a generation of `root` durable in the mirror, and returns the bytes that were
    /// uploaded. The cursors in `also` stay whatever retention says. After a failure it can be
    /// called again, with any generation, and uploads no object that has arrived.
    pub(crate) fn add(&mut self, root: &Root, new: &Generation, also: &[u64]) -> Result<u64> {
        // Also after a failure, so that no key is used twice.
        self.head.sequence += 1;
        let needed_sweep = std::mem::replace(&mut self.needs_sweep, true);
        if needed_sweep {
            // Nothing goes up that could not be published.
            self.check_turn(self.read_head()?.0)?;
            // What an earlier try has uploaded may have gone with a mount.
            self.mark_lost()?;
        }
        let sent = self.upload(root, new)?;

        let mut head = self.head_with(new, also);
        let cursors: Vec<_> = head.generations.iter().map(|g| g.listed.cursor).collect();
        let mut table = self.table.clone();
        let unneeded = table.extract_if(.., |_, row| !row.serves(&cursors));
        let unneeded: Vec<_> = unneeded.map(|(_, row)| row.key).collect();
        let bytes = Bytes::from(keys::encode(&table)?);
        let (key, len) = (self.new_key(Digest::of(&bytes)), bytes.len() as u64);
        head.table = Some((key, len));
        self.store.call("write", &key.to_string(), |bucket, key| {
            bucket.put(key, bytes.clone(), Condition::Always)
        })?;

        self.replace_head(&head)?;
        // Only now: until then the old head, or that of a put that seemed to fail, may be in place.
        self.garbage.extend(self.head.table.map(|(old, _)| old));
        self.garbage.extend(unneeded);
        (self.head, self.table, self.needs_sweep) = (head, table, needed_sweep);
        match self.collect() {
            Err(error) if !error.is_interruption() => {
                events::warn(&format!("{error}; it is tried again after the next upload"));
            }
            _ => {}
        }
        Ok(sent + len)
    }

    /// Whether the mirror has this generation, and no object is known to be missing from it.
    pub(crate) fn has(&self, new: &Generation) -> bool {
        let is_there = |digest| self.table.get(&digest).is_some_and(|row| !row.lost);
        (self.head.generations.iter()).any(|held| held.listed == new.listed)
            && new.reach().all(|object| is_there(object.digest))
    }

    /// The size of the objects of this generation that the mirror lacks.
    pub(super) fn lacking_bytes(&self, new: &Generation) -> u64 {
        let lacks = |digest| self.table.get(&digest).is_none_or(|row| row.lost);
        let lacking = BTreeSet::from_iter(new.reach().filter(|object| lacks(object.digest)));
        lacking.iter().map(|object| object.len).sum()
    }

    fn new_key(&self, digest: Digest) -> Key {
        Key {
            epoch: self.head.epoch,
            sequence: self.head.sequence,
            digest,
        }
    }

    /// Compares the table with the keys that are there. Returns those that it does not name.
    fn mark_lost(&mut self) -> Result<BTreeMap<Key, u64>> {
        let names = self.store.list()?.into_iter();
        let found = names.filter_map(|(name, len)| Some((Key::from_name(&name)?, len)));
        let mut found: BTreeMap<_, _> = found.collect();
        for row in self.table.values_mut() {
            row.lost |= found.remove(&row.key) != Some(row.len);
        }
        Ok(found)
    }

    /// Marks the objects whose keys are missing, and makes garbage of the keys that the table does
    /// not name. No put of a head may be undecided.
    pub(crate) fn sweep(&mut self) -> Result<()> {
        let found = self.mark_lost()?;
        let table = self.head.table.map(|(key, _)| key);
        // A later epoch's keys are those of the writer that has replaced this one.
        let is_left = |key: &Key| key.epoch <= self.head.epoch && Some(*key) != table;
        let left = found.into_keys().filter(is_left);
        (self.garbage, self.needs_sweep) = (left.collect(), false);
        Ok(())
    }

    fn upload(&mut self, root: &Root, new: &Generation) -> Result<u64> {
        let (cursor, mut lacking) = (new.listed.cursor, Vec::new());
        for object in BTreeSet::from_iter(new.reach()) {
            let key = self.new_key(object.digest);
            let row = self.table.get_mut(&object.digest).map(|row| {
                (row.first, row.last) = (row.first.min(cursor), row.last.max(cursor));
                *row
            });
            if row.is_none_or(|row| row.lost) {
                let (first, last) = row.map_or((cursor, cursor), |row| (row.first, row.last));
                let (len, lost) = (object.len, false);
                lacking.push(Row {
                    key,
                    len,
                    first,
                    last,
                    lost,
                });
            }
        }
        transfer::upload(&self.store, root, &lacking, |row| {
            let replaced = self.table.insert(row.key.digest, *row);
            self.garbage.extend(replaced.map(|lost| lost.key));
        })?;
        Ok(lacking.iter().map(|row| row.len).sum())
    }

    fn head_with(&self, new: &Generation, also: &[u64]) -> Head {
        let (mut head, cursor) = (self.head.clone(), new.listed.cursor);
        // As in a root, only a generation that is new drops others.
        let is_new = head
            .generations
            .iter()
            .all(|held| held.listed != new.listed);
        let mut all = std::mem::take(&mut head.generations);
        all.retain(|held| held.listed.cursor != cursor);
        let position = all.partition_point(|held| held.listed.cursor > cursor);
        all.insert(position, MirroredGeneration::new(new.listed, &new.manifest));
        head.version = head.version.max(new.manifest.version);
        if position == 0 {
            head.job = Some(new.manifest.job);
        }
        for (newer, held) in all.into_iter().enumerate() {
            let cursor = &held.listed.cursor;
            let is_kept = head.agreed.contains(cursor) || also.contains(cursor);
            if !is_new || is_kept || head.retention.keeps(newer, *cursor) {
                head.generations.push(held);
            }
        }
        head
    }

    /// Fails if this head is another writer's, or is reserved.
    fn check_turn(&mut self, found: Head) -> Result<()> {
        match (found.epoch, &found.writer) == (self.head.epoch, &self.head.writer) {
            true => self.yield_to(found.reserved_by),
            false => Err(self.fenced()),
        }
    }

    /// The commit point.
    fn replace_head(&mut self, head: &Head) -> Result<()> {
        while let Some((found, version)) = self.try_head(head)? {
            self.check_turn(found)?;
            // An earlier put of ours landed late, or a reservation has come and gone. Nothing was
            // deleted since.
            self.version = Some(version);
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        /// As many as S3 takes in one request.
        const BATCH: usize = 1000;
        if self.needs_sweep {
            self.sweep()?;
        }
        while !self.garbage.is_empty() {
            let batch: Vec<_> = self.garbage.iter().take(BATCH).copied().collect();
            let keys: Vec<_> = batch
                .iter()
                .map(|key| self.address().key(&key.to_string()))
                .collect();
            self.store
                .call("delete from", "", |bucket, _| bucket.delete(&keys))?;
            batch.iter().for_each(|key| _ = self.garbage.remove(key));
        }
        Ok(())
    }
}
