//! The supervisor: starting a job again until it is done.
//!
//! An *attempt* is one run of the command. After each, a *survey* of the roots tells whether it made
//! progress or was asked to stop, and the supervisor starts another, ends, or gives up. Under Slurm
//! all this happens inside one *allocation*, at whose end the job may be requeued.

mod allocation;
mod attempt;
mod give_up_hook;
mod inbox;
mod judge;
mod lost_output;
mod oom;
mod options;
mod presence;
mod process_tree;
mod restarts;
mod stall;
pub(super) mod survey;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde::Serialize;

use self::allocation::{Allocation, Fate};
use self::attempt::{Attempt, POLL, Signals};
pub use self::options::RunOptions;
use self::presence::Presence;
use self::process_tree::ProcessTree;
use self::restarts::Restarts;
use self::survey::Survey;
use super::{job_roots, root_at};
use crate::events::{self, Event};
use crate::looper::STOPPED;
use crate::monitor::LastSeen;
use crate::monitor::notice::Notice;
use crate::store::Root;
use crate::sys::host::Liveness;
use crate::{Result, Signal, workers};

/// How often to look whether another writer still holds the root.
const HOLDER_POLL: Duration = Duration::from_secs(1);

/// How [`run`] ended.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Ran {
    /// 0 if the job finished, 75 if it stopped, and 1 if it was given up. After a signal it is the
    /// job's own, or 128 and the number of the signal that ended it.
    pub exit_code: u8,
    /// How often the job was started.
    pub attempts: u32,
    /// Why it was given up, if it was.
    pub failure: Option<String>,
    /// What it was doing then.
    pub last_seen: Option<LastSeen>,
    /// Whether the job is back in Slurm's queue.
    pub requeued: bool,
}

/// Runs `command`, which must checkpoint into `root`, and runs it again after a crash, a kill or
/// a stall, until it exits with 0 or 75. By default, three attempts in a row with no new commit
/// end it.
///
/// `signals` is polled for a signal to pass on. After one, the job is not started again. Each
/// restart is a warning.
///
/// # Errors
///
/// [`Busy`](crate::Error::Busy) if a live run on this host holds the root.
/// [`Storage`](crate::Error::Storage) if the command cannot be started, or Slurm does not answer.
/// [`Invalid`](crate::Error::Invalid) if a requeue was asked for and the job does not allow one.
pub fn run(
    root: impl AsRef<Path>,
    command: &mut Command,
    options: &RunOptions,
    mut signals: impl FnMut() -> Option<Signal>,
) -> Result<Ran> {
    let (given, root) = (root.as_ref(), root_at(root.as_ref())?);
    let ran = Supervision::begin(&root, given, options).and_then(|s| s.run(command, &mut signals));
    let failure = match &ran {
        Ok(ran) => ran.failure.clone(),
        Err(error) => Some(error.to_string()),
    };
    if let Some((hook, failure)) = options.on_give_up.as_ref().zip(failure) {
        give_up_hook::run(hook, &root.path, &failure);
    }
    ran
}

/// In a job that is about to exit with an error: tells the [`run`] that started it, if one did,
/// which puts the reason into the journal. Python does this for an uncaught exception.
pub fn report_failure(reason: &str) {
    Notice::Failed(events::shortened(reason)).send();
}

/// Why no further attempt is made here.
enum Conclusion {
    Finished,
    /// By a person, so for good. With the exit code.
    Stopped(u8),
    /// The work is to go on later. With the exit code.
    Unfinished(u8),
    GaveUp(String),
}

struct Supervision<'a> {
    root: &'a Root,
    options: &'a RunOptions,
    allocation: Option<Allocation>,
    presence: Presence,
    restarts: Restarts<'a>,
    /// As of the end of the last attempt.
    survey: Survey,
    attempts: u32,
    /// How the last attempt ended, if badly, and what it was doing.
    last_failure: Option<String>,
    last_seen: Option<LastSeen>,
    /// Whether the root was last seen with another job, whose journal is not ours to add to.
    is_occupied: bool,
    /// The last run that was over when this supervisor began.
    earlier_run: Option<String>,
    dying: Option<ProcessTree>,
}

impl<'a> Supervision<'a> {
    fn begin(root: &'a Root, given: &Path, options: &'a RunOptions) -> Result<Self> {
        if let orphans @ 1.. = process_tree::end_orphans(root, &job_roots::writers(root)?) {
            events::warn(&format!(
                "ended what an earlier `stepkeep run` left running ({orphans} processes)"
            ));
        }
        let holder = job_roots::writers(root)?.live;
        if let Some(holder) = &holder {
            if root.host.liveness(&holder.process) == Liveness::Alive {
                return Err(holder.busy(root));
            }
            // One on another host may have just died.
            let (pid, host) = (holder.process.pid, &holder.process.host);
            events::warn(&format!(
                "waiting for pid {pid} on {host} to leave the root"
            ));
        }
        let survey = Survey::of(root);
        let allocation = (options.requeue.then(|| Allocation::find(given, &survey))).transpose()?;
        let is_over = |run: &&String| holder.is_none() || !job_roots::attempts(root).contains(run);
        Ok(Self {
            earlier_run: survey.last_run().filter(is_over).cloned(),
            root,
            options,
            presence: Presence::announce(root, allocation.as_ref().map(|a| a.number))?,
            allocation,
            restarts: Restarts::new(options),
            survey,
            attempts: 0,
            last_failure: None,
            last_seen: None,
            is_occupied: holder.is_some(),
            dying: None,
        })
    }

