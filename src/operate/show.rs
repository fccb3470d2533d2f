//! What one generation holds.

use std::path::Path;

use serde::Serialize;

use super::{pick, read_steadily, root_at};
use crate::checkpoint::job;
use crate::devices::Topology;
use crate::store::{History, Parts};
use crate::{Digest, Result, Value};

/// Longer runs of plain values, such as a generator's state, take one entry.
const ITEMS_SHOWN: usize = 8;
const CHARS_SHOWN: usize = 200;

/// What [`show`] found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many steps the generation has finished.
    pub cursor: usize,
    /// The length of the plan.
    pub steps: usize,
    /// The identity: a map of JSON-like values.
    pub identity: Value,
    /// The devices that the run had.
    pub devices: Topology,
    /// The leaves of the state tree, in order.
    pub state: Vec<StateEntry>,
    /// In the order in which they were first added.
    pub artifacts: Vec<ArtifactInfo>,
}

/// One leaf of a state.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct StateEntry {
    /// Its place, such as `state["cache"][3]`.
    pub path: String,
    /// The value in a few words.
    pub summary: String,
    /// A tensor's dtype.
    pub dtype: Option<String>,
    /// A tensor's shape.
    pub shape: Option<Vec<usize>>,
}

/// One artifact.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ArtifactInfo {
    /// Its name.
    pub name: String,
    /// Its length.
    pub bytes: u64,
    /// The BLAKE3 of its bytes.
    pub digest: Digest,
    /// The position in the plan of the step that saved it.
    pub step: usize,
}

/// Describes the generation at a cursor, or the newest. It reads no artifact and no large tensor.
///
/// # Errors
///
/// [`NotFound`](crate::Error::NotFound) if the root has no such generation,
/// [`Corrupt`](crate::Error::Corrupt) if what is read of it is damaged, and
/// [those of any root](crate::operate#errors).
pub fn show(root: impl AsRef<Path>, at: Option<usize>) -> Result<Summary> {
    read_steadily(&root_at(root.as_ref())?, |history| {
        summarize(history, pick(history, at)?)
    })
}

fn summarize(history: &History, cursor: u64) -> Result<Summary> {
    let mut state = Vec::new();
    leaves(
        "state".into(),
        &job::state_at(history, cursor, Parts::Blank)?,
        &mut state,
    );
    let table = history.outline(cursor)?.table;
    // Last: a long plan is slow to decode, and a live run may collect the rest meanwhile.
    let (job, notes) = job::read_at(history, cursor)?;
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_unstable_by_key(|(_, entry)| entry.order);
    let artifacts = entries.into_iter().map(|(name, entry)| ArtifactInfo {
        name: name.to_string(),
        bytes: entry.at.content.len,
        digest: entry.at.content.digest,
        step: entry.step as usize,
    });
    Ok(Summary {
        cursor: cursor as usize,
        steps: job.plan.len(),
        identity: job.identity.as_value().clone(),
        devices: notes.devices,
        state,
        artifacts: artifacts.collect(),
    })
}

fn leaves(path: String, value: &Value, found: &mut Vec<StateEntry>) {
    let is_plain = |item: &Value| matches!(item, Value::Int(_) | Value::Float(_) | Value::Bool(_));
    let mut entry = StateEntry::default();
    entry.summary = match value {
        Value::Map(map) if !map.is_empty() => {
            return map
                .iter()
                .for_each(|(key, item)| leaves(format!("{path}[{key}]"), item, found));
        }
        Value::List(items) | Value::Tuple(items) => match items.iter().all(is_plain) {
            true if items.len() > ITEMS_SHOWN => {
                format!("{} of {} numbers", value.kind(), items.len())
            }
            true => format!("{items:?}"),
            false => {
                let items = items.iter().enumerate();
                return items
                    .for_each(|(index, item)| leaves(format!("{path}[{index}]"), item, found));
            }
        },
        Value::Record(record) => {
            let first = found.len();
            leaves(path, record.value(), found);
            if let [only] = &mut found[first..] {
                only.summary = format!("{}: {}", record.name(), only.summary);
            }
            return;
        }
        Value::Tensor(tensor) => {
            (entry.dtype, entry.shape) = (
                Some(tensor.dtype().to_string()),
                Some(tensor.shape().into()),
            );
            format!(
                "{} {:?} on {}",
                tensor.dtype(),
                tensor.shape(),
                tensor.device()
            )
        }
        Value::Bytes(bytes) => format!("{} bytes", bytes.len()),
        Value::Str(text) if text.len() > CHARS_SHOWN => format!("a string of {} bytes", text.len()),
        Value::Null => "null".into(),
        other => format!("{other:?}"),
    };
    found.push(StateEntry { path, ..entry });
}
