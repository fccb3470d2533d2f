//! The sampler and its windows. Readings cross as JSON.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use stepkeep::usage::{self, Summary};

use crate::runtime::blocking::lock;
use crate::runtime::errors::Raise;

/// Serializes a plain struct, which cannot fail.
pub(crate) fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Sampler(pub(crate) usage::Sampler);

#[pymethods]
impl Sampler {
    #[new]
    fn new(pid: u32, interval: Option<Duration>) -> Self {
        let sampler = usage::Sampler::new(pid);
        sampler.set_interval(interval);
        Self(sampler)
    }

    fn start(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.start()).raise()
    }

    fn stop(&self) {
        self.0.stop();
    }

    #[getter]
    fn is_running(&self) -> bool {
        self.0.is_running()
    }

    #[getter]
    fn interval(&self) -> f64 {
        self.0.interval().as_secs_f64()
    }

    fn set_busy(&self, busy: bool) {
        self.0.set_busy(busy);
    }

    fn set_watched(&self, watched: bool) {
        self.0.set_watched(watched);
    }

    fn set_held(&self, bytes: Option<u64>) {
        self.0.set_held(bytes);
    }

    fn kick(&self) {
        self.0.kick();
    }

    fn latest(&self) -> Option<String> {
        self.0.latest().as_ref().map(json)
    }

    fn now(&self, py: Python) -> String {
        json(&py.detach(|| self.0.now()))
    }

    fn history(&self, points: usize) -> String {
        json(&self.0.history(points))
    }

    fn window(&self, py: Python) -> Window {
        Window(Mutex::new(py.detach(|| self.0.window())))
    }
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Window(Mutex<usage::Window>);

#[pymethods]
impl Window {
    fn readings(&self, py: Python) -> String {
        py.detach(|| json(&lock(&self.0).readings()))
    }

    fn summary(&self, py: Python, units: f64) -> (String, String) {
        with_line(&py.detach(|| lock(&self.0).summary(units)))
    }

    fn split(&self, py: Python, units: f64) -> (String, String) {
        with_line(&py.detach(|| lock(&self.0).split(units)))
    }
}

fn with_line(summary: &Summary) -> (String, String) {
    (json(summary), summary.to_string())
}
