//! Artifacts on their way in, and handles on their way out.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::runtime::blocking::{Caller, interruptible};
use crate::runtime::errors::Raise;
use crate::values::allocator::Allocated;
use crate::values::memory;
use crate::values::tree::RawTensor;

/// Below this size a read is over before anyone could press Ctrl-C.
const QUICK_BYTES: u64 = 16 << 20;
/// Below this size a copy costs less than a thread that reads straight into Python's memory.
const COPIED_BYTES: u64 = 1 << 20;

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Artifact(pub(crate) stepkeep::Artifact);

#[pymethods]
impl Artifact {
    #[staticmethod]
    fn of_bytes(buffer: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(stepkeep::Artifact::bytes(memory::borrow(
            buffer, None,
        )?)))
    }

    #[staticmethod]
    fn of_tensors(tensors: Vec<(String, Py<RawTensor>)>) -> PyResult<Self> {
        let tensors = tensors
            .into_iter()
            .map(|(name, raw)| Ok((name, raw.get().tensor()?)));
        Ok(Self(stepkeep::Artifact::tensors(
            tensors.collect::<PyResult<Vec<_>>>()?,
        )))
    }

    #[staticmethod]
    fn of_file(path: PathBuf, frozen: bool) -> Self {
        Self(match frozen {
            true => stepkeep::Artifact::frozen_file(path),
            false => stepkeep::Artifact::file(path),
        })
    }

    #[staticmethod]
    fn of_stored(stored: &Stored) -> Self {
        Self(stored.0.clone().into())
    }
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Stored(pub(crate) stepkeep::Stored);

#[pymethods]
impl Stored {
    #[getter]
    fn digest(&self) -> String {
        self.0.digest().to_string()
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.len()
    }

    fn read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let stored = self.0.clone();
        let bytes = match stored.len() < QUICK_BYTES {
            true => py.detach(|| stored.read()).raise()?,
            false => interruptible(py, move || stored.read())?,
        };
        // Unlike `PyBytes::new`, this reports a lack of memory.
        PyBytes::new_with(py, bytes.len(), |target| {
            target.copy_from_slice(&bytes);
            Ok(())
        })
    }

    fn path(&self, py: Python) -> PyResult<PathBuf> {
        py.detach(|| self.0.path()).raise()
    }

    /// `empty` makes the arrays, as for [`Allocated::allocator`].
    fn tensors(&self, py: Python, empty: Py<PyAny>) -> PyResult<Vec<(String, RawTensor)>> {
        let (stored, allocated) = (self.0.clone(), Allocated::default());
        let tensors = if stored.len() < COPIED_BYTES {
            py.detach(|| stored.tensors()).raise()?
        } else {
            let caller = Caller::default();
            let allocator = allocated.allocator(caller.clone(), empty);
            caller.wait_for(py, move || stored.tensors_in(Some(&*allocator)))?
        };
        let raw = |(name, tensor)| (name, RawTensor::restored(py, tensor, &allocated));
        Ok(tensors.into_iter().map(raw).collect())
    }
}

/// Every artifact of a generation, in order.
pub(crate) fn list(artifacts: &stepkeep::Artifacts) -> Vec<(String, Stored)> {
    artifacts
        .iter()
        .map(|(name, stored)| (name.into(), Stored(stored)))
        .collect()
}
