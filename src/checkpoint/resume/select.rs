//! Finding the generation to resume, in the root, in its mirror, and on every rank.

use std::collections::BTreeSet;

use super::open::Links;
use crate::checkpoint::identity::compatibility::{Accepted, Admission};
use crate::checkpoint::ranks::collective::Party;
use crate::events::{self, Event};
use crate::mirror::{Choices, Held, Recovery};
use crate::store::{Accept, Current, Found, History, Root, Whole, Writer, rank_name};
use crate::{Damage, Result};

/// A generation's cursor and attempt.
type Id = (u64, String);
/// The cursors of damaged generations, and what is wrong with each.
type PassedOver = Vec<(u64, Vec<Damage>)>;

/// Leaves the writer ready to begin. Beyond adding objects that were missing or damaged, it
/// changes nothing in the root.
pub(crate) fn search(
    writer: &mut Writer,
    Links { party, mirror }: &mut Links,
    admission: &mut Admission,
    record: impl Fn(Event),
) -> Result<Option<(Found, Accepted)>> {
    let (root, mut accepted) = (admission.root, None);
    if party.0.is_none() && mirror.is_none() {
        let found = writer.resume(&mut |manifest, job| {
            accepted = Some(admission.accept(&root.path, manifest, job)?);
            Ok(())
        })?;
        return Ok(found.zip(accepted));
    }

    let mut recovery = Recovery::new(writer, mirror.as_mut());
    // On every rank first: another job must not even hold the mirror up.
    party.confirm("the identity", check_both(&mut recovery, admission))?;
    let place = recovery
        .mirror()
        .map(|m| m.address().as_path())
        .unwrap_or_default();
    let reserved =
        recovery.reserve(&mut |manifest, job| admission.check_job(&place, manifest, job));
    let offer = |choices: &Choices| {
        (
            Vec::from_iter(choices.candidates.iter().map(Held::id)),
            choices.has_agreed(),
        )
    };
    let (choices, offers) = party.report(
        "the generations",
        reserved.and_then(|()| recovery.choices()),
        offer,
    )?;

    let common = in_common(&choices, offers.iter().map(|(ids, _)| &ids[..]));
    let (whole, mut passed_over) =
        first_whole(party, &mut recovery, &common, &mut |manifest, job| {
            accepted = Some(admission.accept(&root.path, manifest, job)?);
            Ok(())
        })?;
    let chosen = whole.as_ref().map(|whole| whole.generation.listed);
    let cursor = chosen.map_or(0, |listed| listed.cursor);
    // With a damaged manifest a rank had no attempt to offer. It still says what is wrong.
    let is_nameless = |held: &&Held| party.0.is_some() && held.attempt.is_empty();
    for Held { listed, .. } in choices.candidates.iter().filter(is_nameless) {
        if listed.cursor > cursor
            && let Ok(Err(damage)) = recovery.verify(*listed, &mut |_, _| Ok(()))
        {
            passed_over.push((listed.cursor, damage));
        }
    }
    if chosen.is_none() {
        refuse_fresh_start(party, &recovery, &passed_over, &offers)?;
    }

    if let (objects @ 1.., bytes) = recovery.fetched {
        let healed = chosen.is_some_and(|chosen| writer.listing().generations.contains(&chosen));
        let why = if healed {
            ", in place of damaged ones"
        } else {
            ""
        };
        let what = if objects == 1 { "object" } else { "objects" };
        let message = format!("fetched {objects} {what} from {}{why}", place.display());
        let event = Event::new("checkpoint_fetched", cursor, message).warn_if(healed);
        record(event.with("objects", objects).with("bytes", bytes));
    }
    recovery.settle(&choices, chosen);
    let listing = choices.listing(chosen.as_slice());
    warn_of_losses(&choices, &listing, cursor, party.0.is_some());
    writer.adopt(listing, whole.as_ref().map(|w| w.generation.clone()));
    Ok(whole
        .map(|whole| Found { whole, passed_over })
        .zip(accepted))
}

/// The first of these generations that is whole on every rank, and this rank's damage before it.
fn first_whole(
    party: &mut Party,
    recovery: &mut Recovery,
    common: &[Held],
    accept: Accept,
) -> Result<(Option<Whole>, PassedOver)> {
    let mut passed_over = Vec::new();
    for Held { listed, .. } in common {
        let place = format!("verifying {}", listed.cursor);
        match party.report(&place, recovery.verify(*listed, accept), Result::is_ok)? {
            (Ok(whole), all) if !all.contains(&false) => return Ok((Some(whole), passed_over)),
            (Ok(_), _) => {}
            (Err(damage), _) => passed_over.push((listed.cursor, damage)),
        }
    }
    Ok((None, passed_over))
}

