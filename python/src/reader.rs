//! Calls that only read.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use stepkeep::binding;

use crate::runtime::blocking::{Caller, interruptible, lock};
use crate::values::allocator::Allocated;
use crate::values::artifacts::{self, Stored};
use crate::values::tree::to_python;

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
    state: Arc<Mutex<binding::UnreadState>>,
    allocated: Allocated,
}

#[pymethods]
impl UnreadState {
    /// `empty` makes the arrays, as for [`Allocated::allocator`].
    fn read(&self, py: Python, empty: Py<PyAny>) -> PyResult<Py<PyAny>> {
        let (state, caller) = (self.state.clone(), Caller::default());
        let allocator = self.allocated.allocator(caller.clone(), empty);
        let state = caller.wait_for(py, move || lock(&state).read(&*allocator))?;
        to_python(py, &state, &self.allocated)
    }
}

#[pyfunction]
pub(crate) fn load(py: Python, root: PathBuf) -> PyResult<Snapshot> {
    let (snapshot, state) = interruptible(py, move || binding::load_lazily(&root))?;
    let state = UnreadState {
        state: Arc::new(Mutex::new(state)),
        allocated: Allocated::default(),
    };
    let steps = snapshot.plan().steps().iter();
    let artifacts = artifacts::list(snapshot.artifacts()).into_iter();
    Ok(Snapshot {
        cursor: snapshot.cursor(),
        steps: steps
            .map(|s| (s.kind().into(), s.index(), s.name().into()))
            .collect(),
        identity: to_python(py, snapshot.identity().as_value(), &state.allocated)?,
        state: Py::new(py, state)?,
        artifacts: artifacts
            .map(|(n, s)| Ok((n, Py::new(py, s)?)))
            .collect::<PyResult<_>>()?,
    })
}

#[pyfunction]
pub(crate) fn fingerprint(py: Python, path: PathBuf) -> PyResult<String> {
    interruptible(py, move || Ok(stepkeep::fingerprint(path)?.to_string()))
}
