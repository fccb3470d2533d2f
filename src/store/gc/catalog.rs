//! The generations that a leased root retains, and the objects that they need.
//!
//! Objects are collected only here, straight after a `CURRENT` was made durable: then no other
//! `CURRENT` can come back.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Weak};

use super::collector::Collector;
use super::refcounts::Refcounts;
use super::retention::Retention;
use crate::store::format::current::{Current, Listed};
use crate::store::format::digest::Digest;
use crate::store::format::generation::Generation;
use crate::store::read::objects;
use crate::store::read::objects::split_damage;
use crate::store::read::outlines::Outline;
use crate::store::root::Root;
use crate::store::write::leased_root::LeasedRoot;
use crate::{Result, events};

/// A generation that no commit drops while a clone of this lives.
pub(crate) type Pinned = Arc<Generation>;

pub(crate) struct Catalog {
    /// The last durable `CURRENT`, with any agreement of the ranks since.
    pub(crate) current: Current,
    pub(crate) refcounts: Refcounts,
    /// The cursors of generations that are damaged, or not on every rank. The next commit drops them.
    passed_over: BTreeSet<u64>,
    /// The cursors of generations that could not be read. Nothing is collected while one is listed.
    unread: BTreeSet<u64>,
    pins: Vec<Weak<Generation>>,
    collector: Collector,
}

impl Catalog {
    /// Counts the objects of `head` and of the older generations that `current` lists. The newer
    /// ones are passed over.
    pub(crate) fn count(root: &Root, current: Current, head: Option<&Generation>) -> Self {
        let newer = |listed: &&Listed| head.is_none_or(|head| head.listed != **listed);
        let newer = current.generations.iter().take_while(newer);
        let mut catalog = Self {
            passed_over: newer.map(|listed| listed.cursor).collect(),
            current,
            refcounts: Refcounts::default(),
            unread: BTreeSet::new(),
            pins: Vec::new(),
            collector: Collector::default(),
        };
        if let Some(head) = head {
            catalog.current.version = catalog.current.version.max(head.manifest.version);
            catalog.count_up_to(root, head);
        }
        catalog
    }

    fn count_up_to(&mut self, root: &Root, head: &Generation) {
        let mut last = Outline::default();
        let mut synced: HashSet<_> = head.reach().collect();
        let Some((_, older)) = self.current.generations[self.passed_over.len()..].split_first()
        else {
            return;
        };
        for &listed in older.iter().rev() {
            let cursor = listed.cursor;
            let outlined = last.followed_by(root, listed).and_then(|(next, change)| {
                // They are about to be listed again, and a copy's may not be on the disk.
                (change.added().filter(|object| synced.insert(*object)))
                    .try_for_each(|object| objects::sync_unread(root, object).map(drop))?;
                Ok((next, change))
            });
            match split_damage(outlined) {
                Ok(Ok((next, change))) => {
                    let removed = change.removed.iter().copied();
                    (self.refcounts).advance(cursor, change.added(), removed, false);
                    last = next;
                }
                Ok(Err(damage)) => {
                    let damage = events::list(&damage);
                    events::warn(&format!(
                        "the older checkpoint after {cursor} steps is damaged, and will be \
                         dropped: {damage}"
                    ));
                    self.passed_over.insert(cursor);
                }
                Err(error) => {
                    events::warn(&format!(
                        "no disk space is freed while the checkpoint after {cursor} steps is \
                         kept, since it cannot be read: {error}"
                    ));
                    self.unread.insert(cursor);
                }
            }
        }
        (self.refcounts).advance(head.listed.cursor, head.reach(), last.reach(), true);
    }

    /// Leaves out the generations that were passed over. While one is listed, nothing is collected.
    pub(crate) fn without_passed_over(mut self) -> Self {
        self.current = self.whole_only();
        self.passed_over.clear();
        self
    }

    fn whole_only(&self) -> Current {
        let mut current = self.current.clone();
        (current.generations).retain(|listed| !self.passed_over.contains(&listed.cursor));
        current
    }

    /// Makes this catalog the root's, and clears what earlier writers left.
    pub(crate) fn publish(mut self, leased: &LeasedRoot) -> Result<Self> {
        // A killed writer may have renamed objects and a `CURRENT` that it never synced.
        // Until they are durable, a power cut could bring back an older `CURRENT`.
        let publish = |()| leased.publish(leased.write_current(&self.current)?);
        leased.explain(leased.sync_objects().and_then(publish))?;
        // The resume has verified all that it trusts since it met these.
        let health = &leased.root.health;
        (health.suspects().into_iter()).for_each(|digest| health.forget(digest));
        self.collect(leased);
        Ok(self)
    }

    /// Takes damaged generations out of `CURRENT` before a commit can write their objects again.
    /// If the sync of those names failed, such a generation would verify and yet not be durable.
    pub(crate) fn drop_passed_over(&mut self, leased: &LeasedRoot) -> Result<()> {
        if !self.passed_over.is_empty() {
            let current = self.whole_only();
            leased.publish(leased.write_current(&current)?)?;
            self.current = current;
            self.passed_over.clear();
        }
        Ok(())
    }

    pub(crate) fn pin(&mut self, generation: Generation) -> Pinned {
        let pinned = Arc::new(generation);
        self.pins.retain(|pin| pin.strong_count() > 0);
        self.pins.push(Arc::downgrade(&pinned));
        pinned
    }

    /// The `CURRENT` that lists `head`, and the generations that retention or a pin keeps.
    pub(crate) fn next(&self, head: &Generation, retention: Retention) -> Current {
        let mut next = self.current.clone();
        let in_use = self.pins.iter().filter_map(Weak::upgrade);
        let in_use = in_use.map(|generation| generation.listed.cursor);
        let pinned: BTreeSet<_> = in_use.chain(next.agreed.iter().copied()).collect();
        let all = std::iter::once(head.listed)
            .chain(next.generations)
            .enumerate();
        let kept = all.filter(|(newer, Listed { cursor, .. })| {
            retention.keeps(*newer, *cursor) || pinned.contains(cursor)
        });
        next.generations = kept.map(|(_, listed)| listed).collect();
        next.pinned = pinned.into_iter().rev().collect();
        next.version = next.version.max(head.manifest.version);
        next
    }

    /// Has an object collected after the next durable `CURRENT`, unless that needs it.
    pub(crate) fn suspect(&mut self, digest: Digest) {
        self.collector.suspect([digest]);
    }

    /// Takes `next` as durable, once its head is in the reference counts, and collects what only
    /// the dropped generations needed.
    pub(crate) fn advance(&mut self, leased: &LeasedRoot, next: Current) {
        for cursor in self.current.cursors() {
            let stays = (next.generations).binary_search_by(|kept| cursor.cmp(&kept.cursor));
            if stays.is_err() && !self.unread.remove(&cursor) {
                self.collector
                    .suspect(self.refcounts.drop_generation(cursor));
            }
        }
        self.current = next;
        self.collect(leased);
    }

    fn collect(&mut self, leased: &LeasedRoot) {
        if self.passed_over.is_empty() && self.unread.is_empty() {
            self.collector.collect(leased.workspace(), &self.refcounts);
        }
    }
}
