//! `stepkeep._native`: the library's calls, which the Python package wraps.
//!
//! It deals in plain Python values and raw tensors, and knows nothing of NumPy or torch.

mod events;
mod fork;
mod monitor;
mod reader;
mod run;
mod runtime;
mod testing;
mod tracking;
mod values;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    use super::runtime::errors::Raise;
    use super::values::tree::from_python;

    #[pymodule_export]
    use super::{
        fork::fork,
        monitor::usage::{Sampler, Window},
        monitor::workers::{Board, DeviceLock, Watchdog, Worker},
        reader::{Snapshot, UnreadState, fingerprint, load},
        run::engine::Engine,
        run::progress::ProgressBar,
        run::settings::Settings,
        runtime::interpreter::{begin_exit, call_on_main_thread, run_to_completion},
        testing::check_resume,
        tracking::fingerprints::{digests, positions, samples},
        tracking::signatures::Signatures,
        values::artifacts::{Artifact, Stored},
        values::streams::Streams,
        values::tree::{Device, RawTensor, Record},
    };

    #[pyfunction]
    fn parse_duration(text: &str) -> PyResult<f64> {
        Ok(stepkeep::parse_duration(text).raise()?.as_secs_f64())
    }

    /// Whether two encoded values would be stored alike.
    #[pyfunction]
    fn are_equal(one: &Bound<PyAny>, other: &Bound<PyAny>) -> PyResult<bool> {
        Ok(from_python(one)? == from_python(other)?)
    }

    #[pyfunction]
    fn report_failure(reason: &str) {
        stepkeep::operate::report_failure(reason);
    }

    /// Runs the `stepkeep` command, and returns its exit code.
    #[pyfunction]
    fn command(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| stepkeep::cli::main(arguments))
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::events::install_default();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("EXIT_STOPPED", stepkeep::Outcome::STOPPED_EXIT_CODE)?;
        module.add("MAX_IDENTITY_BYTES", stepkeep::limits::IDENTITY_BYTES)?;
        module.add("MAX_NAME_BYTES", stepkeep::limits::NAME_BYTES)?;
        module.add("MAX_NESTING", stepkeep::limits::NESTING)?;
        module.add("MAX_STEPS", stepkeep::limits::STEPS)
    }
}
