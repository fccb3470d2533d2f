//! Implements `Adapter` by calling the package's `Job`.

use std::sync::Arc;

use pyo3::prelude::*;
use stepkeep::{
    Adapter, Artifacts, Capture, Error, Handover, Identity, OldRank, Replay, Result, Value,
};

use crate::reader::Snapshot;
use crate::runtime::blocking::Caller;
use crate::values::allocator::Allocated;
use crate::values::artifacts::{self, Artifact};
use crate::values::tree::{from_python, to_python};

/// Calls the methods of a Python object, on the thread that waits for the run's current call.
pub(crate) struct Job {
    pub(crate) object: Arc<Py<PyAny>>,
    pub(crate) caller: Caller,
    pub(crate) identity: Identity,
    pub(crate) allocated: Allocated,
    /// What `committed` raised, until a call that can fail reports it.
    pub(crate) raised: Option<Error>,
}

impl Job {
    pub(crate) fn report(&mut self) -> Result<()> {
        self.raised.take().map_or(Ok(()), Err)
    }

    /// An optional attribute of the job. Reading a plain one cannot fail.
    fn flag(&self, name: &'static str) -> Option<bool> {
        let read = self.call(move |job| job.getattr_opt(name)?.map(|v| v.is_truthy()).transpose());
        read.unwrap_or(Some(false))
    }

    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Bound<PyAny>) -> PyResult<T> + Send + 'static,
    ) -> Result<T> {
        let object = self.object.clone();
        self.caller.call(move |py| call(object.bind(py)))
    }
}

type Changes = Vec<(String, Option<stepkeep::Artifact>)>;

fn changes(list: &Bound<PyAny>) -> PyResult<Changes> {
    let list: Vec<(String, Option<Bound<Artifact>>)> = list.extract()?;
    let change = |(name, artifact): (_, Option<Bound<Artifact>>)| {
        (name, artifact.map(|a| a.get().0.clone()))
    };
    Ok(list.into_iter().map(change).collect())
}

/// `captured` is a state, and all the artifacts or `None`.
fn capture_of(job: &Bound<PyAny>, captured: &Bound<PyAny>) -> PyResult<Capture<Value>> {
    let (state, all): (Bound<PyAny>, Option<Bound<PyAny>>) = captured.extract()?;
    let state = from_python(&state)?;
    let version = job.getattr_opt("format_version")?;
    let version = version.map_or(Ok(1), |version| version.extract())?;
    let Some(all) = all else {
        return Ok(Capture::new(state).needs_format(version));
    };
    let all = changes(&all)?
        .into_iter()
        .filter_map(|(name, a)| Some((name, a?)));
    Ok(Capture::complete(state)
        .needs_format(version)
        .with_artifacts(all))
}

impl Adapter for Job {
    type State = Value;

    fn identity(&self) -> Result<Identity> {
        Ok(self.identity.clone())
    }

    fn hand_over(&mut self, handover: &mut Handover) -> Result<()> {
        self.report()?;
        for (name, artifact) in self.call(|job| changes(&job.call_method0("hand_over")?))? {
            match artifact {
                Some(artifact) => handover.add(name, artifact),
                None => handover.remove(name),
            }
        }
        Ok(())
    }

    fn capture(&mut self) -> Result<Capture<Value>> {
        self.call(|job| capture_of(job, &job.call_method0("capture")?))
    }

    fn restore(&mut self, state: Value, artifacts: Artifacts) -> Result<()> {
        let allocated = self.allocated.clone();
        self.call(move |job| {
            let tree = to_python(job.py(), &state, &allocated)?;
            // So that each tensor's memory goes as soon as Python has no more use for it.
            drop(state);
            job.call_method1("restore", (tree, artifacts::list(&artifacts)))
                .map(drop)
        })
    }

    fn replay(&mut self, replay: Replay) -> Result<()> {
        let allocated = self.allocated.clone();
        self.call(move |job| {
            let remnant = replay.remnant();
            let remnant = remnant.map(|tree| to_python(job.py(), tree, &allocated));
            let handles = artifacts::list(replay.artifacts());
            job.call_method1("replay", (replay.reused(), handles, remnant.transpose()?))
                .map(drop)
        })
    }

    fn reshard(&mut self, old: &[OldRank], rank: usize, size: usize) -> Result<Capture<Value>> {
        let old = old.to_vec();
        self.call(move |job| {
            let old = old
                .into_iter()
                .map(|old| Snapshot::of_old_rank(job.py(), old));
            let arguments = (old.collect::<PyResult<Vec<_>>>()?, rank, size);
            capture_of(job, &job.call_method1("reshard", arguments)?)
        })
    }

    fn has_deferred_work(&self) -> Option<bool> {
        let read = self.call(|job| job.getattr("deferred")?.getattr("is_idle")?.is_truthy());
        Some(!read.unwrap_or(false))
    }

    fn takes_committed_late(&self) -> bool {
        self.flag("takes_committed_late").unwrap_or(true)
    }

    fn allows_trial_capture(&self) -> bool {
        self.flag("allows_trial_capture").unwrap_or(false)
    }

    fn committed(&mut self, artifacts: Artifacts) {
        let outcome = self.call(move |job| {
            // Listed only on demand: a loop without an adapter would pay for every artifact.
            let list = pyo3::types::PyCFunction::new_closure(job.py(), None, None, move |_, _| {
                artifacts::list(&artifacts)
            })?;
            job.call_method1("committed", (list,)).map(drop)
        });
        self.raised = self.raised.take().or(outcome.err());
    }
}
