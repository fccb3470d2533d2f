//! One run: its checkpoint and its loop.
//!
//! The package keeps no record of how far a run has got. It asks the engine, which reads the
//! cursor from the library's [`Run`].

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use stepkeep::{
    Checkpoint, CheckpointHandle, Config, Deferred, Identity, Looper, Outcome, Plan, Run,
};
use stepkeep::{Step, StopHandle, StopReason};

use crate::events;
use crate::monitor::usage::Sampler;
use crate::monitor::workers::Board;
use crate::run::calls::Calls;
use crate::run::group::Group;
use crate::run::job::Job;
use crate::run::settings::Settings;
use crate::runtime::errors::{Raise, is_storage_error};
use crate::values::allocator::Allocated;
use crate::values::artifacts::Stored;
use crate::values::streams::Streams;
use crate::values::tree::from_python;

/// The kind, the index and the name of each step.
type Steps = Vec<(String, usize, String)>;

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Engine {
    handle: CheckpointHandle,
    stop: StopHandle,
    calls: Calls<Owned>,
    allocated: Allocated,
    is_in_group: bool,
    /// Reads the library's cursor, once the run has started.
    cursor: OnceLock<Box<dyn Fn() -> usize + Send + Sync>>,
    /// The cursor before the boundary whose error ended the run.
    failed_at: OnceLock<usize>,
    /// Whether the caller knows that the run is over: it closed the run, or `start` raised. After
    /// an interrupt or at exit the run closes without this, so that a later `finish` still fails.
    has_ended: AtomicBool,
}

/// The library's value that holds the root. Starting moves the checkpoint into the run, and
/// finishing consumes the run.
#[derive(Default)]
enum Owned {
    Checkpoint(Box<Checkpoint>),
    Run(Box<Running>),
    #[default]
    Nothing,
}

struct Running {
    run: Run<'static, Job>,
    job: Job,
    deferred: Deferred,
    /// Whether `deferred` already has a wait for the package's own deferred work.
    waiting: Arc<AtomicBool>,
}

#[pymethods]
impl Engine {
    /// Takes the lease.
    #[new]
    fn new(
        py: Python,
        settings: Py<Settings>,
        listener: Option<Py<PyAny>>,
        group: Option<Bound<PyAny>>,
    ) -> PyResult<Self> {
        let calls = Calls::new(events::dispatch(listener));
        let abort = calls.caller.aborted.clone();
        let group = group
            .map(|group| Group::new(group, calls.caller.clone()))
            .transpose()?;
        let is_in_group = group.is_some();
        let (allocated, empty) = (
            Allocated::default(),
            py.import("stepkeep._tensors.allocation")?,
        );
        let allocator =
            allocated.allocator(calls.caller.clone(), empty.getattr("for_resume")?.unbind());
        let handle = calls.make(py, move |owned| {
            let config = settings
                .get()
                .resolve()?
                .abort_on(abort)
                .allocator(allocator);
            let checkpoint = Checkpoint::open(group.into_iter().fold(config, Config::group))?;
            let handle = checkpoint.handle();
            *owned = Owned::Checkpoint(Box::new(checkpoint));
            Ok(handle)
        })?;
        Ok(Self {
            handle,
            stop: StopHandle::default(),
            calls,
            allocated,
            is_in_group,
            cursor: OnceLock::new(),
            failed_at: OnceLock::new(),
            has_ended: AtomicBool::new(false),
        })
    }

    /// Resumes. Any error ends the run.
    fn start(&self, job: Bound<PyAny>, steps: Steps, identity: &Bound<PyAny>) -> PyResult<()> {
        let started = self.resume(job, steps, identity);
        started.inspect_err(|_| self.has_ended.store(true, Ordering::SeqCst))
    }

    /// Ends the step after `cursor` finished ones. Returns whether another is due.
    fn boundary(&self, py: Python, cursor: usize) -> PyResult<bool> {
        self.calls.make(py, move |owned| {
            let running = owned.running()?;
            let step = running
                .run
                .next_step()
                .filter(|_| running.run.cursor() == cursor);
            let step = step.ok_or_else(closed)?;
            running.wait_for_deferred();
            running.run.boundary(&mut running.job, &step)?;
            running.job.report()?;
            Ok(running.run.next_step().is_some())
        })
    }

    /// Decides whether the loop may go on after the boundary at `cursor` raised `error`.
    ///
    /// Only a storage error can pass, such as a full disk, and only if a later boundary can commit
    /// again. Ranks end together, so in a group no error passes.
    fn survives(&self, cursor: usize, error: &Bound<PyAny>) -> PyResult<bool> {
        let survives = is_storage_error(error)?
            && !self.is_in_group
            && !self.calls.is_closing()
            && self.has_next_step(error.py())?;
        if !survives {
            self.failed_at.get_or_init(|| cursor);
        }
        Ok(survives)
    }

    /// Whether a step is due, which then counts as begun.
    fn has_next_step(&self, py: Python) -> PyResult<bool> {
        self.calls
            .make(py, |owned| Ok(owned.running()?.run.next_step().is_some()))
    }

    fn flush(&self, py: Python) -> PyResult<()> {
        self.calls.make(py, |owned| {
            let Running { run, job, .. } = owned.running()?;
            run.flush(job)?;
            job.report()
        })
    }

