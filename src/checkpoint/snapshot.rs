//! Reading a root without taking part in its run.

use std::path::Path;
use std::sync::Arc;

use super::damage::report_fallback;
use super::identity::job::{Job, Notes};
use super::identity::{Identity, job};
use super::stored::Artifacts;
use crate::devices::Topology;
use crate::looper::{Plan, StopReason};
use crate::state::Value;
use crate::store::{ArtifactReader, Found, History, Root, load_newest, refusal_of_ranks};
use crate::sys::env::Env;
use crate::{Error, Result, events, root_path};

/// One whole generation, as [`load`] read it.
#[derive(Debug, Clone)]
pub struct Snapshot {
    cursor: usize,
    plan: Plan,
    identity: Identity,
    devices: Topology,
    stop: Option<StopReason>,
    state: Value,
    artifacts: Artifacts,
}

/// Verifies and reads the newest whole generation of a root.
///
/// It takes no lease and writes nothing, so it works on a live run and on a read-only copy.
///
/// # Errors
///
/// [`Error::NotFound`] if the root has no generation, [`Error::Corrupt`] if none is whole, and
/// [`Error::Storage`] if a read fails.
pub fn load(root: impl AsRef<Path>) -> Result<Snapshot> {
    load_in(root_path::parse(root.as_ref()).check()?, Env::real())
}

pub(super) fn load_in(path: &Path, env: Env) -> Result<Snapshot> {
    let root = Root::new(path, env)?;
    let none = || Error::not_found(format!("{} holds no checkpoint", path.display()));
    let nothing = || refusal_of_ranks(&root).unwrap_or_else(none);
    let Found {
        mut loaded,
        passed_over,
    } = load_newest(&root)?.ok_or_else(nothing)?;
    let cursor = loaded.generation.manifest.cursor;
    let (
        Job { identity, plan },
        Notes {
            devices,
            stop,
            world_size,
            ..
        },
    ) = job::read(&root, &loaded.generation.manifest, &loaded.job)?;
    report_fallback(passed_over, cursor, &plan, |event| event.trace());
    if world_size.is_some() && !History::open(root.clone())?.is_agreed(cursor) {
        events::warn(&format!(
            "{} holds {cursor} steps, which the other ranks may not",
            path.display()
        ));
    }
    Ok(Snapshot {
        cursor: cursor as usize,
        plan,
        identity,
        devices,
        stop,
        state: job::take_state(&root, &mut loaded)?,
        artifacts: Artifacts::new(
            &Arc::new(ArtifactReader::new(&root)),
            loaded.generation.table.clone(),
        ),
    })
}

impl Snapshot {
    /// How many steps were finished.
    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// Whether that is all of them.
    pub fn is_finished(&self) -> bool {
        self.cursor == self.plan.len()
    }

    /// The run's plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The run's identity.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The devices that it ran on.
    pub fn devices(&self) -> &Topology {
        &self.devices
    }

    /// Why the run stopped at this generation, if it did.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.stop
    }

    /// The continuation. [`from_value`](crate::state::from_value) turns it into your own type.
    pub fn state(&self) -> &Value {
        &self.state
    }

    /// Takes the continuation, so that its tensors can be changed without a copy.
    pub fn into_state(self) -> Value {
        self.state
    }

    /// The artifacts.
    pub fn artifacts(&self) -> &Artifacts {
        &self.artifacts
    }
}
