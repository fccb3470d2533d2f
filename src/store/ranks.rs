//! A folder that holds one root for each rank of a group.

use std::path::Path;

use super::read::classify::inspect;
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

impl Root {
    /// Whether it lists a generation. It changes nothing.
    pub(crate) fn has_generations(&self) -> Result<bool> {
        Ok(inspect(self)?.is_some_and(|current| !current.generations.is_empty()))
    }

    /// The root of a rank in this folder, or this one for a run alone. A folder that holds a run of
    /// the other kind is refused, or the new run would start at 0 beside it.
    pub(crate) fn member(&self, rank: Option<usize>) -> Result<Self> {
        let is_other = match rank {
            Some(_) => match self.has_generations() {
                Err(Error::Foreign { .. }) => false,
                other => other?,
            },
            None => (self.ranks()?.iter()).any(|(_, root)| root.has_generations().unwrap_or(true)),
        };
        match rank {
            _ if is_other => Err(other_layout(&self.path, rank.is_none())),
            Some(rank) => Self::new(&self.join(&rank_name(rank)), self.env()),
            None => Ok(self.clone()),
        }
    }

    /// The ranks' roots in this folder, in order. There is none if it holds a run of its own.
    pub(crate) fn ranks(&self) -> Result<Vec<(usize, Self)>> {
        if !inspect(self).is_ok_and(|own| own.is_none_or(|own| own.generations.is_empty())) {
            return Ok(Vec::new());
        }
        let entries = optional(self.disk.list(&self.path)).at("list", &self.path)?;
        let names = entries.into_iter().flatten();
        let mut ranks = Vec::new();
        for rank in names.filter_map(|(name, _)| rank_of(name.to_str()?)) {
            let root = Self::new(&self.join(&rank_name(rank)), self.env())?;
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

    /// The folder that a rank's root lies in.
    pub(crate) fn parent(&self) -> Result<Self> {
        Self::new(self.path.parent().unwrap_or(&self.path), self.env())
    }

    /// The ranks' roots, or else this one.
    pub(crate) fn members(&self) -> Result<Vec<Self>> {
        let ranks = self.ranks()?;
        Ok(match ranks.is_empty() {
            true => vec![self.clone()],
            false => ranks.into_iter().map(|(_, root)| root).collect(),
        })
    }

    /// The error for a call that needs one root, if this folder holds those of ranks.
    pub(crate) fn of_ranks(&self) -> Option<Error> {
        let (_, first) = self.ranks().ok()?.into_iter().next()?;
        Some(Error::not_found(format!(
            "{} holds a root for each rank; name one of them, such as {}",
            self.path.display(),
            first.path.display()
        )))
    }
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
            "resume {} as it was started, or use another place",
            place.display()
        ),
    }
}
