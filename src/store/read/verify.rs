//! Verifying generations: hashing every object that they name, and keeping none of it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::late_check::{LateCheck, Lazily};
use super::metadata::{MetadataReader, in_role};
use super::objects;
use super::objects::{Fsync, split_damage};
use crate::store::format::current::Listed;
use crate::store::format::digest::ObjectRef;
use crate::store::format::generation::{Generation, name_artifacts};
use crate::store::hashing;
use crate::store::root::Root;
use crate::sys::pool::Pool;
use crate::{Damage, Result};

/// From this size on, a state is worth threads of its own.
const LARGE_STATE_BYTES: u64 = 32 << 20;

/// A generation of which every byte was verified, or will be before a commit builds on it. Only a
/// [`Verifier`] makes one.
#[derive(Clone)]
pub(crate) struct Verified {
    generation: Generation,
    late: Option<Arc<LateCheck>>,
}

impl Verified {
    /// The check of the artifacts, if that was put off.
    pub(crate) fn late_check(&self) -> Option<&Arc<LateCheck>> {
        self.late.as_ref()
    }
}

impl Deref for Verified {
    type Target = Generation;

    fn deref(&self) -> &Generation {
        &self.generation
    }
}

/// The cursors of damaged generations, newest first, and what is wrong with each.
pub(crate) type PassedOver = Vec<(u64, Vec<Damage>)>;

/// Takes the bytes hashed so far, and the total.
pub(crate) type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Hashes an object that several generations share only once.
pub(crate) struct Verifier<'a> {
    pub(crate) metadata: MetadataReader<'a>,
    hashers: &'a Pool,
    whole: HashSet<ObjectRef>,
}

impl<'a> Verifier<'a> {
    pub(crate) fn new(root: &'a Root, hashers: &'a Pool, fsync: Fsync) -> Self {
        Self {
            metadata: MetadataReader::new(root, fsync),
            hashers,
            whole: HashSet::new(),
        }
    }

    /// Fails with [`Error::Corrupt`](crate::Error::Corrupt) unless the generation is whole.
    pub(crate) fn verify(&mut self, listed: Listed) -> Result<Verified> {
        let metadata @ MetadataReader { root, fsync } = self.metadata;
        let (generation, _) = metadata.expand(listed, metadata.label(listed)?.manifest)?;
        let verify = |_, part| objects::verify(root, part, fsync);
        Ok(self.verify_with(generation, None, verify)?.0)
    }

    /// Verifies the artifacts, and leaves each large part of the continuation, with its position,
    /// to `check_part`.
    pub(super) fn verify_with<T: Send>(
        &mut self,
        generation: Generation,
        lazily: Option<&Lazily>,
        check_part: impl Fn(usize, ObjectRef) -> Result<T> + Sync,
    ) -> Result<(Verified, Vec<T>)> {
        let (mut parts, mut damage) = (Vec::new(), Vec::new());
        let numbered: Vec<_> = generation.parts.iter().copied().enumerate().collect();
        // Twice the threads, so that the disk has work while the cores hash.
        let is_large = total_bytes(&generation.parts) >= LARGE_STATE_BYTES;
        let readers = is_large.then(|| hashing::pool(2 * self.hashers.threads()));
        let readers = readers.transpose()?;
        let readers = readers.as_ref().unwrap_or(self.hashers);
        for part in readers.map(&numbered, |&(position, part)| check_part(position, part)) {
            match split_damage(in_role(part, "part of the saved state"))? {
                Ok(part) => parts.push(part),
                Err(found) => damage.extend(found),
            }
        }
        let artifacts = generation.table.values().map(|entry| entry.at.object);
        let mut artifacts: BTreeSet<_> = artifacts.collect();
        let late = lazily.map(|lazily| self.put_off(&generation, &mut artifacts, lazily));
        let late = late.transpose()?;
        artifacts.extend(&generation.manifest.log);
        let damaged = self.find_damaged(&artifacts, &|_, _| ())?;
        damage.extend(damaged.into_values().flatten());
        if !damage.is_empty() {
            name_artifacts(&mut damage, &generation.table);
            return Err(self.metadata.root.corrupt(damage));
        }
        Ok((Verified { generation, late }, parts))
    }

    /// Takes from `objects` those that can wait, and syncs them. One that is plainly lost is left,
    /// to be found while the run can still fall back.
    fn put_off(
        &self,
        generation: &Generation,
        objects: &mut BTreeSet<ObjectRef>,
        lazily: &Lazily,
    ) -> Result<Arc<LateCheck>> {
        let (root, all) = (self.metadata.root, Vec::from_iter(objects.iter().copied()));
        let synced = (self.hashers).map(&all, |object| objects::sync_unread(root, *object));
        let mut waiting = Vec::new();
        for (object, is_there) in all.into_iter().zip(synced) {
            if is_there? || lazily.fetchable.contains(&object.digest) {
                waiting.extend(objects.take(&object));
            }
        }
        Ok(Arc::new(LateCheck::new(
            root,
            generation,
            waiting,
            lazily.clone(),
        )))
    }

    /// Hashes the objects that are not known to be whole, and returns the damaged ones.
    pub(super) fn find_damaged(
        &mut self,
        objects: &BTreeSet<ObjectRef>,
        progress: Progress,
    ) -> Result<BTreeMap<ObjectRef, Vec<Damage>>> {
        let MetadataReader { root, fsync } = self.metadata;
        let unknown = objects.iter().filter(|o| !self.whole.contains(o));
        let unknown: Vec<_> = unknown.copied().collect();
        let (all, done) = (total_bytes(&unknown), AtomicU64::new(0));
        let checks = self.hashers.map(&unknown, |object| {
            let check = objects::verify(root, *object, fsync);
            // Relaxed: it only moves a bar.
            let before = done.fetch_add(object.len, Ordering::Relaxed);
            progress(before.saturating_add(object.len), all);
            check
        });
        let mut damaged = BTreeMap::new();
        for (object, check) in unknown.into_iter().zip(checks) {
            match split_damage(check)? {
                Ok(()) => drop(self.whole.insert(object)),
                Err(damage) => drop(damaged.insert(object, damage)),
            }
        }
        Ok(damaged)
    }
}

/// Tries generations in order until one is whole. Only proof of damage, which is the inner error,
/// moves on to the next.
pub(crate) fn first_whole<T>(
    candidates: &[Listed],
    mut check: impl FnMut(Listed) -> Result<Result<T, Vec<Damage>>>,
) -> Result<(Option<T>, PassedOver)> {
    let mut passed_over = Vec::new();
    for &listed in candidates {
        match check(listed)? {
            Ok(whole) => return Ok((Some(whole), passed_over)),
            Err(damage) => passed_over.push((listed.cursor, damage)),
        }
    }
    Ok((None, passed_over))
}

/// Fails with all that is wrong with these generations, if anything is.
pub(crate) fn refuse_damage(root: &Root, passed_over: &PassedOver) -> Result<()> {
    let mut files = BTreeSet::new();
    let all = passed_over.iter().flat_map(|(_, damage)| damage);
    let damage: Vec<_> = all.filter(|d| files.insert(&d.file)).cloned().collect();
    match damage.is_empty() {
        true => Ok(()),
        false => Err(root.corrupt(damage)),
    }
}

pub(super) fn total_bytes<'a>(objects: impl IntoIterator<Item = &'a ObjectRef>) -> u64 {
    (objects.into_iter()).fold(0, |sum, object| sum.saturating_add(object.len))
}
