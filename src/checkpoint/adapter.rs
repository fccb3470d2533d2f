//! What a job tells a checkpoint, and what it gets back.

use std::any::type_name;
use std::cell::Cell;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::artifact::Artifact;
use super::identity::Identity;
use super::old_rank::OldRank;
use super::stored::Artifacts;
use crate::error::AbortCheck;
use crate::store::{Changes, Source};
use crate::{Error, Result, Value};

/// Connects a job to a [`Checkpoint`](crate::Checkpoint). Every method is called on the loop's
/// thread, and never while a step runs.
///
/// A resumed run equals a straight one only if the state and the artifacts hold everything that
/// later steps depend on. Random generators and accumulators are the usual omissions.
pub trait Adapter {
    /// The continuation: all that the next step needs and that steps change. It may hold
    /// [`Tensor`](crate::Tensor)s. A field that is missing or renamed on resume is an error,
    /// except that a missing `Option` reads as `None`.
    type State: Serialize + DeserializeOwned;

    /// All that must be the same for a resume to be valid. Called once, before step 0, so this
    /// is the place to refuse what the job does not support.
    ///
    /// # Errors
    ///
    /// Any error ends the run before its first step. Wrap one of your own with
    /// [`Error::job`](crate::Error::job).
    fn identity(&self) -> Result<Identity>;

    /// Hands over the artifacts of the step that just finished. Unlike `capture`, it is called
    /// at every boundary, so a job with an interval above one step can reuse its buffers and
    /// files at once. They are copied, in memory as far as the staging budget goes. A file is
    /// read after all deferred work has ended. If this method fails, what it has added is kept.
    ///
    /// # Errors
    ///
    /// Any error fails this boundary, and reaches the caller unchanged.
    fn hand_over(&mut self, _artifacts: &mut Handover) -> Result<()> {
        Ok(())
    }

    /// The state after the step that just finished, and the artifacts.
    ///
    /// All deferred work has ended. Once the boundary has returned, the job may change or
    /// remove whatever it handed over, except a frozen file. The artifacts are the checkpoint's
    /// from here on: if their commit fails, it keeps them for the next. (What fits neither the
    /// disk nor the staging budget then has to stay unchanged, or later commits fail.) If this
    /// method fails, nothing is published, and it must not have dropped any.
    ///
    /// It can be called again with no step in between: after a failed commit, and for a
    /// [trial](Adapter::allows_trial_capture).
    ///
    /// # Errors
    ///
    /// Any error fails this commit, and the next boundary tries again.
    fn capture(&mut self) -> Result<Capture<Self::State>>;

    /// Takes the job to a stored generation, of which it gets only verified bytes. Check what
    /// needs checking first and change the job last: after an error the root is as it was.
    ///
    /// # Errors
    ///
    /// Any error ends the run before its first step.
    fn restore(&mut self, state: Self::State, artifacts: Artifacts) -> Result<()>;

    /// For a [fork](crate::operate::fork) that lacks the state, and a run that allows
    /// [replay](crate::Config::replay): gives the job the results of the steps that the fork took
    /// over. The job then goes through those steps again, to make only the state.
    ///
    /// It is called in place of `restore` if the replay starts at step 0, and else after it.
    ///
    /// # Errors
    ///
    /// Any error ends the run before its first step. The default is [`Error::Invalid`].
    fn replay(&mut self, _replay: Replay) -> Result<()> {
        Err(Error::invalid(
            "this fork must replay its kept steps, but its adapter does not implement `replay`; \
             implement that, or fork at a step whose checkpoint is still kept",
        ))
    }

    /// For a run that may [reshard](crate::Config::reshard): makes the state and all the artifacts
    /// of this `rank`, one of `size`, from what another number of ranks committed. They then go to
    /// `restore`. Give an old rank's artifact as its handle, which costs no copy.
    ///
    /// It is called again by each attempt, until the new ranks have committed a step.
    ///
    /// # Errors
    ///
    /// Any error ends the run on all ranks. The default is [`Error::Invalid`].
    fn reshard(
        &mut self,
        _old: &[OldRank],
        _rank: usize,
        _size: usize,
    ) -> Result<Capture<Self::State>> {
        Err(Error::invalid(
            "the number of ranks has changed, but the adapter does not implement `reshard`; \
             implement that, or resume with the earlier number of ranks",
        ))
    }

    /// For bindings that keep deferred work themselves: whether any is left.
    #[doc(hidden)]
    fn has_deferred_work(&self) -> Option<bool> {
        None
    }

    /// Says that a capture is durable. `artifacts` are all those of that generation, so the job can
    /// keep these handles in place of its own copies. It is called within the boundary that
    /// captured, which therefore waits for the commit, unless [`Adapter::takes_committed_late`].
    fn committed(&mut self, _artifacts: Artifacts) {
        IGNORED_BY.set(Some(type_name::<Self>()));
    }

    /// Whether `committed` may come after later steps have run, though before the next capture, so
    /// that commits can be made in the background. The handles then lack what those steps added,
    /// and are older than what they replaced. Such a job must go on listing an artifact in its
    /// complete captures until it has the handle.
    ///
    /// By default only an adapter that does not implement `committed` does, from the second commit
    /// of an attempt on: the first one shows that it does not.
    fn takes_committed_late(&self) -> bool {
        IGNORED_BY.get() == Some(type_name::<Self>())
    }

