//! The supervisor: starting a job again until it is done.
//!
//! An *attempt* is one run of the command. After each, a *survey* of the roots tells whether it made
//! progress or was asked to stop, and the supervisor starts another, ends, or gives up. Under Slurm
//! all this happens inside one *allocation*, at whose end the job may be requeued.

mod allocation;
mod attempt;
mod hook;
mod inbox;
mod oom;
mod options;
mod presence;
mod process_tree;
mod restarts;
pub(super) mod roots;
mod stall;
mod terminal;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde::Serialize;

use self::allocation::{Allocation, Fate};
use self::attempt::{Attempt, Ending};
pub use self::options::RunOptions;
use self::presence::Presence;
pub(crate) use self::presence::Restarter;
pub(super) use self::presence::Supervisor;
use self::process_tree::ProcessTree;
use self::restarts::Restarts;
use self::roots::{JobRoot, Survey};
use self::terminal::Terminal;
use super::{State, root_at};
use crate::events::{self, Cause, Event};
use crate::looper::STOPPED;
use crate::store::{Liveness, Root};
use crate::watch::LastSeen;
use crate::watch::reports::Report;
use crate::{Result, Signal, StopReason, workers};

const POLL: Duration = Duration::from_millis(100);

/// Gives the next signal to pass on, if one has come.
type Signals<'a> = &'a mut dyn FnMut() -> Option<Signal>;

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
/// If a live run on this host holds the root, if the command cannot be started, or if a requeue
/// was asked for and Slurm cannot do it.
pub fn run(
    root: impl AsRef<Path>,
    command: &mut Command,
    options: &RunOptions,
    mut signals: impl FnMut() -> Option<Signal>,
) -> Result<Ran> {
    let root = root_at(root.as_ref())?;
    let ran = Supervision::begin(&root, options).and_then(|s| s.run(command, &mut signals));
    let failure = match &ran {
        Ok(ran) => ran.failure.clone(),
        Err(error) => Some(error.to_string()),
    };
    if let Some((hook, failure)) = options.on_give_up.as_ref().zip(failure) {
        hook::run(hook, &root.path, &failure);
    }
    ran
}

/// In a job that is about to exit with an error: tells the [`run`] that started it, if one did,
/// which puts the reason into the journal. Python does this for an uncaught exception.
pub fn report_failure(reason: &str) {
    Report::Failed(events::shortened(reason)).send();
}

/// Why no further attempt is made here.
enum Verdict {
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
    /// Whether another writer held the root then, whose journal is not ours to add to.
    is_held: bool,
    dying: Option<ProcessTree>,
}

impl<'a> Supervision<'a> {
    fn begin(root: &'a Root, options: &'a RunOptions) -> Result<Self> {
        if let orphans @ 1.. = process_tree::end_orphans(root, &roots::writers(root)?) {
            events::warn(&format!(
                "ended what an earlier `stepkeep run` left running ({orphans} processes)"
            ));
        }
        // One on another host may have just died, which the job can judge better.
        let holder = roots::writers(root)?.live;
        if let Some(holder) = holder.filter(|h| root.host.liveness(&h.process) == Liveness::Alive) {
            return Err(holder.busy(root));
        }
        let survey = Survey::of(root);
        let allocation = (options.requeue.then(|| Allocation::find(&survey))).transpose()?;
        Ok(Self {
            root,
            options,
            presence: Presence::announce(root, allocation.as_ref().map(|a| a.number))?,
            allocation,
            restarts: Restarts::new(options),
            survey,
            attempts: 0,
            last_failure: None,
            last_seen: None,
            is_held: false,
            dying: None,
        })
    }

