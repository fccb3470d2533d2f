//! Reading a root without taking part in its run.

use std::path::Path;
use std::sync::Arc;

use super::damage::report_fallback;
use super::identity::job::Job;
use super::identity::{Identity, job};
use super::stored::Artifacts;
use crate::devices::{Placement, Topology};
use crate::looper::{Plan, StopReason};
use crate::state::Value;
use crate::state::allocator::Allocator;
use crate::store::{
    ArtifactReader, Found, History, Loaded, Root, UnreadPart, keep_newest, load_newest, read_parts,
    refusal_of_ranks, verify_newest,
};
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

pub(crate) fn load_in(path: &Path, env: Env) -> Result<Snapshot> {
    let root = Root::new(path, env)?;
    let (snapshot, mut loaded) = describe(&root, path, load_newest(&root)?)?;
    let state = job::take_state(&root, &mut loaded, &Placement::default())?;
    Ok(Snapshot { state, ..snapshot })
}

/// Like [`load`], but the state is only verified, and stands as null.
pub(crate) fn load_without_state(root: &Root) -> Result<Snapshot> {
    Ok(describe(root, &root.path, verify_newest(root)?)?.0)
}

/// Like [`load`], but the snapshot's state stands as null, and is read when it is asked for.
///
/// # Errors
///
/// Those of [`load`].
pub fn load_lazily(path: &Path) -> Result<(Snapshot, UnreadState)> {
    let path = root_path::parse(path);
    let path = path.check()?;
    let root = Root::new(path, Env::real())?;
    let (snapshot, loaded) = describe(&root, path, keep_newest(&root)?)?;
    let state = None;
    Ok((
        snapshot,
        UnreadState {
            root,
            loaded,
            state,
        },
    ))
}

/// A verified state. On a local disk it takes almost no memory until it is read.
pub struct UnreadState {
    root: Root,
    loaded: Loaded<UnreadPart>,
    state: Option<Value>,
}

impl UnreadState {
    /// Reads the state and verifies it again, unless that has been done.
    ///
    /// # Errors
    ///
    /// [`Error::Corrupt`] if it was damaged since it was loaded, [`Error::Storage`] if a read
    /// fails, and those of the allocator.
    pub fn read(&mut self, allocator: &Allocator) -> Result<Value> {
        let Self {
            root,
            loaded,
            state,
        } = self;
        if let Some(state) = state {
            return Ok(state.clone());
        }
        let as_stored = &Placement::default();
        let allocate = || job::allocate_parts(&loaded.continuation, allocator, as_stored);
        let parts = read_parts(root, &mut loaded.parts, allocate)?;
        Ok(state
            .insert(job::decode_state(root, loaded, parts, as_stored)?)
            .clone())
    }
}

/// The snapshot of a generation, but for its state. `path` is the root as the caller names it.
fn describe<P>(root: &Root, path: &Path, found: Option<Found<P>>) -> Result<(Snapshot, Loaded<P>)> {
    let none = || Error::not_found(format!("{} holds no checkpoint", path.display()));
    let Found {
        loaded,
        passed_over,
    } = found.ok_or_else(|| refusal_of_ranks(root).unwrap_or_else(none))?;
    let cursor = loaded.generation.manifest.cursor;
    let (Job { identity, plan }, notes) =
        job::read(root, &loaded.generation.manifest, &loaded.job)?;
    report_fallback(passed_over, cursor, &plan, |event| event.trace());
    if notes.world_size.is_some() && !History::open(root.clone())?.is_agreed(cursor) {
        events::warn(&format!(
            "{} holds {cursor} steps, which the other ranks may not have saved, so the group may \
             resume from an earlier step",
            path.display()
        ));
    }
    let reader = Arc::new(ArtifactReader::new(root));
    let snapshot = Snapshot {
        cursor: cursor as usize,
        plan,
        identity,
        devices: notes.devices,
        stop: notes.stop,
        state: Value::Null,
        artifacts: Artifacts::new(&reader, loaded.generation.table.clone()),
    };
    Ok((snapshot, loaded))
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
