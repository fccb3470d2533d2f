//! The library's check for forgotten state.

use pyo3::prelude::*;
use stepkeep::Error;

use crate::runtime::errors::Raise;
use crate::runtime::interpreter::guarded;

/// Returns what is wrong, if anything. `attempt` runs on the calling thread.
#[pyfunction]
pub(crate) fn check_resume(py: Python, attempt: Py<PyAny>) -> PyResult<Option<String>> {
    let run = |root: &std::path::Path| Python::attach(|py| attempt.call1(py, (root,)).map(drop));
    let verdict = py.detach(|| {
        stepkeep::testing::check_resume(|root| guarded(|| run(root)).map_err(Error::job))
    });
    verdict
        .map(|verdict| (!verdict.is_ok()).then(|| verdict.to_string()))
        .raise()
}
