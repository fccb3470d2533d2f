//! A root's generations, and the events in its journal.

mod follow;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::follow::{Follower, follow};
use super::{group, read_manifests, root_at};
use crate::store::{History, Journal, Root};
use crate::usage::Summary;
use crate::{Error, Result, StopReason};

/// What [`log`] found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Log {
    /// Newest first.
    pub generations: Vec<Generation>,
    /// Oldest first. The journal is bounded, so the oldest may be gone.
    pub events: Vec<LoggedEvent>,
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

/// One line of the journal.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LoggedEvent {
    /// Its name, such as `checkpoint_committed`.
    pub event: String,
    /// When it happened, in milliseconds since 1970.
    pub time_ms: u64,
    /// The attempt that it belongs to.
    pub attempt: String,
    /// The cursor that it is about.
    pub cursor: usize,
    /// It in words.
    pub message: String,
    /// The rank whose journal it is from, if a group was read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    #[serde(flatten)]
    detail: serde_json::Map<String, serde_json::Value>,
}

impl LoggedEvent {
    /// A number in the event's detail, such as `bytes_written` or `blocked_s`.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.detail.get(name)?.as_f64()
    }

    /// For `checkpoint_step`, what the process tree used during the step before the cursor.
    pub fn usage(&self) -> Option<Summary> {
        self.detail("usage")
    }

    pub(super) fn detail<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.detail.get(name)?).ok()
    }

    pub(super) fn stop_reason(&self) -> Option<StopReason> {
        self.detail("reason")
            .filter(|_| self.event == "checkpoint_stopped")
    }

    /// Its name without `checkpoint_`.
    pub(crate) fn name(&self) -> &str {
        self.event.trim_start_matches("checkpoint_")
    }

    /// These come from another thread, so they may follow the event that ends an attempt.
    pub(super) fn is_from_monitor(&self) -> bool {
        let names = [
            "checkpoint_step",
            "checkpoint_memory_trend",
            "checkpoint_abandoned",
        ];
        names.contains(&&*self.event)
    }

    /// These come from another thread too, or from no attempt.
    pub(super) fn is_from_mirror(&self) -> bool {
        self.event.starts_with("checkpoint_mirror")
    }

    /// For a commit, the seconds that the latest steps before it took, oldest first.
    pub fn step_seconds(&self) -> Vec<f64> {
        let times = self
            .detail
            .get("steps_s")
            .and_then(|times| times.as_array());
        times
            .into_iter()
            .flatten()
            .filter_map(|time| time.as_f64())
            .collect()
    }
}

/// Reads a root's generations and its journal. Of a group it gives the generations that all ranks
/// hold, and the events of all by their time.
pub fn log(root: impl AsRef<Path>) -> Result<Log> {
    let root = root_at(root.as_ref())?;
    let ranks = root.ranks()?;
    let Some((_, first)) = ranks.first() else {
        return Ok(Log {
            generations: read_manifests(&root, generations)?,
            events: events(&root, u64::MAX)?,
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
    })
}

/// The events of several ranks by their time. Each rank's stay in the order of its journal.
pub(super) fn merge(journals: Vec<(usize, Vec<LoggedEvent>)>) -> Vec<LoggedEvent> {
    let mut timed = Vec::new();
    for (rank, events) in journals {
        let mut latest = 0;
        for mut event in events {
            (latest, event.rank) = (event.time_ms.max(latest), Some(rank));
            timed.push((latest, event));
        }
    }
    timed.sort_by_key(|(time, _)| *time);
    timed.into_iter().map(|(_, event)| event).collect()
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

/// The events in the journal's last `bytes`. Lines that a kill or a power cut tore are left out.
pub(super) fn events(root: &Root, bytes: u64) -> Result<Vec<LoggedEvent>> {
    let tail = Journal::tail(root, bytes)?;
    let lines = tail.split(|byte| *byte == b'\n');
    Ok(lines
        .filter_map(|line| serde_json::from_slice(line).ok())
        .collect())
}
