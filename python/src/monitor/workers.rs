//! The board, its workers and its watchdog. Reports cross as JSON.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use stepkeep::workers::{self, Registration, Report};

use crate::monitor::usage::json;
use crate::runtime::blocking::lock;
use crate::runtime::errors::Raise;

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Board(pub(crate) workers::Board);

#[pymethods]
impl Board {
    #[staticmethod]
    fn create(slots: usize, name: Option<&str>) -> PyResult<Self> {
        let board = match name {
            Some(name) => workers::Board::create_named(name, slots),
            None => workers::Board::create(slots),
        };
        board.map(Self).raise()
    }

    #[staticmethod]
    fn attach(name: Option<&str>) -> PyResult<Self> {
        let board = name.map(workers::Board::attach).transpose().raise()?;
        Ok(Self(board.unwrap_or_default()))
    }

    #[getter]
    fn is_open(&self) -> bool {
        self.0.is_open()
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn address(&self) -> String {
        self.0.address()
    }

    #[getter]
    fn slots(&self) -> usize {
        self.0.slots()
    }

    fn register(&self) -> Worker {
        Worker(self.0.register(), self.0.clone())
    }

    fn phase(&self, name: &str) -> PyResult<u16> {
        Ok(self.0.phase(name).raise()?.number())
    }

    fn publish_device(&self, index: usize, size: u64, handle: &[u8]) -> PyResult<()> {
        self.0.publish_device(index, size, handle).raise()
    }

    fn device(&self, index: usize) -> Option<(u64, Vec<u8>)> {
        self.0
            .device(index)
            .map(|device| (device.size, device.handle))
    }

    fn reset(&self) {
        self.0.reset();
    }

    fn close(&self) {
        self.0.close();
    }
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Worker(workers::Worker, workers::Board);

#[pymethods]
impl Worker {
    #[getter]
    fn registration(&self) -> (&str, Option<usize>) {
        match self.0.registration() {
            Registration::Slot(slot) => ("registered", Some(slot)),
            Registration::Full => ("full", None),
            Registration::NoBoard => ("no board", None),
            _ => ("ended", None),
        }
    }

    fn start_job(&self, job: u64) {
        self.0.start_job(job);
    }

    fn set_phase(&self, name: &str) {
        self.0
            .set_phase(self.1.phase(name).unwrap_or(workers::Phase::RUNNING));
    }

    fn tick(&self) {
        self.0.tick();
    }

    fn clear(&self) {
        self.0.clear();
    }

    fn leave(&self) {
        self.0.leave();
    }

    fn lock_device(
        &self,
        py: Python,
        index: usize,
        timeout: Duration,
    ) -> PyResult<Option<DeviceLock>> {
        let held = py.detach(|| self.0.lock_device(index, timeout)).raise()?;
        Ok(held.map(|held| DeviceLock {
            was_taken_over: held.was_taken_over(),
            held: Mutex::new(Some(held)),
        }))
    }
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct DeviceLock {
    #[pyo3(get)]
    was_taken_over: bool,
    held: Mutex<Option<workers::DeviceLock>>,
}

#[pymethods]
impl DeviceLock {
    #[getter]
    fn is_held(&self) -> bool {
        lock(&self.held).as_ref().is_some_and(|held| held.is_held())
    }

    fn release(&self) -> bool {
        lock(&self.held).take().is_some_and(|held| held.release())
    }
}

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Watchdog(workers::Watchdog);

fn call(callback: &Py<PyAny>, reports: &[Report]) {
    crate::runtime::interpreter::attach(|py| {
        if let Err(error) = callback.call1(py, (json(&reports),)) {
            error.write_unraisable(py, None);
        }
    });
}

#[pymethods]
impl Watchdog {
    #[new]
    fn new(
        board: &Board,
        stall_after: Option<Duration>,
        dead_after: Duration,
        on_change: Option<Py<PyAny>>,
        on_trouble: Option<Py<PyAny>>,
    ) -> Self {
        let mut watchdog = workers::Watchdog::new(&board.0).dead_after(dead_after);
        if let Some(time) = stall_after {
            watchdog = watchdog.stall_after(time);
        }
        if let Some(callback) = on_change {
            watchdog = watchdog.on_change(move |live| call(&callback, live));
        }
        if let Some(callback) = on_trouble {
            watchdog = watchdog.on_trouble(move |one| call(&callback, std::slice::from_ref(one)));
        }
        Self(watchdog)
    }

    fn check(&self, py: Python) -> String {
        json(&py.detach(|| self.0.check()))
    }

    fn start(&self, interval: Duration) -> PyResult<()> {
        self.0.start(interval).raise()
    }

    /// Stops the thread. The package keeps a running watchdog alive until it has called this.
    fn stop(&self, py: Python) {
        // A callback may be waiting for the GIL.
        py.detach(|| self.0.stop());
    }
}
