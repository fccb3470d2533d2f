//! One run of the command, from its start until it ends or has to be ended.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, SystemTime};

use super::allocation::Allocation;
use super::inbox::Inbox;
use super::oom::OomCounters;
use super::options::RunOptions;
use super::process_tree::ProcessTree;
use super::stall::Stall;
use crate::events::Cause;
use crate::looper::STOPPED;
use crate::operate::job_roots;
use crate::store::Root;
use crate::{Result, Signal, slurm};

/// How often the supervisor looks at its job and for signals.
pub(super) const POLL: Duration = Duration::from_millis(100);

/// Gives the next signal to pass on, if one has come.
pub(super) type Signals<'a> = &'a mut dyn FnMut() -> Option<Signal>;

/// How an attempt ended.
pub(super) struct Exit {
    /// The job's exit code, or 128 and its signal. It is 75 if the supervisor killed it.
    pub(super) code: u8,
    /// What went wrong, in words that follow "the job".
    pub(super) failure: Option<(Cause, String)>,
    /// The last signal that was passed on.
    pub(super) signal: Option<Signal>,
    pub(super) inbox: Inbox,
    /// Processes that were killed for the time limit. Waiting for them could take too long.
    pub(super) dying: Option<ProcessTree>,
}

pub(super) struct Attempt<'a> {
    root: &'a Root,
    allocation: Option<&'a mut Allocation>,
    processes: ProcessTree,
    inbox: Inbox,
    stall: Option<Stall>,
    oom: OomCounters,
    signal: Option<Signal>,
}

/// Why the supervisor ends a job.
enum Intervention {
    Stalled(String),
    OutOfTime,
}

impl<'a> Attempt<'a> {
    pub(super) fn start(
        root: &'a Root,
        command: &mut Command,
        options: &RunOptions,
        allocation: Option<&'a mut Allocation>,
    ) -> Result<Self> {
        // For a job in a container that has no `squeue`.
        let end = allocation.as_ref().and_then(|allocation| allocation.end());
        if let Some(Ok(end)) = end.map(|end| end.duration_since(SystemTime::UNIX_EPOCH)) {
            command.env(slurm::END_TIME, end.as_secs().to_string());
        }
        Ok(Self {
            root,
            allocation,
            inbox: Inbox::new(root, command),
            stall: Stall::new(options.stall, root),
            oom: OomCounters::new(Path::new("/")),
            signal: None,
            processes: ProcessTree::start(root, command)?,
        })
    }

    pub(super) fn watch(mut self, signals: Signals) -> Result<Exit> {
        let outcome = loop {
            while let Some(signal) = signals() {
                self.processes.signal(signal.raw());
                self.passed(signal);
            }
            if let Some(exit) = self.processes.poll()? {
                break Ok(exit);
            }
            if let Some(intervention) = self.check() {
                break Err(intervention);
            }
            std::thread::sleep(POLL);
        };
        let is_out_of_time = matches!(outcome, Err(Intervention::OutOfTime));
        let (code, failure) = match outcome {
            Ok(exit) => self.exited(exit, signals),
            Err(Intervention::Stalled(how)) => (STOPPED, Some((Cause::Stall, how))),
            Err(Intervention::OutOfTime) => {
                let how = "was killed at the end of its allocation".into();
                (STOPPED, Some((Cause::Signal, how)))
            }
        };
        // What a job that ended well left running, such as an upload, may be meant to go on.
        let mut dying = failure.is_some().then_some(self.processes);
        if let Some(processes) = dying.take_if(|_| !is_out_of_time) {
            processes.end();
        }
        dying.iter().for_each(ProcessTree::kill_group);
        self.inbox.read();
        Ok(Exit {
            code,
            failure,
            signal: self.signal,
            inbox: self.inbox,
            dying,
        })
    }

    fn passed(&mut self, signal: Signal) {
        self.signal = Some(signal);
        if let Some(allocation) = &mut self.allocation {
            allocation.signalled();
        }
    }

    fn check(&mut self) -> Option<Intervention> {
        self.inbox.read();
        self.oom.poll();
        if (self.allocation.as_mut()).is_some_and(|allocation| allocation.is_out_of_time()) {
            return Some(Intervention::OutOfTime);
        }
        let how = self.stall.as_mut()?.check(self.inbox.has_opened)?;
        Some(Intervention::Stalled(how))
    }

    fn exited(&mut self, exit: ExitStatus, signals: Signals) -> (u8, Option<(Cause, String)>) {
        let code = (exit.code().or(exit.signal().map(|number| 128 + number))).unwrap_or(1) as u8;
        if matches!(code, 0 | STOPPED) {
            return (code, None);
        }
        self.outlast_wrapper(signals);
        self.inbox.read();
        let was_killed = i32::from(code) == 128 + libc::SIGKILL;
        let failure = match (exit.code(), self.inbox.error()) {
            _ if self.oom.explains(was_killed) => (
                Cause::OutOfMemory,
                "ran out of memory, and the OOM killer ended it".into(),
            ),
            (None, _) if was_killed => (Cause::Signal, "was killed (SIGKILL)".into()),
            (None, _) => (Cause::Signal, format!("ended by {exit}")),
            // A shell or `srun` gives the signal that ended its command in this way.
            (Some(129..=159), None) => {
                let signal = ExitStatus::from_raw(i32::from(code) - 128);
                (
                    Cause::Signal,
                    format!("exited with {code}, which stands for {signal}"),
                )
            }
            (Some(_), None) => (Cause::Exit, format!("exited with {code}")),
            (Some(_), Some(error)) => (Cause::Error, format!("failed: {error}")),
        };
        (code, Some(failure))
    }

    /// A shell dies of a signal that its command would have stopped for. If the run is still
    /// there, it gets the signal and its time.
    fn outlast_wrapper(&mut self, signals: Signals) -> Option<()> {
        // The whole group has had SIGINT.
        let mut pending = Some(self.signal?).filter(|signal| *signal != Signal::Int);
        let holder = || Some(job_roots::writers(self.root).ok()?.live?.process.pid);
        let pid = self.processes.sruns().pop().or_else(holder)?;
        while self.processes.running().contains(&pid) && self.check().is_none() {
            if let Some(signal) = pending.take().or_else(&mut *signals) {
                self.processes.signal_one(pid, signal.raw());
                self.passed(signal);
            }
            std::thread::sleep(POLL);
        }
        Some(())
    }
}
