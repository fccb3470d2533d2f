//! Bringing a root up to its mirror.

use std::path::Path;

use super::copy::{Copied, CopyOptions, note, same_job};
use super::root_at;
use crate::events::{self, Event};
use crate::mirror::{Choices, Mirror, Recovery, Store};
use crate::store::{
    Accept, LeasedRoot, Listed, Root, Verified, member_root, refuse_damage, republish,
};
use crate::{Error, Result};

/// How often a pull starts again because the mirror's writer has moved on.
const TRIES: usize = 20;

/// Fetches and verifies the generations of the mirror at `url`, and heals damaged objects from it.
/// The root is created if need be, and ends where a resume with that mirror would begin. For a
/// group it pulls every rank.
///
/// It takes the root's lease, and never writes to the mirror.
///
/// # Errors
///
/// [`Error::Busy`] while a run has the root, [`Error::NotFound`] if the mirror holds no checkpoint,
/// [`Error::Mismatch`] if it holds another job, [`Error::Corrupt`] if no generation is whole, and
/// [`Error::Storage`] if the disk or the mirror refuses.
pub fn pull(root: impl AsRef<Path>, url: &str, options: CopyOptions) -> Result<Option<Copied>> {
    let root = root_at(root.as_ref())?;
    pull_from(&root, &options.connect(url, &root)?, options)
}

pub(crate) fn pull_from(
    root: &Root,
    store: &Store,
    mut options: CopyOptions,
) -> Result<Option<Copied>> {
    let whole = Mirror::open(store.clone())?;
    let ranks = whole.ranks().to_vec();
    let mut mirrors = vec![(None, whole)];
    for &rank in &ranks {
        mirrors.push((Some(rank), Mirror::open(store.of_rank(rank))?));
    }
    // Before any root is created.
    mirrors.retain(|(_, mirror)| mirror.cursor().is_some());
    if mirrors.is_empty() {
        return Err(Error::not_found(format!(
            "{} holds no checkpoint",
            store.address
        )));
    }
    let mut pulled = Vec::new();
    for (rank, mirror) in mirrors {
        let Some(one) = pull_one(&member_root(root, rank)?, mirror, &mut options)? else {
            return Ok(None);
        };
        pulled.push((rank, one));
    }
    // A mirror keeps the ranks that a reshard has left over.
    let in_use = super::group::ranks_in_use(root)?;
    pulled.retain(|(rank, _)| rank.is_none_or(|rank| in_use.iter().any(|(r, _)| *r == rank)));
    let (ranks, pulled): (Vec<_>, Vec<_>) = pulled.into_iter().unzip();
    Ok(Some(Copied::of(
        &pulled,
        ranks.into_iter().flatten().collect(),
    )))
}

fn pull_one(
    root: &Root,
    mut mirror: Mirror,
    options: &mut CopyOptions,
) -> Result<Option<(u64, u64)>> {
    let leased = LeasedRoot::open(&root.path, root.env())?;
    let own = Recovery::new(&leased, None).local_job()?;
    let check = &mut same_job(root, own, &mirror);
    let mut recovery = Recovery::new(&leased, Some(&mut mirror));
    recovery.look(check)?;

    let (mut tries, mut confirmed) = (0, Vec::new());
    let (choices, head, older) = loop {
        let choices = recovery.choices();
        let lost = choices.lost_here(&choices.listing(&choices.candidates));
        if !lost.iter().all(|cursor| confirmed.contains(cursor)) && !options.allows(&lost) {
            return Ok(None);
        }
        confirmed = lost;
        tries += 1;
        if let Some((head, older)) = fetch(&mut recovery, &choices, check, tries < TRIES)? {
            break (choices, head, older);
        }
    };
    let (cursor, bytes) = (head.listed.cursor, recovery.fetched.1);
    let mut listing = choices.listing(&[&[head.listed], &older[..]].concat());
    // Ranks upload only what they have agreed on.
    if mirror.cursor() == Some(cursor) && !mirror.agreed().is_empty() {
        listing.agree_on(cursor);
    }
    republish(&leased, listing, &head)?;
    let event = Event::new(
        "checkpoint_mirror_pulled",
        cursor,
        format!("pulled from {}", mirror.address()),
    );
    note(&leased, &mirror, event.with("bytes", bytes));
    Ok(Some((cursor, bytes)))
}

/// The best generation that is whole, and the older ones that are. `None` to start again.
fn fetch(
    recovery: &mut Recovery,
    choices: &Choices,
    check: Accept,
    may_start_again: bool,
) -> Result<Option<(Verified, Vec<Listed>)>> {
    let (mut head, mut older, mut passed_over) = (None, Vec::new(), Vec::new());
    for &listed in &choices.candidates {
        match recovery.verify(listed)? {
            Ok(verified) if head.is_none() => head = Some(verified),
            Ok(_) => older.push(listed),
            // What looks like damage may be a writer deleting what it has since replaced.
            Err(_) if may_start_again && recovery.look_again(check)? => {
                if head.is_none() {
                    return Ok(None);
                }
            }
            Err(damage) => passed_over.push((listed.cursor, damage)),
        }
    }
    let Some(head) = head else {
        refuse_damage(recovery.root(), &passed_over)?;
        return Err(Error::not_found(
            "the mirror was emptied while it was read; check that nothing else writes to it, and \
             pull again",
        ));
    };
    for (cursor, damage) in passed_over {
        let damage = events::list(&damage);
        events::warn(&format!(
            "the checkpoint after {cursor} steps is damaged: {damage}"
        ));
    }
    Ok(Some((head, older)))
}
