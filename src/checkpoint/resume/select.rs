//! Finding the generation to resume, in the root, in its mirror, and on every rank.
//!
//! It is one algorithm. A run alone is a group of one, and a missing mirror is an empty one.

use std::cell::RefCell;
use std::sync::Arc;

use super::reshard::OldLayout;
use crate::checkpoint::config::options::Verify;
use crate::checkpoint::fork;
use crate::checkpoint::identity::compatibility::{Accepted, Compatibility};
use crate::checkpoint::identity::job::{Notes, allocate_parts};
use crate::checkpoint::ranks::candidates::Candidates;
use crate::checkpoint::ranks::collective::Collective;
use crate::devices::Placement;
use crate::mirror::{Choices, Recovery};
use crate::store::{
    Allocate, Continuation, Current, Journal, LateCheck, LeasedRoot, Loaded, Manifest, PassedOver,
    Wishes, first_whole, split_damage,
};
use crate::{Error, Result, events};

/// Where a run goes on.
pub(super) struct Selection {
    /// What the root is to list.
    pub(super) listing: Current,
    /// `None` to start at 0.
    pub(super) found: Option<(Found, Accepted)>,
    pub(super) passed_over: PassedOver,
}

pub(super) enum Found {
    Own(Loaded),
    OtherLayout(OldLayout),
}

/// Beyond adding objects that were missing or damaged, it changes nothing in the root.
pub(super) fn select(
    mut recovery: Recovery,
    collective: &mut Collective,
    compatibility: &mut Compatibility,
    journal: &Arc<Journal>,
) -> Result<Selection> {
    let (root, place) = (compatibility.root, recovery.place());
    // On every rank first: another job must not even hold the mirror up.
    collective.confirm(
        "the identity",
        refuse_other_job(&mut recovery, compatibility),
    )?;
    let reserved =
        recovery.reserve(&mut |manifest, job| compatibility.check_job(&place, manifest, job));
    let choices = reserved.map(|()| recovery.choices());
    if !compatibility.layouts.to_reshard.is_empty() {
        let choices = collective.confirm("the mirror's job", choices)?;
        return select_other_layout(recovery, &choices, collective, compatibility);
    }
    let incomplete = &compatibility.layouts.incomplete;
    let (choices, candidates) = Candidates::exchange(collective, &recovery, choices, incomplete)?;

    // That of the generation being read, which is accepted before its state is allocated.
    let placement = &RefCell::new(Placement::default());
    let allocate = compatibility.config.allocator.clone().map(|allocator| {
        move |parts: &Continuation| allocate_parts(parts, &*allocator.0, &placement.borrow())
    });
    let is_lazy = compatibility.config.verify == Verify::Lazy && !LateCheck::has_failed_in(root);
    let lazily = is_lazy.then(|| recovery.lazily(journal.clone()));
    let wishes = Wishes {
        allocate: allocate.as_ref().map(|allocate| allocate as Allocate),
        lazily: lazily.as_ref(),
    };
    let mut accepted = None;
    let (loaded, mut passed_over) = first_whole(&candidates.common, |listed| {
        let accept = &mut |manifest: &Manifest, job: &[u8]| {
            let found = accepted.insert(compatibility.accept(&root.path, manifest, job)?);
            placement.replace(found.placement.clone());
            Ok(())
        };
        let own = recovery.load(listed, accept, wishes);
        let place = format!("verifying {}", listed.cursor);
        let (own, all) = collective.report(&place, own, Result::is_ok)?;
        // Another rank's damage is for that rank to report.
        Ok(own.and_then(|loaded| (!all.contains(&false)).then_some(loaded).ok_or(Vec::new())))
    })?;
    passed_over.retain(|(_, damage)| !damage.is_empty());
    let chosen = loaded.as_ref().map(|loaded| loaded.generation.listed);
    let cursor = chosen.map_or(0, |listed| listed.cursor);
    for &listed in candidates.unnamed.iter().filter(|l| l.cursor > cursor) {
        if let Ok(Err(damage)) = recovery.verify(listed) {
            passed_over.push((listed.cursor, damage));
        }
    }
    if chosen.is_none() {
        let refusal = candidates.refuse_fresh_start(collective, root, &passed_over);
        refusal.map_err(|error| with_rescue(error, recovery.leased(), collective))?;
    }

    if let Some(event) = recovery.fetched_event(chosen) {
        journal.record(&event);
    }
    recovery.settle(&choices, chosen);
    let listing = choices.listing(chosen.as_slice());
    warn_of_losses(
        &choices,
        &listing,
        cursor,
        &candidates.agreed_beyond(&listing, cursor),
    );
    Ok(Selection {
        listing,
        found: loaded.map(Found::Own).zip(accepted),
        passed_over,
    })
}

