//! Which steps ran under which settings and devices, and in which root.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Difference;
use crate::devices::Topology;

/// Steps in a row that ran alike. They begin where the span before ends.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Span {
    /// The cursor after the last of them.
    pub(crate) end: usize,
    /// Where their identity differs from the generation's: their value and its value, as text.
    pub(crate) settings: BTreeMap<String, [Option<String>; 2]>,
    pub(crate) devices: Topology,
    /// The root that they ran in, if this one was forked from it.
    pub(crate) root: Option<String>,
    /// If not, the first release ran them, and the rest is known only of the last of them.
    pub(crate) recorded: bool,
}

/// How a root was made by a fork.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// Tells this fork from its parent and from other forks, which may all have one identity.
    pub(crate) id: String,
    pub(crate) parent: String,
    /// How many steps it took over.
    pub(crate) at: usize,
    /// Paths of the identity that may change until it has finished a step of its own.
    pub(crate) allow_changes: Vec<String>,
}

/// Makes spans speak of an identity that differs from their generation's in these ways.
pub(crate) fn rebase(spans: &mut [Span], changed: &[Difference]) {
    for Span { settings, .. } in spans {
        for change in changed.iter().filter(|change| !is_of_plan(change)) {
            let [stored, current] = [change.stored(), change.current()].map(|v| v.map(Into::into));
            let own = settings
                .remove(change.path())
                .map_or(stored, |[own, _]| own);
            if own != current {
                settings.insert(change.path().into(), [own, current]);
            }
        }
    }
}

/// Leaves out the last span if it ran just as the steps after it do, on `devices`.
pub(crate) fn before_own(spans: &[Span], devices: &Topology) -> Vec<Span> {
    let mut spans = spans.to_vec();
    spans.pop_if(|last| {
        last.recorded && last.settings.is_empty() && last.root.is_none() && last.devices == *devices
    });
    spans
}

/// The plan changes only after the finished steps, so it says nothing of how they ran.
fn is_of_plan(change: &Difference) -> bool {
    let below = change.path().strip_prefix("plan.");
    below.is_some_and(|below| below == "steps" || below.parse::<usize>().is_ok())
}
