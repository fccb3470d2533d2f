//! Which objects the retained generations reach, counted in memory.
//!
//! Generations form a line, so an object is reached by stretches of them. The head's references
//! are counted. When a stretch ends, it is filed under the last generation in it, and passed
//! back to an earlier one when that is dropped. A commit thus costs what it changed, however
//! many artifacts and generations there are.

use std::collections::HashMap;

use crate::store::format::digest::{Digest, ObjectRef};

#[derive(Default)]
pub(crate) struct Refcounts {
    objects: HashMap<Digest, Reached>,
    /// Oldest first. Each has its cursor, and the stretches that end at it.
    generations: Vec<(u64, Vec<Stretch>)>,
    head_bytes: u64,
}

#[derive(Default)]
struct Reached {
    len: u64,
    /// References from the head.
    head: u64,
    /// The first cursor of the stretch that includes the head.
    since: u64,
    /// Stretches that have ended and still include a retained generation.
    stretches: u64,
    /// Whether this lease wrote or verified the file.
    trusted: bool,
}

struct Stretch {
    digest: Digest,
    since: u64,
}

impl Refcounts {
    /// Adds a head that has the old one's references, plus `added` and less `removed`.
    pub(crate) fn advance(
        &mut self,
        cursor: u64,
        added: impl IntoIterator<Item = ObjectRef>,
        removed: impl IntoIterator<Item = ObjectRef>,
        trusted: bool,
    ) {
        // Adding comes first, so that an object in both heads stays in one stretch.
        self.add(cursor, added, trusted);
        if let Some((_, ended)) = self.generations.last_mut() {
            for ObjectRef { digest, .. } in removed {
                let Some(reached) = self.objects.get_mut(&digest) else {
                    continue;
                };
                reached.head -= 1;
                if reached.head == 0 {
                    self.head_bytes = self.head_bytes.saturating_sub(reached.len);
                    reached.stretches += 1;
                    let since = reached.since;
                    ended.push(Stretch { digest, since });
                }
            }
        }
        self.generations.push((cursor, Vec::new()));
    }

    /// Adds references that the head has from `cursor` on.
    pub(crate) fn add(
        &mut self,
        cursor: u64,
        added: impl IntoIterator<Item = ObjectRef>,
        trusted: bool,
    ) {
        for object in added {
            let reached = self.objects.entry(object.digest).or_default();
            if reached.head == 0 {
                reached.since = cursor;
                self.head_bytes = self.head_bytes.saturating_add(object.len);
            }
            reached.head += 1;
            reached.len = object.len;
            reached.trusted |= trusted;
        }
    }

    /// Drops a generation other than the head, and returns the objects that none reaches now.
    pub(super) fn drop_generation(&mut self, cursor: u64) -> Vec<Digest> {
        let Ok(position) = self.generations.binary_search_by_key(&cursor, |g| g.0) else {
            return Vec::new();
        };
        let (_, ended) = self.generations.remove(position);
        let mut unreachable = Vec::new();
        for stretch in ended {
            match self.generations[..position].last_mut() {
                Some((earlier, theirs)) if *earlier >= stretch.since => theirs.push(stretch),
                _ => unreachable.extend(self.release(stretch.digest)),
            }
        }
        unreachable
    }

    fn release(&mut self, digest: Digest) -> Option<Digest> {
        let reached = self.objects.get_mut(&digest)?;
        reached.stretches -= 1;
        (reached.stretches == 0 && reached.head == 0).then(|| {
            self.objects.remove(&digest);
            digest
        })
    }

    pub(crate) fn reaches(&self, digest: Digest) -> bool {
        self.objects.contains_key(&digest)
    }

    /// Whether a commit may name the object without writing it.
    pub(crate) fn is_present(&self, digest: Digest) -> bool {
        self.present(digest).is_some()
    }

    pub(crate) fn present(&self, digest: Digest) -> Option<ObjectRef> {
        let reached = self.objects.get(&digest).filter(|r| r.trusted)?;
        let len = reached.len;
        Some(ObjectRef { digest, len })
    }

    /// Every present object, sorted.
    pub(crate) fn all_present(&self) -> Vec<ObjectRef> {
        let present = self.objects.keys().filter_map(|d| self.present(*d));
        let mut present: Vec<_> = present.collect();
        present.sort();
        present
    }

    /// Records that a file was written anew, or was found damaged and has to be.
    pub(crate) fn set_trusted(&mut self, digest: Digest, trusted: bool) {
        if let Some(reached) = self.objects.get_mut(&digest) {
            reached.trusted = trusted;
        }
    }

    /// The size of the objects that the head reaches.
    pub(crate) fn head_bytes(&self) -> u64 {
        self.head_bytes
    }
}
