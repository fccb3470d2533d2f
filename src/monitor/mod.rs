//! Joins a board, a watchdog and a sampler to a run. No commit depends on any of it, and none of
//! it can fail the run.

mod instruments;
pub(crate) mod notice;
mod pulse;
mod pulse_writer;
mod step_usage;

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use instruments::Instruments;
pub use pulse::LastSeen;
pub(crate) use pulse::Pulse;

use self::pulse_writer::PulseWriter;
use self::step_usage::{Message, StepUsage};
use crate::events;
use crate::looper::Plan;
use crate::store::{Journal, Workspace};
use crate::sys::host::{Host, OsHost};
use crate::sys::sync;
use crate::workers::{Board, Phase, Watchdog};

/// The loop has the first, and the job's own workers can have the rest.
const SLOTS: usize = 256;
/// How long a run that ends waits for the monitor, which a GPU driver may be holding up.
const TIMEOUT: Duration = Duration::from_secs(3);

/// The loop's side. It never waits for the monitor, except when it is dropped.
pub(crate) struct Watch {
    pub(crate) instruments: Instruments,
    plan: Arc<OnceLock<Plan>>,
    /// The way to the monitor, and a channel that it hangs up when it has ended.
    monitor: Option<(Sender<Message>, Receiver<()>)>,
}

impl Watch {
    pub(crate) fn off() -> Self {
        Self {
            instruments: Instruments::idle(),
            plan: Arc::default(),
            monitor: None,
        }
    }

    pub(crate) fn start(
        workspace: &Arc<Workspace>,
        journal: &Arc<Journal>,
        stall_after: Option<Duration>,
    ) -> Self {
        let mut watch = Self::off();
        let Instruments { board, worker, .. } = &mut watch.instruments;
        // Named after the attempt, so that whoever can list the root finds it.
        match Board::create_named(workspace.token(), SLOTS) {
            Ok(created) => (*worker, *board) = (created.reside(), created),
            Err(error) => events::warn(&format!("{error}; this run will not report its phases")),
        }
        let ((sender, messages), (running, ended)) = (mpsc::channel(), mpsc::channel::<()>());
        let warnings = sender.clone();
        let watchdog = Watchdog::new(board)
            .stall_after(stall_after.unwrap_or(Duration::MAX))
            .warning_to(move |warning| drop(warnings.send(Message::Warning(warning.into()))));
        let (instruments, plan) = (watch.instruments.clone(), watch.plan.clone());
        let pulse_writer = PulseWriter {
            instruments,
            plan,
            workspace: workspace.clone(),
            stall_after,
        };
        let monitor = StepUsage::new(pulse_writer.clone(), journal.clone());
        let work = move || {
            // Apart, since a warning can wait for Python's GIL, and a reading for a driver.
            let (stop, stopped) = mpsc::channel::<()>();
            let rounds = move || pulse_writer.run(&watchdog, &stopped);
            let rounds = OsHost::new().spawn("stepkeep-pulse", Box::new(rounds));
            monitor.run(&messages);
            drop((stop, rounds, running));
        };
        match sync::spawn("stepkeep-watch", work) {
            Ok(_) => watch.monitor = Some((sender, ended)),
            Err(error) => events::warn(&format!(
                "cannot watch this run: {error}; it goes on, but `stepkeep status` and `stepkeep \
                 top` will show less"
            )),
        }
        watch
    }

    pub(crate) fn restoring(&self, plan: &Plan) {
        self.enter(Phase::RESTORING);
        self.plan.get_or_init(|| plan.clone());
    }

    pub(crate) fn step_began(&self, position: usize) {
        self.instruments.worker.start_job(position as u64);
        self.send(Message::Began);
    }

    pub(crate) fn step_ended(&self, cursor: usize) {
        self.instruments.worker.tick();
        self.send(Message::Ended(cursor));
    }

    pub(crate) fn enter(&self, phase: Phase) {
        self.instruments.worker.set_phase(phase);
    }

    /// The job is outside its loop: loading, or about to export.
    pub(crate) fn idle(&self) {
        self.instruments.worker.clear();
    }

    fn send(&self, message: Message) {
        if let Some((monitor, _)) = &self.monitor {
            let _ = monitor.send(message);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((monitor, ended)) = self.monitor.take() {
            let _ = monitor.send(Message::End);
            let _ = ended.recv_timeout(TIMEOUT);
        }
        self.instruments.sampler.stop();
        self.instruments.board.close();
    }
}
