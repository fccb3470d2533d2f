//! Turns the library's errors into the package's exceptions.

use pyo3::prelude::*;
use stepkeep::Error;

use super::interpreter::guarded;

/// Adds `.raise()` to the library's results.
pub(crate) trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for stepkeep::Result<T> {
    fn raise(self) -> PyResult<T> {
        let raise = |error| Python::attach(|py| exception(py, error).unwrap_or_else(|e| e));
        self.map_err(|error| guarded(|| raise(error)))
    }
}

/// A `stepkeep.Invalid`.
pub(crate) fn invalid(message: &str) -> PyErr {
    new("Invalid", message)
}

/// A `stepkeep.InternalError`, for a broken invariant of the binding or the package.
pub(crate) fn internal(what: &str) -> PyErr {
    let message = format!("{what}; this is a bug in stepkeep, so please report it");
    new("InternalError", &message)
}

fn new(name: &str, message: &str) -> PyErr {
    let make = |py: Python| Ok(PyErr::from_value(class(py, name)?.call1((message,))?));
    guarded(|| Python::attach(make)).unwrap_or_else(|error| error)
}

pub(crate) fn is_storage_error(error: &Bound<PyAny>) -> PyResult<bool> {
    guarded(|| error.is_instance(&class(error.py(), "StorageError")?))
}

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("stepkeep._errors")?.getattr(name)
}

fn exception(py: Python, error: Error) -> PyResult<PyErr> {
    // What the caller's own code raised goes back as it is. Describing it would run Python code,
    // and swallow an interrupt that came meanwhile.
    if let Error::Job { cause, .. } = &error
        && let Some(theirs) = cause.downcast_ref::<PyErr>()
    {
        return Ok(theirs.clone_ref(py));
    }
    let message = error.to_string();
    let is_outage = error.is_outage();
    let plain = |name| class(py, name)?.call1((&message,));
    let exception = match error {
        Error::Busy { pid, .. } => class(py, "Busy")?.call1((message, pid))?,
        Error::Mismatch { differences, .. } => {
            let differences = differences
                .iter()
                .map(|d| (d.path(), d.stored(), d.current()));
            class(py, "Mismatch")?.call1((message, differences.collect::<Vec<_>>()))?
        }
        Error::Storage { cause, .. } => {
            let exception = class(py, "StorageError")?.call1((cause.raw_os_error(), message))?;
            exception.setattr("is_outage", is_outage)?;
            exception
        }
        Error::Rank { rank, .. } => class(py, "RankFailed")?.call1((message, rank))?,
        Error::Exists { .. } => plain("Exists")?,
        Error::Fenced { .. } => plain("Fenced")?,
        Error::Corrupt { .. } => plain("Corrupt")?,
        Error::NotFound { .. } => plain("NotFound")?,
        Error::Foreign { .. } => plain("Foreign")?,
        Error::NewerFormat { .. } => plain("NewerFormat")?,
        Error::Device { .. } => plain("DeviceError")?,
        // A job's error that is no exception is the binding's: the run was misused.
        Error::Invalid { .. } | Error::Job { .. } => plain("Invalid")?,
        Error::Internal { .. } => plain("InternalError")?,
        _ => plain("Error")?,
    };
    Ok(PyErr::from_value(exception))
}
