//! What one generation holds.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::{pick, read_steadily, root_at};
use crate::checkpoint::{Span, job};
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
    /// The root that this one was forked from, if it is a fork.
    pub fork: Option<ForkedFrom>,
    /// The finished steps, in order, in ranges that ran alike.
    pub history: Vec<StepRange>,
    /// The leaves of the state tree, in order.
    pub state: Vec<StateEntry>,
    /// In the order in which they were first added.
    pub artifacts: Vec<ArtifactInfo>,
}

/// Where a fork came from.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ForkedFrom {
    /// That root's path at the time.
    pub root: String,
    /// How many steps it took over. While the cursor is lower, it is still replaying them.
    pub cursor: usize,
    /// The paths of the identity that could change until its own first step.
    pub allow_changes: Vec<String>,
}

/// Steps in a row that ran with the same settings, on the same devices and in the same root.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct StepRange {
    /// The position of the first in the plan.
    pub first: usize,
    /// The position of the last.
    pub last: usize,
    /// Their value, as text, at each path of the identity that was not the same for all steps.
    /// `None` where they had none.
    pub settings: BTreeMap<String, Option<String>>,
    /// The devices that they ran on.
    pub devices: Topology,
    /// The root that they ran in, if a fork took them over from it.
    pub root: Option<String>,
    /// If not, stepkeep 0.1.0 ran them, and the rest is known only of the last of them.
    pub recorded: bool,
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
        history: ranges(&notes, cursor),
        fork: notes.fork.map(|fork| ForkedFrom {
            root: fork.parent,
            cursor: fork.at,
            allow_changes: fork.allow_changes,
        }),
        devices: notes.devices,
        state,
        artifacts: artifacts.collect(),
    })
}

fn ranges(notes: &job::Notes, cursor: u64) -> Vec<StepRange> {
    let (spans, mut first) = (notes.spans(cursor), 0);
    let newest = spans.iter().flat_map(|span| &span.settings);
    let newest = newest.map(|(path, [_, newest])| (path.clone(), newest.clone()));
    let newest: BTreeMap<_, _> = newest.collect();
    let range = |span: Span| {
        let own = span
            .settings
            .into_iter()
            .map(|(path, [own, _])| (path, own));
        StepRange {
            first: std::mem::replace(&mut first, span.end),
            last: span.end.saturating_sub(1),
            settings: newest.clone().into_iter().chain(own).collect(),
            devices: span.devices,
            root: span.root,
            recorded: span.recorded,
        }
    };
    spans.into_iter().map(range).collect()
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
