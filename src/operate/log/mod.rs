//! A root's generations, the events in its journal, and the numbers that its steps logged.

mod event;
mod follow;
pub(super) mod numbers;
mod series;

use std::path::Path;

use serde::Serialize;

pub use self::event::LoggedEvent;
use self::event::merge;
pub(super) use self::event::{JOURNAL_BYTES, events, parse};
pub use self::follow::{Follower, follow};
use self::numbers::Found;
pub use self::numbers::LoggedNumber;
pub use self::series::Series;
use super::{group, read_manifests, root_at};
use crate::store::{History, rank_roots};
use crate::{Error, Result};

/// What [`log`] found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Log {
    /// Newest first.
    pub generations: Vec<Generation>,
    /// Oldest first. The journal is bounded, so the oldest may be gone.
    pub events: Vec<LoggedEvent>,
    /// What the finished steps logged, earliest step first.
    pub numbers: Vec<LoggedNumber>,
}

/// A retained generation.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Generation {
    /// How many steps it has finished.
    pub cursor: usize,
    /// When it was written, in milliseconds since 1970. `None` if its manifest is damaged.
    pub time_ms: Option<u64>,
    /// The attempt that wrote it. `None` if its manifest is damaged.
    pub attempt: Option<String>,
}

/// Reads a root's generations and its journal. Of a group it gives the generations that all ranks
/// hold, the events of all by their time, and the numbers of all.
///
/// # Errors
///
/// [`Error::Corrupt`] if `CURRENT` is damaged, and [those of any root](crate::operate#errors).
pub fn log(root: impl AsRef<Path>) -> Result<Log> {
    let root = root_at(root.as_ref())?;
    let ranks = rank_roots(&root)?;
    let numbers = Found::in_root(&root)?.warning_of_damage();
    let Some((_, first)) = ranks.first() else {
        return Ok(Log {
            generations: read_manifests(&root, generations)?,
            events: events(&root, u64::MAX)?,
            numbers,
        });
    };
    let common = group::shared(&ranks)?.cursors;
    let mut generations = read_manifests(first, generations)?;
    generations.retain(|generation| common.contains(&generation.cursor));
    let journals = (ranks.iter()).map(|(rank, root)| Ok((*rank, events(root, u64::MAX)?)));
    let events = merge(journals.collect::<Result<_>>()?);
    Ok(Log {
        generations,
        events,
        numbers,
    })
}

fn generations(history: &History) -> Result<Vec<Generation>> {
    let describe = |cursor: u64| {
        let manifest = match history.manifest(cursor) {
            Err(Error::Corrupt { .. }) if !history.is_stale()? => None,
            other => Some(other?),
        };
        let (time_ms, attempt) = manifest.map(|m| (m.time_ms, m.attempt)).unzip();
        Ok(Generation {
            cursor: cursor as usize,
            time_ms,
            attempt,
        })
    };
    history.cursors().into_iter().rev().map(describe).collect()
}