    /// Ends the run, and returns why it stopped if it did.
    fn finish(&self, py: Python) -> PyResult<Option<String>> {
        self.calls.make(py, |owned| {
            owned.running()?.wait_for_deferred();
            let Owned::Run(mut running) = std::mem::take(owned) else {
                return Err(closed());
            };
            let outcome = running.run.finish(&mut running.job)?;
            running.job.report()?;
            Ok(match outcome {
                Outcome::Stopped { reason, .. } => Some(reason.to_string()),
                _ => None,
            })
        })
    }

    /// Waits for the commit in flight and frees the root, without calling the job.
    fn close(&self, py: Python) -> PyResult<()> {
        self.has_ended.store(true, Ordering::SeqCst);
        self.calls.close(py)
    }

    /// Closes the run as the program exits. A daemon thread that still uses it sees no error.
    fn close_at_exit(&self, py: Python) -> PyResult<()> {
        self.calls.close(py)
    }

    /// Closes the run from a finalizer, which waits only briefly.
    fn abandon(&self, py: Python) {
        self.calls.abandon(py);
    }

    fn wait_until_closed(&self, py: Python) -> PyResult<()> {
        self.calls.wait_until_closed(py)
    }

    /// How many steps are finished. A step whose boundary ended the run counts only if durable.
    #[getter]
    fn cursor(&self) -> usize {
        match self.failed_at.get() {
            Some(before) => self.durable().max(*before),
            None => self.cursor.get().map_or(0, |read| read()),
        }
    }

    #[getter]
    fn is_running(&self) -> bool {
        self.cursor.get().is_some() && !self.has_ended()
    }

    #[getter]
    fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::SeqCst)
    }

    #[getter]
    fn is_closing(&self) -> bool {
        self.calls.is_closing()
    }

    #[getter]
    fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }

    fn request_stop(&self, by_signal: bool) {
        self.stop.request(if by_signal {
            StopReason::Signal
        } else {
            StopReason::Caller
        });
    }

    fn note_failure(&self, reason: &str) {
        self.handle.note_failure(reason);
    }

    fn request_commit(&self) {
        self.handle.request_commit();
    }

    fn tick(&self, phase: Option<&str>) {
        match phase {
            Some(phase) => self.handle.tick_in(phase),
            None => self.handle.tick(),
        }
    }

    fn device_for(&self, stored: &str) -> PyResult<String> {
        Ok(self.handle.device_for(&stored.parse().raise()?).to_string())
    }

    fn log(&self, position: Option<u64>, name: &str, value: f64) -> PyResult<()> {
        self.handle.log_at(position, name, value).raise()
    }

    fn streams(&self) -> Streams {
        Streams::new(self.calls.caller.clone())
    }

    fn board(&self) -> Board {
        Board(self.handle.board())
    }

    fn sampler(&self) -> Sampler {
        Sampler(self.handle.sampler())
    }

    #[getter]
    fn stop_requested(&self) -> bool {
        self.stop.requested().is_some()
    }

    #[getter]
    fn durable(&self) -> usize {
        self.handle.stats().durable()
    }

    #[getter]
    fn mirrored(&self) -> usize {
        self.handle.stats().mirrored()
    }

    fn scratch(&self, py: Python) -> PyResult<PathBuf> {
        py.detach(|| self.handle.scratch()).raise()
    }

    fn latest(&self, py: Python, name: String) -> PyResult<Option<Stored>> {
        let handle = self.handle.clone();
        self.calls
            .read(py, move || Ok(handle.latest(&name)?.map(Stored)))
    }
}

impl Engine {
    fn resume(&self, job: Bound<PyAny>, steps: Steps, identity: &Bound<PyAny>) -> PyResult<()> {
        let py = job.py();
        let steps = steps
            .iter()
            .map(|(kind, index, name)| Step::new(kind, *index, name));
        let looper = Looper::with_stop_handle(Plan::new(steps).raise()?, self.stop.clone());
        let mut job = Job {
            object: Arc::new(job.unbind()),
            caller: self.calls.caller.clone(),
            identity: Identity::of(&from_python(identity)?).raise()?,
            allocated: self.allocated.clone(),
            raised: None,
        };
        let cursor = self.calls.make(py, move |owned| {
            let Owned::Checkpoint(checkpoint) = std::mem::take(owned) else {
                return Err(stepkeep::Error::job("the run has started already"));
            };
            let deferred = looper.deferred();
            let run = looper.with(*checkpoint).start(&mut job)?;
            let cursor = run.cursor_reader();
            let waiting = Arc::default();
            *owned = Owned::Run(Box::new(Running {
                run,
                job,
                deferred,
                waiting,
            }));
            Ok(cursor)
        })?;
        self.cursor.get_or_init(|| cursor);
        Ok(())
    }
}

impl Owned {
    fn running(&mut self) -> stepkeep::Result<&mut Running> {
        match self {
            Self::Run(running) => Ok(running),
            _ => Err(closed()),
        }
    }
}

fn closed() -> stepkeep::Error {
    stepkeep::Error::job("the run has ended; make a new Run to resume")
}

impl Running {
    fn wait_for_deferred(&self) {
        // Relaxed: calls are ordered by the lock on the run.
        if !self.waiting.swap(true, Ordering::Relaxed) {
            let (object, caller) = (self.job.object.clone(), self.job.caller.clone());
            let waiting = self.waiting.clone();
            self.deferred.wait_for(move || {
                waiting.store(false, Ordering::Relaxed);
                caller.call(move |py| object.call_method0(py, "quiesce").map(drop))
            });
        }
    }
}
