//! Telling apart the generations that different numbers of ranks have left in one folder.
//!
//! Ranks that go on from another number's generation commit into the same roots. That generation
//! stays until they have all committed, so the folder always has one that is complete.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::collective::Collective;
use crate::checkpoint::identity::job::Notes;
use crate::store::{History, LeasedRoot, Root, rank_roots};
use crate::{Difference, Error, Result};

/// The path of the identity that has the number of ranks.
pub(crate) const WORLD_SIZE: &str = "stepkeep_group.world_size";
pub(crate) const RESHARD_HINT: &str = "; to go on with another number of ranks, give the run \
    `reshard`, and have the roots of all the old ranks in its folder, as `stepkeep pull` leaves them";

/// What the ranks' parts of one commit have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Commit {
    pub(crate) cursor: u64,
    pub(crate) attempt: String,
    pub(crate) world_size: Option<usize>,
}

/// What one rank's root lists.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Holding {
    /// Newest first, without those whose manifests are damaged.
    pub(crate) commits: Vec<Commit>,
    /// The last cursor that it knew all ranks to hold.
    pub(crate) agreed: Option<u64>,
}

impl Holding {
    pub(crate) fn of(history: &History) -> Result<Self> {
        let mut commits = Vec::new();
        for cursor in history.current.cursors() {
            match history.manifest(cursor) {
                Ok(manifest) => commits.push(Commit {
                    cursor,
                    world_size: Notes::of(&manifest).and_then(|notes| notes.world_size),
                    attempt: manifest.attempt,
                }),
                Err(Error::Corrupt { .. }) if !history.is_stale()? => {}
                Err(error) => return Err(error),
            }
        }
        let agreed = history.current.agreed.first().copied();
        Ok(Self { commits, agreed })
    }
}

/// The commits that are held by all of these ranks that took part in them, newest first.
pub(crate) fn complete(ranks: &BTreeMap<usize, Holding>) -> Vec<Commit> {
    let mut holders = BTreeMap::<_, usize>::new();
    for commit in commits(ranks) {
        *holders.entry(commit).or_default() += 1;
    }
    let members = |commit: &Commit| ranks.range(..commit.world_size.unwrap_or(usize::MAX));
    holders.retain(|commit, count| *count >= members(commit).count());
    holders.into_keys().rev().cloned().collect()
}

/// What a resume is to make of generations from another number of ranks. By default it refuses them.
#[derive(Default)]
pub(crate) struct Layouts {
    /// Set if the run may go on from the newest complete commit: its cursor, or this root's if that
    /// is higher. Generations of another number of ranks up to there are no reason to refuse it.
    pub(crate) newest: Option<u64>,
    /// The newer commits of other numbers, which not all of their ranks made.
    pub(crate) incomplete: BTreeSet<(u64, String)>,
    /// The commits to reshard, best first. There is none if the newest is of this number.
    pub(crate) to_reshard: Vec<Commit>,
}

impl Layouts {
    /// All ranks get the same answer. `mirrored` is the newest cursor in this rank's mirror.
    pub(crate) fn survey(
        collective: &mut Collective,
        leased: &LeasedRoot,
        mirrored: Option<u64>,
        may_reshard: bool,
    ) -> Result<Self> {
        let Some(size) = collective.world_size() else {
            return Ok(Self::default());
        };
        let own = leased.history().and_then(|history| Holding::of(&history));
        let all = collective.share("the number of ranks", own.map(|own| (own, mirrored)))?;
        let mirrored = all.iter().map(|(_, mirrored)| *mirrored).min().flatten();
        let mut ranks: BTreeMap<_, _> = all.into_iter().map(|(own, _)| own).enumerate().collect();
        if commits(&ranks).any(|commit| commit.world_size > Some(size)) {
            let others = match collective.rank() {
                Some(0) => beyond(&leased.root, size),
                _ => Ok(Vec::new()),
            };
            ranks.extend(collective.share("the other ranks", others)?.concat());
        }

        let is_other = |commit: &Commit| commit.world_size != Some(size);
        let is_here = |commit: &Commit| {
            (commit.world_size).is_some_and(|size| ranks.range(..size).count() == size)
        };
        let mut whole = complete(&ranks);
        whole.retain(is_here);
        let Some(best) = whole.first() else {
            return Ok(Self::default());
        };
        // A rank that is elsewhere, or has lost its disk, must not pass for a kill in a reshard.
        let lacks_a_rank = |later: &Commit| {
            let is_there = |own: &Holding| own.commits.iter().any(|c| c == later || c == best);
            (0..later.world_size.unwrap_or(0)).any(|rank| !ranks.get(&rank).is_some_and(is_there))
        };
        let has_moved_on = |own: &Holding| {
            let is_later = |c: &&Commit| c.cursor > best.cursor && own.agreed >= Some(c.cursor);
            own.commits.iter().filter(is_later).any(lacks_a_rank)
        };
        if (ranks.range(..best.world_size.unwrap_or(0))).any(|(_, own)| has_moved_on(own)) {
            return Ok(Self::default());
        }
        let reshards = is_other(best) && mirrored <= Some(best.cursor);
        if reshards && !may_reshard {
            // Every rank comes to this same error.
            collective.end();
            let [stored, own] = [best.world_size, Some(size)].map(|n| Some(n?.to_string()));
            let folder = leased.root.path.parent().unwrap_or(&leased.root.path);
            return Err(Error::Mismatch {
                differences: vec![Difference::new(WORLD_SIZE, stored, own)],
                advice: format!(
                    "resume {} with the number of ranks that it had{RESHARD_HINT}",
                    folder.display()
                ),
            });
        }
        let others = commits(&ranks).filter(|c| is_other(c) && !whole.contains(c));
        let incomplete = others.map(|commit| (commit.cursor, commit.attempt.clone()));
        let to_reshard = whole.iter().take_while(|c| reshards && is_other(c));
        Ok(Self {
            newest: leased.found.cursors().next().max(Some(best.cursor)),
            incomplete: incomplete.collect(),
            to_reshard: to_reshard.cloned().collect(),
        })
    }
}

fn commits(ranks: &BTreeMap<usize, Holding>) -> impl Iterator<Item = &Commit> {
    ranks.values().flat_map(|own| &own.commits)
}

/// What the roots beside this one hold, from that of rank `size` on.
fn beyond(own: &Root, size: usize) -> Result<Vec<(usize, Holding)>> {
    let others = rank_roots(&own.parent()?)?.into_iter();
    let read = |(rank, root)| Ok((rank, Holding::of(&History::open_serial(root)?)?));
    others.filter(|(rank, _)| *rank >= size).map(read).collect()
}