    /// Whether `capture` may be called at an attempt's first boundary although no commit is due,
    /// to find out whether the state can be saved and restored. It is then called twice, and the
    /// artifacts that it does not give both times are kept for the next commit. If the two states
    /// differ, the first capture is committed; a rank of a group warns instead.
    fn allows_trial_capture(&self) -> bool {
        true
    }
}

/// What a fork took over. See [`Adapter::replay`].
#[derive(Debug)]
pub struct Replay {
    pub(super) reused: usize,
    pub(super) artifacts: Artifacts,
    pub(super) remnant: Option<Value>,
}

impl Replay {
    /// How many steps have their results already. They must not change or remove an artifact.
    pub fn reused(&self) -> usize {
        self.reused
    }

    /// The artifacts as they were after the last of those steps.
    pub fn artifacts(&self) -> &Artifacts {
        &self.artifacts
    }

    /// For bindings: what the fork kept of the state, if the replay starts at step 0.
    #[doc(hidden)]
    pub fn remnant(&self) -> Option<&Value> {
        self.remnant.as_ref()
    }
}

thread_local! {
    /// The type whose default `committed` has just run. A type, so that an adapter which listens
    /// is not mistaken for one inside it that does not.
    static IGNORED_BY: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Calls `committed`, and returns whether the next call may come late.
pub(super) fn tell_committed(adapter: &mut (impl Adapter + ?Sized), artifacts: Artifacts) -> bool {
    adapter.committed(artifacts);
    let late = adapter.takes_committed_late();
    IGNORED_BY.set(None);
    late
}

/// Changes to a job's artifacts.
#[derive(Debug)]
pub struct Handover {
    /// Whether the artifacts that are not named here are removed.
    pub(crate) complete: bool,
    /// In the order given. `None` removes.
    pub(crate) changes: Vec<(String, Option<Artifact>)>,
}

impl Handover {
    /// Adds an artifact, or replaces the one of that name. A name is any text, never a path.
    pub fn add(&mut self, name: impl Into<String>, artifact: impl Into<Artifact>) {
        self.changes.push((name.into(), Some(artifact.into())));
    }

    /// Removes an artifact, if there is one of that name.
    pub fn remove(&mut self, name: impl Into<String>) {
        self.changes.push((name.into(), None));
    }

    fn new(complete: bool) -> Self {
        let changes = Vec::new();
        Self { complete, changes }
    }

    /// What the adapter hands over, which counts even if it then fails.
    pub(crate) fn of(adapter: &mut (impl Adapter + ?Sized)) -> (Self, Result<()>) {
        let mut handover = Self::new(false);
        let outcome = adapter.hand_over(&mut handover);
        (handover, outcome)
    }

    /// `of_path` gives the source for a file, and is told whether that is frozen.
    pub(super) fn into_changes(
        self,
        step: usize,
        of_path: impl Fn(PathBuf, bool) -> Source,
        abort: AbortCheck,
    ) -> Changes {
        let mut changes = Changes::default();
        if self.complete {
            changes.start_over();
        }
        for (name, artifact) in self.changes {
            match artifact.map(|artifact| artifact.into_source(&of_path, abort)) {
                None => changes.remove(&name),
                Some(Ok(source)) => changes.put(&name, source, step as u64),
                // Remembered, so that no later commit can succeed without the artifact.
                Some(Err(why)) => changes.put(&name, Source::Refused(why.to_string()), step as u64),
            }
        }
        changes
    }

    pub(super) fn has_paths(&self) -> bool {
        let mut artifacts = self.changes.iter().flat_map(|(_, artifact)| artifact);
        artifacts.any(Artifact::is_path)
    }
}

/// A job's state at a boundary, and its artifacts.
#[derive(Debug)]
#[must_use]
pub struct Capture<S> {
    pub(crate) state: S,
    pub(crate) artifacts: Handover,
    pub(super) format_version: u32,
}

impl<S> Capture<S> {
    /// A capture that lists what changed since the last one. Other artifacts carry over.
    pub fn new(state: S) -> Self {
        Self {
            state,
            artifacts: Handover::new(false),
            format_version: 1,
        }
    }

    /// A capture that lists every artifact. Give the unchanged ones as [`Stored`](crate::Stored)
    /// handles, which cost no reading or hashing. Those that it leaves out are removed, also after
    /// a failed commit. Only one that the job gave away and has no handle to yet stays: it came from
    /// [`Adapter::hand_over`], or from a capture that did not keep it.
    pub fn complete(state: S) -> Self {
        let artifacts = Handover::new(true);
        Self {
            artifacts,
            ..Self::new(state)
        }
    }

    /// For bindings: makes builds that read only older formats refuse this generation, its root
    /// and its mirror.
    #[doc(hidden)]
    pub fn needs_format(self, format_version: u32) -> Self {
        Self {
            format_version,
            ..self
        }
    }

    /// Adds an artifact, or replaces the one of that name. A name is any text, never a path.
    pub fn add(&mut self, name: impl Into<String>, artifact: impl Into<Artifact>) {
        self.artifacts.add(name, artifact);
    }

    /// Adds each of these artifacts.
    pub fn with_artifacts(
        mut self,
        artifacts: impl IntoIterator<Item = (impl Into<String>, impl Into<Artifact>)>,
    ) -> Self {
        for (name, artifact) in artifacts {
            self.add(name, artifact);
        }
        self
    }

    /// Removes an artifact, if there is one of that name.
    pub fn remove(&mut self, name: impl Into<String>) {
        self.artifacts.remove(name);
    }
}
