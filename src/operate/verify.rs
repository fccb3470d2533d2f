//! Whether a root is whole.

use std::path::Path;

use indexmap::IndexMap;
use serde::Serialize;

use super::group::{self, Shared};
use super::root_at;
use crate::checkpoint::{fork, job, name_steps};
use crate::store::{History, Root, audit, rank_name};
use crate::{Damage, Error, Result};

/// What [`verify`] found.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// How many objects the generations reach.
    pub objects: usize,
    /// Their size.
    pub bytes: u64,
    /// The cursors of the generations that are whole, newest first.
    pub whole: Vec<usize>,
    /// Every damaged file.
    pub damage: Vec<DamageFound>,
    /// The cursor at which a resume would start. `None` if it would be refused.
    pub resume_at: Option<usize>,
    /// If it would be refused: the command that saves the steps before the damage, if one can.
    pub advice: Option<String>,
    /// How many ranks the job has, if this is a group that has committed.
    pub world_size: Option<usize>,
    /// The ranks that are in this folder, if it is a group's. The rest then holds for all of them
    /// together, and the name of a damaged file begins with its rank's folder.
    pub ranks: Vec<usize>,
}

/// A damaged file, and the generations that need it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct DamageFound {
    /// The file, what is wrong with it, and the artifacts in it.
    #[serde(flatten)]
    pub damage: Damage,
    /// Their cursors, newest first. There is none if the file is `CURRENT`.
    pub generations: Vec<usize>,
}

/// Hashes everything that the retained generations reach, on all cores. `progress` is called from
/// those threads, with the bytes done and their total. Damage is reported, not an error.
///
/// # Errors
///
/// [`Error::NotFound`] if the folder is no root, and [`Error::Storage`] if a read fails.
pub fn verify(root: impl AsRef<Path>, progress: impl Fn(u64, u64) + Sync) -> Result<Verification> {
    let root = root_at(root.as_ref())?;
    let ranks = group::ranks_in_use(&root)?;
    let mut found = match &ranks[..] {
        [] => verify_root(root.clone(), &progress),
        ranks => verify_group(ranks, &progress),
    }?;
    if found.resume_at.is_none() && !found.damage.is_empty() {
        let damage: Vec<_> = found.damage.iter().map(|d| d.damage.clone()).collect();
        let first = ranks.first().map_or(&root, |(_, first)| first);
        let history = History::open_serial(first.clone()).ok();
        found.advice = history.and_then(|history| fork::rescue(&history, &root.path, &damage));
    }
    Ok(found)
}

fn verify_group(
    ranks: &[(usize, Root)],
    progress: &(impl Fn(u64, u64) + Sync),
) -> Result<Verification> {
    let Shared {
        cursors,
        agreed,
        world_size,
    } = group::shared(ranks)?;
    let mut all = Verification {
        whole: cursors,
        world_size,
        ..Default::default()
    };
    for (rank, root) in ranks {
        let before = all.bytes;
        let own = verify_root(root.clone(), &|done, total| {
            progress(before + done, before + total)
        })?;
        all.objects += own.objects;
        all.bytes += own.bytes;
        // By its damage: a live rank has gone on since the generations were compared.
        all.whole
            .retain(|cursor| !own.damage.iter().any(|d| d.generations.contains(cursor)));
        all.ranks.push(*rank);
        for mut found in own.damage {
            found.damage.file = format!("{}/{}", rank_name(*rank), found.damage.file);
            all.damage.push(found);
        }
    }
    all.resume_at = all.whole.first().copied().or((!agreed).then_some(0));
    Ok(all)
}

fn verify_root(root: Root, progress: &(impl Fn(u64, u64) + Sync)) -> Result<Verification> {
    let history = match History::open_existing(root) {
        Err(Error::Corrupt { damage, .. }) => {
            let alone = |damage| DamageFound {
                damage,
                generations: Vec::new(),
            };
            return Ok(Verification {
                damage: damage.into_iter().map(alone).collect(),
                ..Default::default()
            });
        }
        other => other?,
    };
    let job = history
        .cursors()
        .into_iter()
        .rev()
        .find_map(|c| job::read_at(&history, c).ok());
    let audit = audit(&history, progress)?;

    let (mut whole, mut found) = (Vec::new(), IndexMap::new());
    for (cursor, mut damage) in audit.generations {
        let cursor = cursor as usize;
        whole.extend(damage.is_empty().then_some(cursor));
        job.iter()
            .for_each(|(job, _)| name_steps(&mut damage, &job.plan));
        for damage in damage {
            let first = || DamageFound {
                damage: damage.clone(),
                generations: Vec::new(),
            };
            let known = found.entry(damage.file.clone()).or_insert_with(first);
            known.generations.push(cursor);
            // A pack may hold artifacts that only an older generation has.
            if known.damage.artifacts != damage.artifacts {
                known.damage.artifacts.extend(damage.artifacts);
                known
                    .damage
                    .artifacts
                    .sort_by(|a, b| (a.step, &a.name).cmp(&(b.step, &b.name)));
                known.damage.artifacts.dedup();
            }
        }
    }
    Ok(Verification {
        objects: audit.objects,
        bytes: audit.bytes,
        resume_at: whole.first().copied().or(found.is_empty().then_some(0)),
        whole,
        damage: found.into_values().collect(),
        ..Default::default()
    })
}
