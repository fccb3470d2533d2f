//! Implements the library's `Group` by calling the package's.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use stepkeep::Result;

use crate::runtime::blocking::Caller;

/// Calls the methods of a Python object, on the thread that waits for the run's current call.
pub(crate) struct Group {
    object: Arc<Py<PyAny>>,
    caller: Caller,
    rank: usize,
    size: usize,
}

impl Group {
    pub(crate) fn new(object: Bound<PyAny>, caller: Caller) -> PyResult<Self> {
        Ok(Self {
            rank: object.getattr("rank")?.extract()?,
            size: object.getattr("size")?.extract()?,
            object: Arc::new(object.unbind()),
            caller,
        })
    }
}

impl stepkeep::Group for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (object, message) = (self.object.clone(), message.to_vec());
        self.caller.call(move |py| {
            let heard = object.call_method1(py, "all_gather", (PyBytes::new(py, &message),))?;
            heard.extract(py)
        })
    }

    /// The package tells the others when it closes the run, since it knows the exception.
    fn leave(&self, _: &str) {}
}
