//! One run: its checkpoint and its loop.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use stepkeep::{
    Checkpoint, CheckpointHandle, Config, Deferred, Identity, Looper, Outcome, Plan, Run,
};
use stepkeep::{Step, StopHandle, StopReason};

use crate::errors::Raise;
use crate::events;
use crate::monitor::usage::Sampler;
use crate::monitor::workers::Board;
use crate::run::calls::Calls;
use crate::run::group::Group;
use crate::run::job::Job;
use crate::run::settings::Settings;
use crate::values::artifacts::Stored;
use crate::values::tree::from_python;

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Engine {
    handle: CheckpointHandle,
    stop: StopHandle,
    calls: Calls<Phase>,
}

#[derive(Default)]
enum Phase {
    Open(Box<Checkpoint>),
    Running(Box<Running>),
    #[default]
    Closed,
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
        let handle = calls.make(py, move |phase| {
            let config = settings.get().resolve()?.abort_on(abort);
            let checkpoint = Checkpoint::open(group.into_iter().fold(config, Config::group))?;
            let handle = checkpoint.handle();
            *phase = Phase::Open(Box::new(checkpoint));
            Ok(handle)
        })?;
        Ok(Self {
            handle,
            stop: StopHandle::default(),
            calls,
        })
    }

    /// Resumes, and returns the cursor.
    fn start(
        &self,
        job: Bound<PyAny>,
        steps: Vec<(String, usize, String)>,
        identity: &Bound<PyAny>,
    ) -> PyResult<usize> {
        let py = job.py();
        let steps = steps
            .iter()
            .map(|(kind, index, name)| Step::new(kind, *index, name));
        let looper = Looper::with_stop_handle(Plan::new(steps).raise()?, self.stop.clone());
        let mut job = Job {
            object: Arc::new(job.unbind()),
            caller: self.calls.caller.clone(),
            identity: Identity::of(&from_python(identity)?).raise()?,
            raised: None,
        };
        self.calls.make(py, move |phase| {
            let Phase::Open(checkpoint) = std::mem::take(phase) else {
                return Err(stepkeep::Error::job("the run has started already"));
            };
            let deferred = looper.deferred();
            let run = looper.with(*checkpoint).start(&mut job)?;
            let cursor = run.cursor();
            let waiting = Arc::default();
            *phase = Phase::Running(Box::new(Running {
                run,
                job,
                deferred,
                waiting,
            }));
            Ok(cursor)
        })
    }

    /// Ends the step after `cursor` finished ones. Returns whether another is due.
    fn boundary(&self, py: Python, cursor: usize) -> PyResult<bool> {
        self.calls.make(py, move |phase| {
            let running = phase.running()?;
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

    /// Whether a step is due, which then counts as begun.
    fn has_next_step(&self, py: Python) -> PyResult<bool> {
        self.calls
            .make(py, |phase| Ok(phase.running()?.run.next_step().is_some()))
    }

    fn flush(&self, py: Python) -> PyResult<()> {
        self.calls.make(py, |phase| {
            let Running { run, job, .. } = phase.running()?;
            run.flush(job)?;
            job.report()
        })
    }

    /// Ends the run, and returns why it stopped if it did.
    fn finish(&self, py: Python) -> PyResult<Option<String>> {
        self.calls.make(py, |phase| {
            phase.running()?.wait_for_deferred();
            let Phase::Running(mut running) = std::mem::take(phase) else {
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
        self.calls.close(py)
    }

    /// Closes the run from a finalizer, which waits only briefly.
    fn abandon(&self, py: Python) {
        self.calls.abandon(py);
    }

    fn wait_until_closed(&self, py: Python) -> PyResult<()> {
        self.calls.wait_until_closed(py)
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

impl Phase {
    fn running(&mut self) -> stepkeep::Result<&mut Running> {
        match self {
            Self::Running(running) => Ok(running),
            _ => Err(closed()),
        }
    }
}

fn closed() -> stepkeep::Error {
    stepkeep::Error::job("the run has ended")
}

impl Running {
    fn wait_for_deferred(&self) {
        // Relaxed: calls are ordered by the lock on the phase.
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