fn select_other_layout(
    mut recovery: Recovery,
    choices: &Choices,
    collective: &mut Collective,
    compatibility: &mut Compatibility,
) -> Result<Selection> {
    let (old, accepted, passed_over) =
        OldLayout::select(recovery.leased(), collective, compatibility)?;
    let own = old.head.as_ref().map(|head| head.listed);
    recovery.settle(choices, own);
    let mut listing = choices.listing(own.as_slice());
    let given_up = listing.agreed.iter().copied().filter(|c| *c > old.cursor);
    warn_of_losses(choices, &listing, old.cursor, &given_up.collect::<Vec<_>>());
    if own.is_some() {
        // So that it stays until the new ranks have agreed on their own.
        listing.agree_on(old.cursor);
    }
    Ok(Selection {
        listing,
        found: Some((Found::OtherLayout(old), accepted)),
        passed_over,
    })
}

/// Adds to the damage of all the root's generations the fork that saves the steps before it.
fn with_rescue(mut error: Error, leased: &LeasedRoot, collective: &Collective) -> Error {
    if let Error::Corrupt {
        root,
        damage,
        advice,
    } = &mut error
        && **root == *leased.root.path
        && let Ok(history) = leased.history()
    {
        let folder = collective.rank().and(root.parent()).unwrap_or(root);
        let restore = || "restore those files from a copy, or start in a new root".into();
        *advice = Some(fork::rescue(&history, folder, damage).unwrap_or_else(restore));
    }
    error
}

/// Refuses a root or a mirror of another job, and devices other than those of the one that leads.
fn refuse_other_job(recovery: &mut Recovery, compatibility: &mut Compatibility) -> Result<()> {
    let (root, place) = (compatibility.root, recovery.place());
    // Damage is left for the search, which can fall back.
    let accept = |compatibility: &mut Compatibility, (manifest, job): &(Manifest, Vec<u8>)| {
        let checked = match compatibility.is_other_layout(&root.path, manifest) {
            true => compatibility.check_job(&root.path, manifest, job),
            false => compatibility.accept(&root.path, manifest, job).map(drop),
        };
        split_damage(checked).map(drop)
    };
    let local = recovery.local_job()?;
    compatibility.own = local.as_ref().and_then(|(manifest, _)| Notes::of(manifest));
    if let Some(own @ (manifest, job)) = &local
        && compatibility.check_job(&root.path, manifest, job).is_err()
    {
        // This error names the devices that differ, too.
        accept(compatibility, own)?;
    }
    let mut mirrored = None;
    recovery.look(&mut |manifest, job| {
        mirrored = Some((manifest.clone(), job.to_vec()));
        compatibility.check_job(&place, manifest, job)
    })?;
    let leader = if recovery.choices().mirror_leads() {
        mirrored
    } else {
        local
    };
    leader.map_or(Ok(()), |leader| accept(compatibility, &leader))
}

/// Names the whole generations that going on from `cursor` gives up.
fn warn_of_losses(choices: &Choices, listing: &Current, cursor: u64, agreed: &[u64]) {
    let mut here = choices.lost_here(listing);
    // The same step from another attempt is no loss.
    here.retain(|lost| *lost != cursor);
    for (lost, why) in [
        (&here[..], "the mirror was rewound since"),
        (
            choices.lost_there(),
            "the mirror has them, but this root was rewound since",
        ),
        (agreed, "some rank has lost them, or its copy is damaged"),
    ] {
        if !lost.is_empty() {
            let lost = events::list(lost);
            events::warn(&format!(
                "resuming after {cursor} steps, and giving up the checkpoints after {lost}: {why}"
            ));
        }
    }
}
