//! Which generations of a root and of its mirror a run may go on from, and which are given up.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::head::{Head, MirroredGeneration};
use crate::store::{Current, Listed, Rewound};

pub(crate) struct Choices {
    /// Best first. The mirror wins a tie, unless it has missed a rewind.
    pub(crate) candidates: Vec<Listed>,
    /// The root as it is.
    before: Current,
    /// Its timeline, its rewinds and its agreements together with the mirror's, and those of its
    /// generations that no rewind there has taken back.
    merged: Current,
    /// The mirror's generations that no rewind of the root has taken back, and the others.
    mirrored: Vec<MirroredGeneration>,
    taken_back: Vec<u64>,
}

/// The highest cursor that a side on `timeline` keeps, if it has missed any of these rewinds.
fn cut(rewinds: &[Rewound], timeline: u64) -> Option<u64> {
    let missed = rewinds.iter().filter(|rewind| rewind.timeline > timeline);
    missed.map(|rewind| rewind.to).min()
}

impl Choices {
    /// With no mirror, `head` is empty.
    pub(super) fn new(root: &Current, head: &Head) -> Self {
        let (of_root, of_mirror) = (
            cut(&head.rewinds, root.timeline),
            cut(&root.rewinds, head.timeline),
        );
        let stays = |cut: Option<u64>, listed: Listed| cut.is_none_or(|to| listed.cursor <= to);
        let mut local = root.generations.clone();
        local.retain(|listed| stays(of_root, *listed));
        let (mirrored, gone): (Vec<_>, Vec<_>) =
            (head.generations.iter().cloned()).partition(|entry| stays(of_mirror, entry.listed));

        let there: Vec<_> = mirrored.iter().map(|entry| entry.listed).collect();
        let mut candidates = match of_mirror {
            Some(_) => [&local[..], &there].concat(),
            None => [&there[..], &local].concat(),
        };
        candidates.sort_by_key(|listed| Reverse(listed.cursor));
        candidates.dedup();
        let rewinds = BTreeSet::from_iter(root.rewinds.iter().chain(&head.rewinds).copied());
        let merged = Current {
            version: root.version.max(head.version),
            timeline: root.timeline.max(head.timeline),
            rewinds: rewinds.into_iter().collect(),
            generations: local,
            agreed: (if root.agreed.is_empty() {
                &head.agreed
            } else {
                &root.agreed
            })
            .clone(),
            pinned: root.pinned.clone(),
        };
        Self {
            candidates,
            before: root.clone(),
            merged,
            mirrored,
            taken_back: gone.iter().map(|entry| entry.listed.cursor).collect(),
        }
    }

    /// Whether the best candidate is other than the root's newest generation.
    pub(crate) fn mirror_leads(&self) -> bool {
        self.candidates.first() != self.before.generations.first()
    }

    /// Whether the root or the mirror records a generation that all ranks held.
    pub(crate) fn has_agreed(&self) -> bool {
        !self.merged.agreed.is_empty()
    }

    /// What the root lists once it has these whole generations. They replace its own of the same cursors.
    pub(crate) fn listing(&self, whole: &[Listed]) -> Current {
        let mut generations = [whole, &self.merged.generations].concat();
        generations.sort_by_key(|listed| Reverse(listed.cursor));
        generations.dedup_by_key(|listed| listed.cursor);
        Current {
            generations,
            ..self.merged.clone()
        }
    }

    /// The cursors of the root's generations that `listing` lacks.
    pub(crate) fn lost_here(&self, listing: &Current) -> Vec<u64> {
        let lost = self
            .before
            .generations
            .iter()
            .filter(|own| !listing.generations.contains(own));
        lost.map(|listed| listed.cursor).collect()
    }

    /// The cursors of the mirror's generations that a rewind of the root has taken back.
    pub(crate) fn lost_there(&self) -> &[u64] {
        &self.taken_back
    }

    /// Makes a head go on from `chosen`, without the generations that were passed over or taken
    /// back.
    pub(super) fn settle(&self, head: &mut Head, chosen: Option<Listed>) {
        let stays = |entry: &&MirroredGeneration| {
            chosen.is_some_and(|c| entry.listed == c || entry.listed.cursor < c.cursor)
        };
        head.generations = self.mirrored.iter().filter(stays).cloned().collect();
        (head.timeline, head.rewinds) = (self.merged.timeline, self.merged.rewinds.clone());
    }
}
