//! Artifacts on their way in, and handles on their way out.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::runtime::blocking::interruptible;
use crate::runtime::errors::Raise;
use crate::values::memory;
use crate::values::tree::RawTensor;

/// Below this size a read is over before anyone could press Ctrl-C.
const QUICK_BYTES: u64 = 16 << 20;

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
        let bytes = self.with(py, stepkeep::Stored::read)?;
        // Unlike `PyBytes::new`, this reports a lack of memory.
        PyBytes::new_with(py, bytes.len(), |target| {
            target.copy_from_slice(&bytes);
            Ok(())
        })
    }

    fn path(&self, py: Python) -> PyResult<PathBuf> {
        py.detach(|| self.0.path()).raise()
    }

    fn tensors(&self, py: Python) -> PyResult<Vec<(String, RawTensor)>> {
        let tensors = self.with(py, stepkeep::Stored::tensors)?.into_iter();
        Ok(tensors
            .map(|(name, tensor)| (name, RawTensor::of(tensor)))
            .collect())
    }
}

impl Stored {
    fn with<T: Send + 'static>(
        &self,
        py: Python,
        read: fn(&stepkeep::Stored) -> stepkeep::Result<T>,
    ) -> PyResult<T> {
        let stored = self.0.clone();
        match stored.len() < QUICK_BYTES {
            true => py.detach(|| read(&stored)).raise(),
            false => interruptible(py, move || read(&stored)),
        }
    }
}

/// Every artifact of a generation, in order.
pub(crate) fn list(artifacts: &stepkeep::Artifacts) -> Vec<(String, Stored)> {
    artifacts
        .iter()
        .map(|(name, stored)| (name.into(), Stored(stored)))
        .collect()
}
