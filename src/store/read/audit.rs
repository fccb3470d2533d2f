//! Verifying every generation of a root, while a writer may be at work.

use std::collections::BTreeSet;

use super::classify::inspect_after_damage;
use super::history::History;
use super::metadata::outline;
use super::objects::{Fsync, split_damage};
use super::outlines::changes;
use super::verify::{Progress, Verifier, total_bytes};
use crate::store::format::current::Listed;
use crate::store::format::generation::name_artifacts;
use crate::{Damage, Result};

pub(crate) struct Audit {
    pub(crate) objects: usize,
    pub(crate) bytes: u64,
    /// Each generation's cursor and damage, newest first.
    pub(crate) generations: Vec<(u64, Vec<Damage>)>,
}

pub(crate) fn audit(history: &History, progress: Progress) -> Result<Audit> {
    let (root, mut current) = (&history.root, history.current.clone());
    let mut verifier = Verifier::new(root, &history.hashers, Fsync::No);
    loop {
        let mut audit = audit_listed(&mut verifier, &current.generations, progress)?;
        let is_whole = |(_, damage): &(_, Vec<_>)| damage.is_empty();
        if audit.generations.iter().all(is_whole) {
            return Ok(audit);
        }
        // Only a generation that was listed all along cannot have been collected meanwhile.
        let later = inspect_after_damage(root, &current)?.unwrap_or_default();
        let mut listed = current.generations.iter();
        audit.generations.retain(|(_, damage)| {
            let own = listed.next();
            damage.is_empty() || own.is_some_and(|own| later.generations.contains(own))
        });
        if !audit.generations.is_empty() || later == current {
            return Ok(audit);
        }
        current = later;
    }
}

fn audit_listed(verifier: &mut Verifier, all: &[Listed], progress: Progress) -> Result<Audit> {
    let root = verifier.metadata.root;
    let (mut reached, mut generations) = (BTreeSet::new(), Vec::new());
    for (listed, change) in all.iter().rev().zip(changes(root, all)) {
        let damage = split_damage(change)?.map(|change| reached.extend(change.added()));
        generations.push((listed.cursor, damage.err().unwrap_or_default()));
    }
    generations.reverse();
    let damaged = verifier.find_damaged(&reached, progress)?;
    // Outlined again, so that a whole root never has all its tables in memory at once.
    for ((_, damage), &listed) in generations.iter_mut().zip(all) {
        if !damage.is_empty() || damaged.is_empty() {
            continue;
        }
        *damage = match split_damage(outline(root, listed))? {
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
        bytes: total_bytes(&reached),
        generations,
    })
}