    fn run(mut self, command: &mut Command, signals: Signals) -> Result<Ran> {
        let conclusion = self.attempt_until_done(command, signals);
        let concluded = conclusion.and_then(|conclusion| self.conclude(conclusion));
        let given_up = match &concluded {
            Ok((_, failure)) => failure.clone(),
            Err(error) => Some(format!("giving up: {error}")),
        };
        if let Some(message) = given_up {
            self.record(Event::new("supervisor_gave_up", 0, message));
        }
        let requeued = self.allocation.is_some_and(|a| a.is_requeued());
        self.presence.leave(requeued);
        self.dying.into_iter().for_each(ProcessTree::end);
        workers::reclaim_abandoned();
        let (exit_code, failure) = concluded?;
        Ok(Ran {
            exit_code,
            attempts: self.attempts,
            last_seen: self.last_seen.filter(|_| failure.is_some()),
            failure,
            requeued,
        })
    }

    fn attempt_until_done(
        &mut self,
        command: &mut Command,
        signals: Signals,
    ) -> Result<Conclusion> {
        let mut wait = Duration::ZERO;
        loop {
            if let Some(conclusion) = self
                .pause(wait, signals)
                .or_else(|| self.await_root(signals))
            {
                return Ok(conclusion);
            }
            workers::reclaim_abandoned();
            lost_output::replace_if_lost(command);
            self.attempts += 1;
            let attempt =
                Attempt::start(self.root, command, self.options, self.allocation.as_mut());
            let exit = attempt?.watch(signals)?;
            match self.judge(exit, signals) {
                Ok(next) => wait = next,
                Err(conclusion) => return Ok(conclusion),
            }
        }
    }

    /// Waits before an attempt, and says if there is to be none.
    fn pause(&mut self, wait: Duration, signals: Signals) -> Option<Conclusion> {
        let began = Instant::now();
        loop {
            if self.presence.is_asked_to_stop() {
                return Some(Conclusion::Stopped(STOPPED));
            }
            if signals().is_some() {
                return Some(Conclusion::Unfinished(STOPPED));
            }
            let is_waiting = began.elapsed() < wait;
            let allocation = self
                .allocation
                .as_mut()
                .filter(|_| self.attempts > 0 || is_waiting);
            if allocation.is_some_and(|a| {
                if is_waiting || self.is_occupied {
                    a.is_out_of_time()
                } else {
                    a.is_over()
                }
            }) {
                return Some(Conclusion::Unfinished(STOPPED));
            }
            if !is_waiting {
                return None;
            }
            std::thread::sleep(POLL);
        }
    }

    /// Waits until another job has left the root, and says if there is to be no attempt. One that
    /// began sooner could open the root just as that job finishes, and both would export.
    fn await_root(&mut self, signals: Signals) -> Option<Conclusion> {
        if !self.is_occupied {
            return None;
        }
        while let Some(holder) = self.holder() {
            if let Err(why) = self.restarts.keep_waiting() {
                self.last_failure = Some(holder.busy(self.root).to_string());
                return Some(Conclusion::GaveUp(why));
            }
            if let Some(conclusion) = self.pause(HOLDER_POLL, signals) {
                return Some(conclusion);
            }
        }
        self.survey = Survey::of(self.root);
        if self.survey.last_run() != self.earlier_run.as_ref()
            && self.survey.has_ended_well()
            && !job_roots::writers(self.root).is_ok_and(|w| w.died)
        {
            self.last_failure = None;
            let why = "another job has finished the run, and may be writing its output";
            return Some(Conclusion::GaveUp(why.into()));
        }
        self.is_occupied = false;
        self.pause(Duration::ZERO, signals)
    }

    /// Requeues the job if that is due. Returns the exit code, and why the job was given up.
    fn conclude(&mut self, conclusion: Conclusion) -> Result<(u8, Option<String>)> {
        let why = match (conclusion, &mut self.allocation) {
            (Conclusion::Finished, allocation) => {
                allocation.iter().for_each(Allocation::remove_note);
                return Ok((0, None));
            }
            (Conclusion::Stopped(code), allocation) => {
                // Slurm may have requeued it, and the next allocation has to stop too.
                allocation.as_mut().map(Allocation::refresh);
                self.record_stop();
                return Ok((code, None));
            }
            (Conclusion::Unfinished(code), None) => return Ok((code, None)),
            (Conclusion::Unfinished(code), Some(allocation)) => {
                let steps = self.survey.steps();
                match allocation.requeue(&self.survey)? {
                    Fate::Requeued => {
                        let failure = self.last_failure.as_ref().filter(|_| self.dying.is_some());
                        let failure = failure.map_or(String::new(), |how| format!("{how}; "));
                        events::warn(&format!("{failure}requeued, with {steps} steps durable"));
                        return Ok((STOPPED, None));
                    }
                    Fate::Cancelled => return Ok((code, None)),
                    Fate::NoProgress => format!(
                        "this allocation got no further than the last ({steps} steps are durable in {})",
                        self.root.path.display()
                    ),
                }
            }
            (Conclusion::GaveUp(why), _) => why,
        };
        let how = self.last_failure.as_ref();
        let how = how.map_or(String::new(), |how| format!(": {how}"));
        Ok((1, Some(format!("giving up, as {why}{how}"))))
    }

    /// Makes `status` say that an operator stopped the job, if no run was there to hear of it.
    fn record_stop(&self) {
        if self.presence.is_asked_to_stop() {
            let is_news = !self.is_occupied && self.survey.record_stop();
            if is_news || self.attempts == 0 {
                events::warn("an operator asked for a stop, so the job is not started again");
            }
        }
    }

    fn record(&self, event: Event) {
        if let Some(job) = self.survey.furthest().filter(|_| !self.is_occupied) {
            job.record(event, true);
        }
    }
}
