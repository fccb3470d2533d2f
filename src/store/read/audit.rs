//! Hashing all that a root's generations reach, while a writer may be at work.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

use super::classify::inspect;
use super::history::History;
use super::loader::name_artifacts;
use super::objects::{Settle, split_damage};
use crate::store::format::digest::ObjectRef;
use crate::{Damage, Result};

pub(crate) struct Audit {
    pub(crate) objects: usize,
    pub(crate) bytes: u64,
    /// Each generation's cursor and damage, newest first.
    pub(crate) generations: Vec<(u64, Vec<Damage>)>,
}

/// Takes the bytes hashed so far, and the total.
pub(crate) type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

impl History {
    pub(crate) fn audit(mut self, progress: Progress) -> Result<Audit> {
        let mut good = HashSet::new();
        loop {
            let mut audit = self.audit_listed(&mut good, progress)?;
            // Only a generation that was listed all along cannot have been collected meanwhile.
            let later = inspect(&self.root)?.unwrap_or_default();
            let mut listed = self.current.generations.iter();
            audit.generations.retain(|(_, damage)| {
                let stayed = listed.next().is_some_and(|l| later.generations.contains(l));
                damage.is_empty() || stayed
            });
            if !audit.generations.is_empty() || later == self.current {
                return Ok(audit);
            }
            self.current = later;
        }
    }

    fn audit_listed(&self, good: &mut HashSet<ObjectRef>, progress: Progress) -> Result<Audit> {
        let cursors: Vec<_> = self.cursors().into_iter().rev().collect();
        let (mut reached, mut generations) = (BTreeSet::new(), Vec::new());
        for &cursor in &cursors {
            let outline = split_damage(self.outline(cursor))?;
            let damage = outline
                .map(|generation| reached.extend(generation.reach()))
                .err();
            generations.push((cursor, damage.unwrap_or_default()));
        }
        let damaged = self.hash(&reached, good, progress)?;
        // Outlined again, so that a whole root never has all its tables in memory at once.
        let unsure = generations
            .iter_mut()
            .filter(|g| g.1.is_empty() && !damaged.is_empty());
        for (cursor, damage) in unsure {
            *damage = match split_damage(self.outline(*cursor))? {
                Err(damage) => damage,
                Ok(generation) => {
                    let objects: BTreeSet<_> = generation.reach().collect();
                    let found = objects.iter().filter_map(|object| damaged.get(object));
                    let mut found: Vec<_> = found.flatten().cloned().collect();
                    name_artifacts(&mut found, &generation.table);
                    found
                }
            };
        }
        Ok(Audit {
            objects: reached.len(),
            bytes: total(&reached),
            generations,
        })
    }

    /// Verifies the objects that are not known to be good, and returns the damaged ones.
    fn hash(
        &self,
        objects: &BTreeSet<ObjectRef>,
        good: &mut HashSet<ObjectRef>,
        progress: Progress,
    ) -> Result<HashMap<ObjectRef, Vec<Damage>>> {
        let todo: Vec<_> = objects
            .iter()
            .copied()
            .filter(|o| !good.contains(o))
            .collect();
        let (all, done) = (total(&todo), AtomicU64::new(0));
        let checks = self.hashers.map(&todo, |object| {
            let check = self.root.verify(*object, Settle::No);
            // Relaxed: it only moves a bar.
            progress(
                done.fetch_add(object.len, Ordering::Relaxed)
                    .saturating_add(object.len),
                all,
            );
            check
        });
        let mut damaged = HashMap::new();
        for (object, check) in todo.into_iter().zip(checks) {
            match split_damage(check)? {
                Ok(()) => drop(good.insert(object)),
                Err(damage) => drop(damaged.insert(object, damage)),
            }
        }
        Ok(damaged)
    }
}

fn total<'a>(objects: impl IntoIterator<Item = &'a ObjectRef>) -> u64 {
    objects
        .into_iter()
        .fold(0, |sum, object| sum.saturating_add(object.len))
}
