//! [`Checkpoint`]: open, prepared, closed.

use std::fmt;
use std::sync::Arc;

use super::adapter::Adapter;
use super::commit::committer::Publisher;
use super::commit::pipeline::Pipeline;
use super::config::Config;
use super::config::deadline::TimeLimit;
use super::handle::CheckpointHandle;
use super::resume::open::open;
use super::session::{Opened, Session};
use crate::events::Event;
use crate::looper::{Boundary, End, Extension, Plan, StopHandle, StopReason};
use crate::monitor::Watch;
use crate::monitor::notice::Notice;
use crate::store::{Journal, Root, Shelf};
use crate::sys::env::Env;
use crate::sys::process_local::ProcessLocal;
use crate::{Error, Result};

/// The [`Extension`] that saves a job at its boundaries and resumes it. It works for any job
/// that is an [`Adapter`].
///
/// It holds the root's lease from [`Checkpoint::open`] until the run finishes or it is dropped,
/// and may move between threads. A forked child can neither use nor release it.
pub struct Checkpoint {
    phase: ProcessLocal<Phase>,
    root: Root,
    handle: CheckpointHandle,
}

enum Phase {
    Open(Box<Opened>),
    Running(Box<Session>),
    Closed,
}

impl Checkpoint {
    /// Takes the root's lease, and creates the root if it is new. Open it before loading the
    /// job, so that a second copy learns of [`Error::Busy`] at once. It also tries the mirror, and
    /// waits for the other ranks.
    pub fn open(config: Config) -> Result<Self> {
        Self::open_with(config, Env::real())
    }

    /// Opens a root in a simulated world, where there is nothing to watch.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn open_in(config: Config, env: Env) -> Result<Self> {
        Self::open_with(config.watch(false), env)
    }

    fn open_with(mut config: Config, env: Env) -> Result<Self> {
        let began = env.host.now();
        let limit = TimeLimit::new(&config, &*env.host);
        let (writer, links) = open(&mut config, env.clone()).inspect_err(|error| {
            // Not into the journal: a root that refuses us is left untouched.
            Event::failure("checkpoint_prepare_rejected", 0, error).trace();
            Notice::not_begun(error).send();
        })?;
        let root = writer.root().clone();
        Notice::opened(&root.path, writer.workspace().token()).send();
        let shelf = Shelf::for_writer(&writer).on_disk_of(&env);
        let journal = Arc::new(Journal::new(writer.workspace().clone()));
        let watch = match config.watch {
            true => Watch::start(writer.workspace(), &journal, config.stall_after),
            false => Watch::off(),
        };
        let instruments = watch.instruments.clone();
        let publisher = Publisher::new(writer, shelf, journal, instruments, &config);
        let handle = publisher.handle.clone();
        let pipeline = Pipeline::new(publisher, watch);
        handle.note_blocked(root.host.now().saturating_sub(began));
        let phase = ProcessLocal::new(Phase::Open(Box::new(Opened {
            pipeline,
            config,
            links,
            limit,
        })));
        Ok(Self {
            phase,
            root,
            handle,
        })
    }

    /// A handle for use while and after the loop runs.
    pub fn handle(&self) -> CheckpointHandle {
        self.handle.clone()
    }

    /// Runs one of the loop's calls, and counts its time.
    fn timed<T>(&mut self, call: impl FnOnce(&mut Phase) -> Result<T>) -> Result<T> {
        let phase = self.phase.get_mut()?;
        let began = self.root.host.now();
        let outcome = call(phase);
        self.handle
            .note_blocked(self.root.host.now().saturating_sub(began));
        outcome
    }
}

impl Phase {
    fn running(&mut self) -> Result<&mut Session> {
        match self {
            Self::Running(session) => Ok(session),
            Self::Open(..) => Err(Error::invalid(
                "the checkpoint was used before it was started",
            )),
            Self::Closed => Err(Error::invalid("the checkpoint is closed")),
        }
    }
}

impl<A: Adapter + ?Sized> Extension<A> for Checkpoint {
    fn receive_stop_handle(&mut self, stop: StopHandle) {
        if let Ok(Phase::Open(opened)) = self.phase.get_mut() {
            (opened.links).stop_waiting_when(move || stop.requested().is_some());
        }
    }

    fn start(&mut self, adapter: &mut A, plan: &Plan) -> Result<Option<usize>> {
        self.timed(|phase| match std::mem::replace(phase, Phase::Closed) {
            Phase::Open(opened) => {
                let session = Session::start(*opened, adapter, plan)
                    .inspect_err(|error| _ = Notice::not_begun(error).send())?;
                let cursor = session.cursor();
                *phase = Phase::Running(Box::new(session));
                Ok(Some(cursor))
            }
            other => {
                *phase = other;
                Err(Error::invalid(
                    "a checkpoint starts only once; open the root again",
                ))
            }
        })
    }

    fn step_begins(&mut self, _: usize) {
        if let Ok(Phase::Running(session)) = self.phase.get_mut() {
            session.step_begins();
        }
    }

    fn wants_stop(&mut self) -> Option<StopReason> {
        self.timed(|phase| Ok(phase.running()?.wants_stop())).ok()?
    }

    fn boundary(&mut self, adapter: &mut A, boundary: &mut Boundary<'_>) -> Result<()> {
        self.timed(|phase| phase.running()?.boundary(adapter, boundary))
    }

    fn flush(&mut self, adapter: &mut A) -> Result<()> {
        self.timed(|phase| phase.running()?.flush(adapter))
    }

    fn finish(&mut self, adapter: &mut A, end: &End) -> Result<()> {
        self.timed(|phase| {
            phase.running()?;
            match std::mem::replace(phase, Phase::Closed) {
                Phase::Running(session) => session.finish(adapter, end),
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