    fn run(mut self, command: &mut Command, signals: Signals) -> Result<Ran> {
        let verdict = self.attempt_until_verdict(command, signals);
        let concluded = verdict.and_then(|verdict| self.conclude(verdict));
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

    fn attempt_until_verdict(
        &mut self,
        command: &mut Command,
        signals: Signals,
    ) -> Result<Verdict> {
        let (mut wait, terminal) = (Duration::ZERO, Terminal::now());
        loop {
            if let Some(verdict) = self.pause(wait, signals) {
                return Ok(verdict);
            }
            workers::reclaim_abandoned();
            terminal.replace_if_hung_up(command);
            self.attempts += 1;
            let attempt =
                Attempt::start(self.root, command, self.options, self.allocation.as_mut());
            let ending = attempt?.watch(signals)?;
            match self.judge(ending) {
                Ok(next) => wait = next,
                Err(verdict) => return Ok(verdict),
            }
        }
    }

    /// Waits before an attempt, and says if there is to be none.
    fn pause(&mut self, wait: Duration, signals: Signals) -> Option<Verdict> {
        let began = Instant::now();
        loop {
            if self.presence.is_asked_to_stop() {
                return Some(Verdict::Stopped(STOPPED));
            }
            if let Some(signal) = signals() {
                return Some(Verdict::after(signal, STOPPED));
            }
            let is_waiting = began.elapsed() < wait;
            let allocation = self.allocation.as_mut().filter(|_| self.attempts > 0);
            if allocation.is_some_and(|a| {
                if is_waiting {
                    a.is_out_of_time()
                } else {
                    a.is_over()
                }
            }) {
                return Some(Verdict::Unfinished(STOPPED));
            }
            if !is_waiting {
                return None;
            }
            std::thread::sleep(POLL);
        }
    }

    /// Records how an attempt ended, and returns the wait before the next.
    fn judge(&mut self, mut ending: Ending) -> Result<Duration, Verdict> {
        self.dying = ending.dying.take();
        let now = Survey::of(self.root);
        let before = std::mem::take(&mut self.survey);
        let own = now.opened_since(&before);
        let status = own.and_then(|job| job.status.as_ref());
        let is_stopped = status.is_some_and(|status| status.state == State::Stopped);
        let reason = status.and_then(|status| status.stop_reason);
        let is_asked = reason == Some(StopReason::Operator) || self.presence.is_asked_to_stop();
        let blocked = self.blocker(&ending, own.is_some());
        // One that failed or was stopped may not have got that far.
        let was_left_alone = ending.failure.is_none() && ending.signal.is_none() && !is_asked;
        if was_left_alone && own.is_none() && !ending.inbox.has_opened {
            events::warn(&format!(
                "the job never opened {}; give `stepkeep run` the folder that it checkpoints into",
                self.root.path.display()
            ));
        }
        self.last_seen = status.and_then(|status| status.last_seen.clone());
        let failure =
            (blocked.as_ref()).map(|why| (Cause::Error, format!("could not begin: {why}")));
        let furthest = now.furthest().filter(|_| !is_stopped);
        self.last_failure = (failure.as_ref().or(ending.failure.as_ref()))
            .map(|(cause, how)| self.explain(*cause, how, own, furthest));
        let advanced = now.steps() > before.steps();
        // Again, so that what was just recorded is not taken for the next attempt's traces.
        self.survey = Survey::of(self.root);

        // Also if a launcher, such as torchrun, has turned 75 into another code.
        let code = if is_stopped { STOPPED } else { ending.code };
        // Slurm would call the job completed, because a script around it has hidden its code.
        let is_hidden = self.allocation.is_some()
            && status.is_some_and(|s| matches!(s.state, State::Stopped | State::Interrupted));
        let failure = match (&self.last_failure, ending.signal) {
            _ if ending.code == 0 && !is_hidden => return Err(Verdict::Finished),
            (_, Some(_)) if is_asked => return Err(Verdict::Stopped(code)),
            (_, Some(signal)) => return Err(Verdict::after(signal, code)),
            (Some(failure), None) if !is_asked && !is_stopped && self.dying.is_none() => failure,
            (failure, None) => {
                if let Some(failure) = failure.as_ref().filter(|_| is_asked || is_stopped) {
                    events::warn(&format!(
                        "{failure}; it was asked to stop, so it is not started again"
                    ));
                }
                return Err(match is_asked {
                    true => Verdict::Stopped(STOPPED),
                    false => Verdict::Unfinished(STOPPED),
                });
            }
        };
        let next = match blocked {
            Some(_) => self.restarts.after_block(advanced),
            None => self
                .restarts
                .after_failure(advanced, now.has_root(), &self.root.path),
        };
        let wait = next.map_err(Verdict::GaveUp)?;
        events::warn(&format!(
            "{failure}; starting it again in {} s",
            wait.as_secs()
        ));
        Ok(wait)
    }

    /// What kept an attempt that failed from beginning, if it was a busy root or an outage.
    fn blocker(&mut self, ending: &Ending, has_opened: bool) -> Option<String> {
        let reported = ending.inbox.blocked().map(String::from);
        let may_be_held = !has_opened || reported.is_some();
        let holder = may_be_held
            .then(|| roots::writers(self.root).ok()?.live)
            .flatten();
        self.is_held = holder.is_some();
        // A job in another container cannot report, and then the root has to tell.
        let seen = || Some(holder?.busy(self.root).to_string()).filter(|_| !ending.inbox.has_any());
        let has_failed = matches!(ending.failure, Some((Cause::Error | Cause::Exit, _)));
        reported.or_else(seen).filter(|_| has_failed)
    }

    /// Puts a failure into words, and into the journal unless the job has done that itself.
    /// `furthest` is `None` if the run stopped in good order, whatever its launcher made of that.
    fn explain(
        &self,
        cause: Cause,
        how: &str,
        own: Option<&JobRoot>,
        furthest: Option<&JobRoot>,
    ) -> String {
        let mut message = format!("the job {how}");
        let mut said = own.into_iter().flat_map(JobRoot::last_words);
        match said.find(|said| cause == Cause::Exit || *said == message) {
            Some(said) => message = said.into(),
            None if self.is_held => {}
            None => furthest.into_iter().for_each(|furthest| {
                let event = Event::attempt_ended(0, cause, &message);
                let event = event.with("last_seen", &self.last_seen);
                own.unwrap_or(furthest).record(event, own.is_some());
            }),
        }
        match &self.last_seen {
            Some(seen) => format!("{message} (last seen: {seen})"),
            None => message,
        }
    }

    /// Requeues the job if that is due. Returns the exit code, and why the job was given up.
    fn conclude(&mut self, verdict: Verdict) -> Result<(u8, Option<String>)> {
        let why = match (verdict, &mut self.allocation) {
            (Verdict::Finished, allocation) => {
                allocation.iter().for_each(Allocation::remove_note);
                return Ok((0, None));
            }
            (Verdict::Stopped(code), allocation) => {
                // Slurm may have requeued it, and the next allocation has to stop too.
                allocation.as_mut().map(Allocation::refresh);
                self.record_stop();
                return Ok((code, None));
            }
            (Verdict::Unfinished(code), None) => return Ok((code, None)),
            (Verdict::Unfinished(code), Some(allocation)) => {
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
            (Verdict::GaveUp(why), _) => why,
        };
        let how = self.last_failure.as_ref();
        let how = how.map_or(String::new(), |how| format!(": {how}"));
        Ok((1, Some(format!("giving up, as {why}{how}"))))
    }

    /// Makes `status` say that an operator stopped the job, if no run was there to hear of it.
    fn record_stop(&self) {
        let status = self.survey.furthest().and_then(|job| job.status.as_ref());
        let is_known = status.is_some_and(|s| s.stop_reason == Some(StopReason::Operator));
        if self.presence.is_asked_to_stop() && !is_known {
            let message = "an operator asked for a stop";
            events::warn(&format!("{message}, so the job is not started again"));
            self.record(Event::new("checkpoint_stop_requested", 0, message));
        }
    }

    fn record(&self, event: Event) {
        if let Some(job) = self.survey.furthest().filter(|_| !self.is_held) {
            job.record(event, true);
        }
    }
}

impl Verdict {
    /// Slurm never sends SIGINT by itself.
    fn after(signal: Signal, code: u8) -> Self {
        match signal {
            Signal::Int => Self::Stopped(code),
            _ => Self::Unfinished(code),
        }
    }
}
