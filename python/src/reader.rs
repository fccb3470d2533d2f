//! Calls that only read.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use stepkeep::binding::{self, Allocator};
use stepkeep::{Artifacts, Identity, OldRank, Plan, Value};

use crate::runtime::blocking::{Caller, interruptible, lock};
use crate::values::allocator::Allocated;
use crate::values::artifacts::{self, Stored};
use crate::values::tree::to_python;

type ReadState = dyn Fn(&Allocator) -> stepkeep::Result<Value> + Send + Sync;

#[pyclass(frozen, get_all, module = "stepkeep._native")]
pub(crate) struct Snapshot {
    cursor: usize,
    steps: Vec<(String, usize, String)>,
    identity: Py<PyAny>,
    state: Py<UnreadState>,
    artifacts: Vec<(String, Py<Stored>)>,
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct UnreadState {
    read: Arc<ReadState>,
    allocated: Allocated,
}

#[pymethods]
impl UnreadState {
    /// `empty` makes the arrays, as for [`Allocated::allocator`].
    fn read(&self, py: Python, empty: Py<PyAny>) -> PyResult<Py<PyAny>> {
        let (read, caller) = (self.read.clone(), Caller::default());
        let allocator = self.allocated.allocator(caller.clone(), empty);
        let state = caller.wait_for(py, move || read(&*allocator))?;
        to_python(py, &state, &self.allocated)
    }
}

impl Snapshot {
    fn new(
        py: Python,
        (cursor, plan, identity): (usize, &Plan, &Identity),
        artifacts: &Artifacts,
        read: impl Fn(&Allocator) -> stepkeep::Result<Value> + Send + Sync + 'static,
    ) -> PyResult<Self> {
        let state = UnreadState {
            read: Arc::new(read),
            allocated: Allocated::default(),
        };
        Ok(Self {
            cursor,
            steps: (plan.steps().iter())
                .map(|s| (s.kind().into(), s.index(), s.name().into()))
                .collect(),
            identity: to_python(py, identity.as_value(), &state.allocated)?,
            state: Py::new(py, state)?,
            artifacts: (artifacts::list(artifacts).into_iter())
                .map(|(n, s)| Ok((n, Py::new(py, s)?)))
                .collect::<PyResult<_>>()?,
        })
    }

    pub(crate) fn of_old_rank(py: Python, old: OldRank) -> PyResult<Self> {
        let (job, reader) = ((old.cursor(), old.plan(), old.identity()), old.clone());
        Self::new(py, job, old.artifacts(), move |_| reader.state())
    }
}

#[pyfunction]
pub(crate) fn load(py: Python, root: PathBuf) -> PyResult<Snapshot> {
    let (found, state) = interruptible(py, move || binding::load_lazily(&root))?;
    let (job, state) = (
        (found.cursor(), found.plan(), found.identity()),
        Mutex::new(state),
    );
    Snapshot::new(py, job, found.artifacts(), move |into| {
        lock(&state).read(into)
    })
}

#[pyfunction]
pub(crate) fn fingerprint(py: Python, path: PathBuf) -> PyResult<String> {
    interruptible(py, move || Ok(stepkeep::fingerprint(path)?.to_string()))
}
