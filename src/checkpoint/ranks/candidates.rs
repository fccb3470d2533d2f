//! The generations that a resume may try: in a group, those that every rank has from one attempt.

use std::collections::BTreeSet;

use super::collective::Collective;
use crate::mirror::{Choices, Recovery};
use crate::store::{
    Current, History, Listed, PassedOver, Root, rank_name, rank_roots, refuse_damage,
};
use crate::{Damage, Result};

/// A generation's cursor and attempt.
type Id = (u64, String);

pub(crate) struct Candidates {
    /// Best first, in an order that is the same on all ranks.
    pub(crate) common: Vec<Listed>,
    /// This rank's generations that have no attempt to compare, since their manifests are damaged.
    pub(crate) unnamed: Vec<Listed>,
    /// Each rank's generations, and whether it records an agreed one. A run alone has none.
    offers: Vec<(Vec<Id>, bool)>,
}

impl Candidates {
    /// Fails on all ranks if one of them could not find its `choices`. Those that are `incomplete`
    /// are of another number of ranks, and left out.
    pub(crate) fn exchange(
        collective: &mut Collective,
        recovery: &Recovery,
        choices: Result<Choices>,
        incomplete: &BTreeSet<Id>,
    ) -> Result<(Choices, Self)> {
        if collective.rank().is_none() {
            let choices = choices?;
            let alone = Self {
                common: choices.candidates.clone(),
                unnamed: Vec::new(),
                offers: Vec::new(),
            };
            return Ok((choices, alone));
        }
        let own = choices.and_then(|choices| {
            let id = |&listed: &Listed| Ok(((listed.cursor, recovery.attempt_of(listed)?), listed));
            let ids: Result<Vec<(Id, _)>> = choices.candidates.iter().map(id).collect();
            Ok((choices, ids?))
        });
        let ((choices, mut own), offers) =
            collective.report("the generations", own, |(choices, own)| {
                (
                    own.iter().map(|(id, _)| id.clone()).collect::<Vec<_>>(),
                    choices.has_agreed(),
                )
            })?;
        let unnamed = own.iter().filter(|((_, attempt), _)| attempt.is_empty());
        let unnamed = unnamed.map(|(_, listed)| *listed).collect();
        own.retain(|(id, _)| !incomplete.contains(id));
        if offers.len() > 1 {
            for ids in offers.iter().map(|(ids, _)| BTreeSet::from_iter(ids)) {
                own.retain(|(id, _)| ids.contains(id));
            }
            own.sort_by(|(a, _), (b, _)| b.cmp(a));
            own.dedup_by(|(a, _), (b, _)| a == b);
        }
        let common = own.into_iter().map(|(_, listed)| listed).collect();
        Ok((
            choices,
            Self {
                common,
                unnamed,
                offers,
            },
        ))
    }

    /// With nothing to resume: fails unless the run may start at 0.
    pub(crate) fn refuse_fresh_start(
        &self,
        collective: &mut Collective,
        root: &Root,
        passed_over: &PassedOver,
    ) -> Result<()> {
        let offers = &self.offers;
        if offers.is_empty() {
            return refuse_damage(root, passed_over);
        }
        if !offers.iter().any(|(_, agreed)| *agreed) {
            return collective.confirm("the other roots", refuse_strays(root));
        }
        collective.confirm("the damage", refuse_damage(root, passed_over))?;
        let describe = |(rank, (ids, _)): (usize, &(Vec<Id>, bool))| {
            let cursors: Vec<_> = ids
                .iter()
                .take(3)
                .map(|(cursor, _)| cursor.to_string())
                .collect();
            let problem = match cursors.is_empty() {
                true => "holds no checkpoint, though all ranks had saved one".into(),
                false => format!("has checkpoints after steps {}", cursors.join(", ")),
            };
            Damage::new(rank_name(rank), problem)
        };
        let (empty, others): (Vec<_>, Vec<_>) = offers
            .iter()
            .enumerate()
            .partition(|(_, (ids, _))| ids.is_empty());
        let named = if empty.is_empty() { others } else { empty };
        let damage = named.into_iter().map(describe).collect();
        // Every rank comes to this same error.
        collective.end();
        let advice = "no checkpoint is common to all ranks (it must be of one step, and saved by one \
                      attempt); restore the ranks' folders from a mirror or a copy, or start in a \
                      new root";
        Err(root.parent()?.corrupt(damage).advising(advice))
    }

    /// The cursors that the ranks had agreed on, and give up by going on from `cursor`.
    pub(crate) fn agreed_beyond(&self, listing: &Current, cursor: u64) -> Vec<u64> {
        let agreed = listing.agreed.iter().filter(|_| !self.offers.is_empty());
        agreed.copied().filter(|agreed| *agreed > cursor).collect()
    }
}

/// Fails if a root beside this rank's records an agreed generation, which none of the ranks does.
/// Machines with disks of their own have then come back under other ranks.
fn refuse_strays(own: &Root) -> Result<()> {
    let folder = own.parent()?;
    for (rank, root) in rank_roots(&folder)? {
        if History::open(root)?.has_agreed() {
            let problem = "holds a checkpoint of the group, but that rank now runs elsewhere; give each \
                 machine its earlier ranks, or move the ranks' folders";
            return Err(folder.corrupt(vec![Damage::new(rank_name(rank), problem)]));
        }
    }
    Ok(())
}
