//! A folder that holds one root for each rank of a group.

use std::path::Path;

use super::read::classify::{has_generations, inspect};
use super::root::Root;
use crate::error::IoContext;
use crate::sys::disk::optional;
use crate::{Difference, Error, Result};

/// The name of a rank's root, in a folder and in a mirror.
pub(crate) fn rank_name(rank: usize) -> String {
    format!("rank-{rank}")
}

/// The rank whose root has exactly this name.
pub(crate) fn rank_of(name: &str) -> Option<usize> {
    let rank = name.strip_prefix("rank-")?.parse().ok()?;
    (rank_name(rank) == name).then_some(rank)
}

/// The root of a rank in this folder, or this one for a run alone. A folder that holds a run of
/// the other kind is refused, or the new run would start at 0 beside it.
pub(crate) fn member_root(root: &Root, rank: Option<usize>) -> Result<Root> {
    let is_other = match rank {
        Some(_) => match has_generations(root) {
            Err(Error::Foreign { .. }) => false,
            other => other?,
        },
        None => (rank_roots(root)?.iter()).any(|(_, root)| has_generations(root).unwrap_or(true)),
    };
    match rank {
        _ if is_other => Err(other_layout(&root.path, rank.is_none())),
        Some(rank) => Root::new(&root.join(&rank_name(rank)), root.env()),
        None => Ok(root.clone()),
    }
}

/// The ranks' roots in this folder, in order. There is none if it holds a run of its own.
pub(crate) fn rank_roots(root: &Root) -> Result<Vec<(usize, Root)>> {
    if !inspect(root).is_ok_and(|own| own.is_none_or(|own| own.generations.is_empty())) {
        return Ok(Vec::new());
    }
    let entries = optional(root.disk.list(&root.path)).at("list", &root.path)?;
    let names = entries.into_iter().flatten();
    let mut ranks = Vec::new();
    for rank in names.filter_map(|(name, _)| rank_of(name.to_str()?)) {
        let root = Root::new(&root.join(&rank_name(rank)), root.env())?;
        // One that has lost its `CURRENT` still counts, and another tool's folder does not.
        let is_root = match inspect(&root) {
            Ok(current) => current.is_some(),
            Err(error) => !matches!(error, Error::Foreign { .. }),
        };
        ranks.extend(is_root.then_some((rank, root)));
    }
    ranks.sort_by_key(|(rank, _)| *rank);
    Ok(ranks)
}

/// The ranks' roots, or else this one.
pub(crate) fn member_roots(root: &Root) -> Result<Vec<Root>> {
    let ranks = rank_roots(root)?;
    Ok(match ranks.is_empty() {
        true => vec![root.clone()],
        false => ranks.into_iter().map(|(_, root)| root).collect(),
    })
}

/// The error for a call that needs one root, if this folder holds those of ranks.
pub(crate) fn refusal_of_ranks(root: &Root) -> Option<Error> {
    let (_, first) = rank_roots(root).ok()?.into_iter().next()?;
    Some(Error::not_found(format!(
        "{} holds a root for each rank; name one of them, such as {}",
        root.path.display(),
        first.path.display()
    )))
}

/// The error for a run alone at the place of a group, or for a group at that of a run alone.
pub(crate) fn other_layout(place: &Path, stored_has_ranks: bool) -> Error {
    let text = |has_ranks| {
        Some(
            if has_ranks {
                "a group of ranks"
            } else {
                "no group"
            }
            .into(),
        )
    };
    Error::Mismatch {
        differences: vec![Difference::new(
            "group",
            text(stored_has_ranks),
            text(!stored_has_ranks),
        )],
        advice: format!(
            "resume {} as it was started, with or without a group of ranks, or use another place",
            place.display()
        ),
    }
}

/// The error for a path at which no run has ever started.
pub(super) fn no_root(root: &Root) -> Error {
    let absent = || {
        let why = match root.disk.resolve(&root.path) {
            Ok(_) => "no job has saved anything there",
            Err(_) => "it does not exist",
        };
        Error::not_found(format!(
            "{} is not a stepkeep root: {why}; give the folder that the job saves its checkpoints in",
            root.path.display()
        ))
    };
    refusal_of_ranks(root).unwrap_or_else(absent)
}
