//! Calls that only read.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::runtime::blocking::interruptible;
use crate::values::artifacts::{self, Stored};
use crate::values::tree::to_python;

#[pyclass(frozen, get_all, module = "stepkeep._native")]
pub(crate) struct Snapshot {
    cursor: usize,
    steps: Vec<(String, usize, String)>,
    identity: Py<PyAny>,
    state: Py<PyAny>,
    artifacts: Vec<(String, Py<Stored>)>,
}

#[pyfunction]
pub(crate) fn load(py: Python, root: PathBuf) -> PyResult<Snapshot> {
    let snapshot = interruptible(py, move || stepkeep::load(root))?;
    let steps = snapshot.plan().steps().iter();
    let artifacts = artifacts::list(snapshot.artifacts()).into_iter();
    Ok(Snapshot {
        cursor: snapshot.cursor(),
        steps: steps
            .map(|s| (s.kind().into(), s.index(), s.name().into()))
            .collect(),
        identity: to_python(py, snapshot.identity().as_value())?,
        state: to_python(py, snapshot.state())?,
        artifacts: artifacts
            .map(|(n, s)| Ok((n, Py::new(py, s)?)))
            .collect::<PyResult<_>>()?,
    })
}

#[pyfunction]
pub(crate) fn fingerprint(py: Python, path: PathBuf) -> PyResult<String> {
    interruptible(py, move || Ok(stepkeep::fingerprint(path)?.to_string()))
}
