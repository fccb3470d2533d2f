//! Giving a root its `CURRENT` back.

use std::path::Path;

use serde::Serialize;

use super::root_at;
use crate::checkpoint::job::Notes;
use crate::events::Event;
use crate::store::{Journal, LeasedRoot, find_candidates, prepare_repair};
use crate::{Damage, Digest, Error, Result};

/// A generation that [`repair`] found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// How many steps it has finished.
    pub cursor: usize,
    /// The length of its plan.
    pub steps: Option<usize>,
    /// When it was written, in milliseconds since 1970.
    pub time_ms: u64,
    /// The digest of its manifest, which tells apart two at one cursor.
    pub manifest: Digest,
    /// The files that it lacks. Empty if it is whole.
    pub damage: Vec<Damage>,
}

/// What [`repair`] found and did.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// The whole generations, the most recent first.
    pub candidates: Vec<Candidate>,
    /// The others. What only they need goes, though a copy of the damaged files would save them.
    pub damaged: Vec<Candidate>,
    /// The one that is now the head, if any was picked.
    pub published: Option<Candidate>,
}

/// For a root whose `CURRENT` is lost or damaged: verifies every manifest in it, and publishes the
/// candidate whose position `pick` returns. Older ones are retained too, and later ones go.
///
/// `pick` is called under the lease, unless there is no candidate.
///
/// # Errors
///
/// [`Error::Invalid`] if `CURRENT` is whole or `pick` names no candidate, [`Error::NotFound`] if
/// the root has no generation, [`Error::Corrupt`] if none is whole, and [`Error::Busy`] while a run
/// has the root.
pub fn repair(
    root: impl AsRef<Path>,
    pick: impl FnOnce(&Repair) -> Option<usize>,
) -> Result<Repair> {
    let root = root_at(root.as_ref())?;
    let leased = LeasedRoot::open_damaged(&root)?;
    let all = find_candidates(&leased)?.into_iter();
    let (found, damaged): (Vec<_>, Vec<_>) = all.partition(|c| c.damage.is_empty());
    if found.is_empty() {
        let nothing = format!(
            "{} holds no checkpoint to repair it from; start in a new root",
            root.path.display()
        );
        let newest = damaged.into_iter().next();
        return Err(newest.map_or(Error::not_found(nothing), |c| root.corrupt(c.damage)));
    }
    let describe = |candidate: &crate::store::Candidate| Candidate {
        cursor: candidate.manifest.cursor as usize,
        steps: Notes::of(&candidate.manifest).map(|notes| notes.steps),
        time_ms: candidate.manifest.time_ms,
        manifest: candidate.digest(),
        damage: candidate.damage.clone(),
    };
    let [candidates, damaged] = [&found, &damaged].map(|all| all.iter().map(describe).collect());
    let repair = Repair {
        candidates,
        damaged,
        published: None,
    };
    let Some(picked) = pick(&repair) else {
        return Ok(repair);
    };
    let absent = || Error::invalid(format!("there is no candidate at position {picked}"));
    let published = repair.candidates.get(picked).cloned().ok_or_else(absent)?;
    prepare_repair(&leased, &found, picked)?.publish(&leased)?;
    let message = format!("repaired CURRENT, with {} as the head", published.cursor);
    let event = Event::new("checkpoint_repaired", published.cursor as u64, message);
    Journal::new(leased.workspace().clone()).record(&event);
    Ok(Repair {
        published: Some(published),
        ..repair
    })
}
