//! `stepkeep._native`: the library's calls, which the Python package wraps.
//!
//! It deals in plain Python values and raw tensors, and knows nothing of NumPy or torch.

mod errors;
mod events;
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

    use super::errors::Raise;

    #[pymodule_export]
    use super::monitor::usage::{Sampler, Window};
    #[pymodule_export]
    use super::monitor::workers::{Board, DeviceLock, Watchdog, Worker};
    #[pymodule_export]
    use super::reader::{Snapshot, fingerprint, load};
    #[pymodule_export]
    use super::run::engine::Engine;
    #[pymodule_export]
    use super::run::progress::ProgressBar;
    #[pymodule_export]
    use super::run::settings::Settings;
    #[pymodule_export]
    use super::runtime::interpreter::{begin_exit, call_on_main_thread, run_to_completion};
    #[pymodule_export]
    use super::testing::check_resume;
    #[pymodule_export]
    use super::tracking::fingerprints::{digests, positions, samples};
    #[pymodule_export]
    use super::tracking::signatures::Signatures;
    #[pymodule_export]
    use super::values::artifacts::{Artifact, Stored};
    #[pymodule_export]
    use super::values::tree::{Device, RawTensor, Record};

    #[pyfunction]
    fn parse_duration(text: &str) -> PyResult<f64> {
        Ok(stepkeep::parse_duration(text).raise()?.as_secs_f64())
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