/// Refuses a root or a mirror of another job, and devices other than those of the one that leads.
fn check_both(recovery: &mut Recovery, admission: &mut Admission) -> Result<()> {
    let root = admission.root;
    let local = recovery.local_job()?;
    if let Some((manifest, job)) = &local {
        admission.check_job(&root.path, manifest, job)?;
    }
    let place = recovery
        .mirror()
        .map(|m| m.address().as_path())
        .unwrap_or_default();
    let mut mirrored = None;
    recovery.look(&mut |manifest, job| {
        mirrored = Some((manifest.clone(), job.to_vec()));
        admission.check_job(&place, manifest, job)
    })?;
    let leader = if recovery.choices()?.mirror_leads() {
        mirrored
    } else {
        local
    };
    leader.map_or(Ok(()), |(manifest, job)| {
        admission.accept(&root.path, &manifest, &job).map(drop)
    })
}

/// This rank's candidates that every rank has, in an order that is the same on all.
fn in_common<'a>(choices: &Choices, offers: impl ExactSizeIterator<Item = &'a [Id]>) -> Vec<Held> {
    let mut common = choices.candidates.clone();
    if offers.len() > 1 {
        for ids in offers.map(BTreeSet::from_iter) {
            common.retain(|held| ids.contains(&held.id()));
        }
        common.sort_by_key(|held| std::cmp::Reverse(held.id()));
        common.dedup_by_key(|held| held.id());
    }
    common
}

/// With nothing to resume: fails unless the run may start at 0.
fn refuse_fresh_start(
    party: &mut Party,
    recovery: &Recovery,
    passed_over: &[(u64, Vec<Damage>)],
    offers: &[(Vec<Id>, bool)],
) -> Result<()> {
    if party.0.is_some() && !offers.iter().any(|(_, agreed)| *agreed) {
        return party.confirm("the other roots", refuse_strays(recovery.root()));
    }
    party.confirm("the damage", recovery.refuse_damage(passed_over))?;
    if party.0.is_none() {
        return Ok(());
    }
    let describe = |(rank, (ids, _)): (usize, &(Vec<Id>, bool))| {
        let cursors: Vec<_> = ids
            .iter()
            .take(3)
            .map(|(cursor, _)| cursor.to_string())
            .collect();
        let problem = match cursors.is_empty() {
            true => "holds no generation, though the ranks had agreed on one".into(),
            false => format!(
                "holds {}, none of which every rank has from one attempt",
                cursors.join(", ")
            ),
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
    party.0.iter_mut().for_each(|ranks| ranks.part());
    Err(recovery.root().parent()?.corrupt(damage))
}

/// Fails if a root beside this rank's records an agreed generation, which none of the ranks does.
/// Machines with disks of their own have then come back under other ranks.
fn refuse_strays(own: &Root) -> Result<()> {
    let folder = own.parent()?;
    for (rank, root) in folder.ranks()? {
        if History::open(root)?.has_agreed() {
            let problem = "holds an agreed generation, but that rank now runs elsewhere; give each \
                           machine its earlier ranks, or move the ranks' folders";
            return Err(folder.corrupt(vec![Damage::new(rank_name(rank), problem)]));
        }
    }
    Ok(())
}

/// Names the whole generations that going on from `cursor` gives up.
fn warn_of_losses(choices: &Choices, listing: &Current, cursor: u64, in_group: bool) {
    let mut here = choices.lost_here(listing);
    // The same step from another attempt is no loss.
    here.retain(|lost| *lost != cursor);
    let mut agreed = listing.agreed.clone();
    agreed.retain(|agreed| in_group && *agreed > cursor);
    for (lost, why) in [
        (&here[..], "the mirror was rewound since"),
        (
            choices.lost_there(),
            "the mirror has them, but this root was rewound since",
        ),
        (&agreed, "not every rank holds them whole any more"),
    ] {
        if !lost.is_empty() {
            let lost = events::list(lost);
            events::warn(&format!(
                "resuming after {cursor} steps, and giving up the generations after {lost}: {why}"
            ));
        }
    }
}
