//! The generations that all ranks of a group have.

use super::{TRIES, read_manifests};
use crate::checkpoint::job::Notes;
use crate::store::{History, Root, Writers};
use crate::{Error, Result};

/// What the ranks that are there have in common, by their manifests.
pub(super) struct Shared {
    /// The cursors that all of them hold from one attempt, newest first.
    pub(super) cursors: Vec<usize>,
    /// Whether any records a generation that all ranks held.
    pub(super) agreed: bool,
    /// How many ranks the job has, once one has committed.
    pub(super) world_size: Option<usize>,
}

/// One rank's generations with their attempts, newest first.
struct Listing {
    ids: Vec<(u64, String)>,
    agreed: bool,
    world_size: Option<usize>,
}

pub(super) fn shared(ranks: &[(usize, Root)]) -> Result<Shared> {
    let is_live = |(_, root): &(_, Root)| Writers::of(root).is_ok_and(|w| w.live.is_some());
    shared_while(ranks, || ranks.iter().any(is_live))
}

pub(super) fn shared_while(ranks: &[(usize, Root)], is_live: impl Fn() -> bool) -> Result<Shared> {
    // The ranks are read in turn, so live ones may have moved on in between.
    for _ in 0..TRIES {
        let shared = read_once(ranks)?;
        if !shared.agreed || !shared.cursors.is_empty() || !is_live() {
            return Ok(shared);
        }
    }
    read_once(ranks)
}

fn read_once(ranks: &[(usize, Root)]) -> Result<Shared> {
    let mut listings = Vec::new();
    for (_, root) in ranks {
        listings.push(match read_manifests(root, listing) {
            // With no `CURRENT`, a resume is refused whatever the others record.
            Err(Error::Corrupt { .. }) => Listing {
                ids: Vec::new(),
                agreed: true,
                world_size: None,
            },
            other => other?,
        });
    }
    let first = listings.iter().take(1).flat_map(|listing| &listing.ids);
    let common = first.filter(|id| listings.iter().all(|listing| listing.ids.contains(id)));
    Ok(Shared {
        cursors: common.map(|(cursor, _)| *cursor as usize).collect(),
        agreed: listings.iter().any(|listing| listing.agreed),
        world_size: listings.iter().find_map(|listing| listing.world_size),
    })
}

fn listing(history: &History) -> Result<Listing> {
    let (mut ids, mut world_size) = (Vec::new(), None);
    for cursor in history.cursors().into_iter().rev() {
        match history.manifest(cursor) {
            Ok(manifest) => {
                world_size = world_size.or_else(|| Notes::of(&manifest)?.world_size);
                ids.push((cursor, manifest.attempt));
            }
            Err(Error::Corrupt { .. }) if !history.is_stale()? => {}
            Err(error) => return Err(error),
        }
    }
    let agreed = history.has_agreed();
    Ok(Listing {
        ids,
        agreed,
        world_size,
    })
}
