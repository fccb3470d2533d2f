//! The lines of a journal, read back as events.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::store::{Journal, Root};
use crate::usage::Summary;
use crate::{Result, StopReason};

/// How much of a journal's end is read to tell where a run stands: the last few hundred commits.
pub(in crate::operate) const JOURNAL_BYTES: u64 = 256 << 10;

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

    pub(in crate::operate) fn detail<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.detail.get(name)?).ok()
    }

    pub(in crate::operate) fn stop_reason(&self) -> Option<StopReason> {
        self.detail("reason")
            .filter(|_| self.event == "checkpoint_stopped")
    }

    /// Its name without `checkpoint_`.
    pub(crate) fn name(&self) -> &str {
        self.event.trim_start_matches("checkpoint_")
    }

    /// These come from another thread, so they may follow the event that ends an attempt.
    pub(in crate::operate) fn is_from_monitor(&self) -> bool {
        let names = [
            "checkpoint_step",
            "checkpoint_memory_trend",
            "checkpoint_abandoned",
        ];
        names.contains(&&*self.event)
    }

    /// These come from another thread too, or from no attempt.
    pub(in crate::operate) fn is_from_mirror(&self) -> bool {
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

/// The events in a journal's bytes. Lines that a kill or a power cut tore are left out.
pub(in crate::operate) fn parse(journal: &[u8]) -> Vec<LoggedEvent> {
    let lines = journal.split(|byte| *byte == b'\n');
    Vec::from_iter(lines.filter_map(|line| serde_json::from_slice(line).ok()))
}

/// The events in the last `bytes` of a root's journal.
pub(in crate::operate) fn events(root: &Root, bytes: u64) -> Result<Vec<LoggedEvent>> {
    Ok(parse(&Journal::tail(root, bytes)?))
}
