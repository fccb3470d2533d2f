//! The generations that all ranks of a group have.

use std::collections::BTreeMap;

use super::{TRIES, read_manifests};
use crate::checkpoint::layouts::{Holding, complete};
use crate::store::{Root, Writers, rank_roots};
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

/// The ranks' roots in this folder, without those that another number of ranks has left behind.
pub(super) fn ranks_in_use(root: &Root) -> Result<Vec<(usize, Root)>> {
    let mut ranks = rank_roots(root)?;
    // What is wrong with a root is for the caller to find, and to report.
    if let Ok(Some(size)) = read_once(&ranks).map(|shared| shared.world_size) {
        ranks.retain(|(rank, root)| *rank < size || is_live(root));
    }
    Ok(ranks)
}

fn is_live(root: &Root) -> bool {
    Writers::of(root).is_ok_and(|writers| writers.live.is_some())
}

pub(super) fn shared(ranks: &[(usize, Root)]) -> Result<Shared> {
    shared_while(ranks, || ranks.iter().any(|(_, root)| is_live(root)))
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
    let mut holdings = BTreeMap::new();
    for (rank, root) in ranks {
        let holding = match read_manifests(root, Holding::of) {
            // With no `CURRENT`, a resume is refused whatever the others record.
            Err(Error::Corrupt { .. }) => Holding {
                commits: Vec::new(),
                agreed: Some(0),
            },
            other => other?,
        };
        holdings.insert(*rank, holding);
    }
    let common = complete(&holdings);
    let any = holdings.values().flat_map(|holding| &holding.commits);
    let world_size = common
        .iter()
        .chain(any)
        .find_map(|commit| commit.world_size);
    let alike = common.iter().filter(|commit| {
        commit
            .world_size
            .is_none_or(|size| Some(size) == world_size)
    });
    Ok(Shared {
        cursors: alike.map(|commit| commit.cursor as usize).collect(),
        agreed: holdings.values().any(|holding| holding.agreed.is_some()),
        world_size,
    })
}
