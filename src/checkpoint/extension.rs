//! [`Checkpoint`]: open, running, closed.

use std::fmt;

use super::adapter::Adapter;
use super::config::Config;
use super::handle::CheckpointHandle;
use super::resume::open::Opened;
use super::session::Session;
use crate::events::Event;
use crate::looper::{Boundary, End, Extension, Plan, StopHandle, StopReason};
use crate::monitor::notice::Notice;
use crate::store::Root;
use crate::sys::env::Env;
use crate::sys::process_local::ProcessLocal;
use crate::{Error, Result};

/// The [`Extension`] that saves a job at its boundaries and resumes it. It works for any job
/// that is an [`Adapter`].
///
/// It holds the root's lease from [`Checkpoint::open`] until the run finishes or it is dropped,
/// and may move between threads. A forked child can neither use nor release it.
pub struct Checkpoint {
    stage: ProcessLocal<Stage>,
    root: Root,
    handle: CheckpointHandle,
}

/// The checkpoint's life cycle. Each stage is a type, which has only the calls that it allows.
enum Stage {
    Open(Box<Opened>),
    Running(Box<Session>),
    Closed,
}

impl Checkpoint {
    /// Takes the root's lease, and creates the root if it is new. Open it before loading the
    /// job, so that a second copy learns of [`Error::Busy`] at once. It also tries the mirror, and
    /// waits for the other ranks.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if another run has the root, [`Error::Invalid`] for a bad setting, and
    /// [`Error::Storage`] if the disk or the mirror refuses. [`Error::Foreign`], [`Error::Corrupt`]
    /// and [`Error::NewerFormat`] say that the folder cannot be used as it is. [`Error::Exists`]
    /// and [`Error::NotFound`] come from the [resume policy](crate::Resume), and [`Error::Rank`]
    /// from another rank.
    pub fn open(config: Config) -> Result<Self> {
        Self::open_in(config, Env::real())
    }

    /// Opens a root on the real machine, or on a simulated one.
    pub(crate) fn open_in(config: Config, env: Env) -> Result<Self> {
        let began = env.host.now();
        let opened = Opened::new(config, env).inspect_err(|error| {
            // Not into the journal: a root that refuses us is left untouched.
            Event::failure("checkpoint_prepare_rejected", 0, error).trace();
            Notice::not_begun(error).send();
        })?;
        let (root, handle) = (
            opened.leased.root.clone(),
            CheckpointHandle::new(&opened.reporter),
        );
        handle.note_blocked(root.host.now().saturating_sub(began));
        Ok(Self {
            stage: ProcessLocal::new(Stage::Open(Box::new(opened))),
            root,
            handle,
        })
    }

    /// A handle for use while and after the loop runs.
    pub fn handle(&self) -> CheckpointHandle {
        self.handle.clone()
    }

    /// Runs one of the loop's calls, and counts its time.
    fn timed<T>(&mut self, call: impl FnOnce(&mut Stage) -> Result<T>) -> Result<T> {
        let stage = self.stage.get_mut()?;
        let began = self.root.host.now();
        let outcome = call(stage);
        self.handle
            .note_blocked(self.root.host.now().saturating_sub(began));
        outcome
    }
}

impl Stage {
    fn running(&mut self) -> Result<&mut Session> {
        match self {
            Self::Running(session) => Ok(session),
            Self::Open(..) => Err(Error::invalid(
                "the checkpoint was used before it was started",
            )),
            Self::Closed => Err(Error::invalid(
                "the checkpoint is closed, as its run has ended; open the root again to go on",
            )),
        }
    }
}

impl<A: Adapter + ?Sized> Extension<A> for Checkpoint {
    fn receive_stop_handle(&mut self, stop: StopHandle) {
        if let Ok(Stage::Open(opened)) = self.stage.get_mut() {
            opened.stop_waiting_when(move || stop.requested().is_some());
        }
    }

    fn start(&mut self, adapter: &mut A, plan: &Plan) -> Result<Option<usize>> {
        let handle = self.handle();
        self.timed(|stage| match std::mem::replace(stage, Stage::Closed) {
            Stage::Open(opened) => {
                let session = Session::start(*opened, handle, adapter, plan)
                    .inspect_err(|error| _ = Notice::not_begun(error).send())?;
                let cursor = session.cursor();
                *stage = Stage::Running(Box::new(session));
                Ok(Some(cursor))
            }
            other => {
                *stage = other;
                Err(Error::invalid(
                    "a checkpoint starts only once; open the root again",
                ))
            }
        })
    }

    fn step_begins(&mut self, _: usize) {
        if let Ok(Stage::Running(session)) = self.stage.get_mut() {
            session.step_begins();
        }
    }

    fn wants_stop(&mut self) -> Option<StopReason> {
        self.timed(|stage| Ok(stage.running()?.wants_stop())).ok()?
    }

    fn boundary(&mut self, adapter: &mut A, boundary: &mut Boundary<'_>) -> Result<()> {
        self.timed(|stage| stage.running()?.boundary(adapter, boundary))
    }

    fn flush(&mut self, adapter: &mut A) -> Result<()> {
        self.timed(|stage| stage.running()?.flush(adapter))
    }

    fn finish(&mut self, adapter: &mut A, end: &End) -> Result<()> {
        self.timed(|stage| {
            stage.running()?;
            match std::mem::replace(stage, Stage::Closed) {
                Stage::Running(session) => session.finish(adapter, end),
                _ => Ok(()),
            }
        })
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("root", &self.root.path)
            .finish_non_exhaustive()
    }
}
