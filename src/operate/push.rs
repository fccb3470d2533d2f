//! Copying a root to a mirror.

use std::path::Path;

use super::copy::{Copied, CopyOptions, note, same_job};
use super::root_at;
use crate::events::Event;
use crate::mirror::{Choices, Mirror, Recovery, Store};
use crate::store::{History, LeasedRoot, Root, outline, republish};
use crate::{Error, Result};

/// Verifies a root, and uploads what the mirror at `url` lacks of its generations. For a group it
/// pushes each rank that is there.
///
/// It takes the lease, and unless there is nothing to upload it fences the mirror's writer. A
/// mirror that is ahead, or holds another job, is refused untouched.
///
/// # Errors
///
/// [`Error::Busy`] while a run has the root, [`Error::NotFound`] if it holds no checkpoint,
/// [`Error::Corrupt`] if its newest generation is damaged, [`Error::Mismatch`] if the mirror holds
/// another job, [`Error::Invalid`] if the mirror is ahead, and [`Error::Storage`] if the disk or
/// the mirror refuses.
pub fn push(root: impl AsRef<Path>, url: &str, options: CopyOptions) -> Result<Option<Copied>> {
    let root = root_at(root.as_ref())?;
    push_to(&root, &options.connect(url, &root)?, options)
}

pub(crate) fn push_to(
    root: &Root,
    store: &Store,
    mut options: CopyOptions,
) -> Result<Option<Copied>> {
    let ranks = super::group::ranks_in_use(root)?;
    let mut roots: Vec<_> = ranks
        .iter()
        .map(|(rank, root)| (Some(*rank), root))
        .collect();
    roots.extend(ranks.is_empty().then_some((None, root)));
    let pushed = roots
        .into_iter()
        .map(|(rank, root)| push_one(root, store, rank, &mut options));
    let pushed: Option<Vec<_>> = pushed.collect::<Result<_>>()?;
    Ok(pushed.map(|pushed| Copied::of(&pushed, ranks.iter().map(|(rank, _)| *rank).collect())))
}

fn push_one(
    root: &Root,
    store: &Store,
    rank: Option<usize>,
    options: &mut CopyOptions,
) -> Result<Option<(u64, u64)>> {
    History::open_existing(root.clone())?;
    let leased = LeasedRoot::open_unless_locked(root)?;
    let mut mirror = Mirror::open_for(store, rank)?;
    let nothing = || Error::not_found(format!("{} holds no checkpoint yet", root.path.display()));
    let (local, mut verifier) = (&leased.found, leased.verifier());
    // Never an older one: the mirror may have the only whole copy of what is damaged here.
    let newest = *local.generations.first().ok_or_else(nothing)?;
    let head = leased.explain(verifier.verify(newest))?;
    republish(&leased, local.clone(), &head)?;

    let mut check = same_job(root, Recovery::new(&leased, None).local_job()?, &mirror);
    mirror.look(&mut check)?;
    mirror.sweep()?;
    let choices = choices_unless_ahead(&Recovery::new(&leased, Some(&mut mirror)))?;
    if !options.allows(choices.lost_there()) {
        return Ok(None);
    }
    let has_all = local
        .generations
        .iter()
        .all(|l| outline(root, *l).is_ok_and(|g| mirror.has(&g)));
    let (cursor, mut bytes) = (head.listed.cursor, 0);
    if !has_all || mirror.cursor() != Some(cursor) || mirror.timeline() < local.timeline {
        mirror.probe()?;
        let mut recovery = Recovery::new(&leased, Some(&mut mirror));
        recovery.reserve(&mut check)?;
        let choices = choices_unless_ahead(&recovery)?;
        recovery.settle(&choices, Some(head.listed));
        mirror.claim()?;

        // What the other ranks' mirrors share stays, since they may not have been pushed.
        let mut agreed = local.agreed.clone();
        agreed.extend(
            mirror
                .agreed()
                .first()
                .filter(|old| !local.agreed.contains(old)),
        );
        mirror.agree(agreed);
        let cursors: Vec<_> = local.generations.iter().map(|l| l.cursor).collect();
        for &listed in &local.generations {
            let generation = outline(root, listed)?;
            if listed == head.listed || !mirror.has(&generation) {
                bytes += mirror.add(root, &generation, &cursors)?;
            }
        }
    }
    let event = Event::new(
        "checkpoint_mirror_pushed",
        cursor,
        format!("pushed {cursor} to {}", mirror.address()),
    );
    note(&leased, &mirror, event.with("bytes_uploaded", bytes));
    Ok(Some((cursor, bytes)))
}

fn choices_unless_ahead(recovery: &Recovery) -> Result<Choices> {
    let choices = recovery.choices();
    match recovery.mirror().filter(|_| choices.mirror_leads()) {
        None => Ok(choices),
        Some(mirror) => Err(Error::invalid(format!(
            "{} is at {} steps, and a resume would prefer it to {}; pull it, or push to another prefix",
            mirror.address(),
            mirror.cursor().unwrap_or(0),
            recovery.root().path.display()
        ))),
    }
}
