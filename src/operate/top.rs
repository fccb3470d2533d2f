//! One moment of a live run.

use std::path::Path;

use serde::Serialize;

use super::log::numbers::Found;
use super::log::{self, JOURNAL_BYTES, LoggedEvent, Series};
use super::root_at;
use super::status::{State, Status, pulse, status};
use crate::Result;
use crate::store::{rank_roots, say_watched};
use crate::usage::Reading;
use crate::workers::Report;

const COMMITS: usize = 50;

/// What [`top`] found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Top {
    /// Where the run stands.
    #[serde(flatten)]
    pub status: Status,
    /// The latest commits, newest first.
    pub commits: Vec<LoggedEvent>,
    /// The workers on the run's board. The loop's own is the first.
    pub workers: Vec<Report>,
    /// The last five minutes of usage, oldest first. The run gives them from a quarter of a
    /// second after the first call on.
    pub readings: Vec<Reading>,
    /// What the finished steps logged, by name.
    pub numbers: Vec<Series>,
}

/// Looks at a run, on this host or another, and makes it sample at its fastest for the next 5 s.
/// That needs the right to write to the root. Of a group, all but the status and the numbers is its
/// first rank's.
///
/// # Errors
///
/// [`Corrupt`](crate::Error::Corrupt) if `CURRENT` is damaged, and
/// [those of any root](crate::operate#errors).
pub fn top(root: impl AsRef<Path>) -> Result<Top> {
    let top = top_without_numbers(root.as_ref())?;
    let numbers = Series::all(&Found::in_root(&root_at(root.as_ref())?)?.numbers);
    Ok(Top { numbers, ..top })
}

/// The rest takes the same short time, however long the run is.
pub(crate) fn top_without_numbers(root: &Path) -> Result<Top> {
    let mut root = root_at(root)?;
    let status = status(&root.path)?;
    if let Some((_, first)) = rank_roots(&root)?.into_iter().next() {
        root = first;
    }
    let is_live = status.state == State::Running;
    if is_live {
        (root.attempts()?.iter()).for_each(|attempt| say_watched(&root, attempt));
    }
    let pulse = pulse(&root)?.filter(|_| is_live).unwrap_or_default();
    let events = log::events(&root, JOURNAL_BYTES)?.into_iter().rev();
    let commits = events.filter(|event| event.event == "checkpoint_committed");
    Ok(Top {
        status,
        commits: commits.take(COMMITS).collect(),
        workers: pulse.workers,
        readings: pulse.readings,
        numbers: Vec::new(),
    })
}
