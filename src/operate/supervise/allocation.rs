//! The Slurm allocation that the supervisor runs in: when it is over, and whether to requeue.
//!
//! A job is requeued only if it has got further than ever before, or was preempted. A root on a
//! node's own disk cannot say how far earlier allocations got, so that is noted in the job's
//! comment, which Slurm keeps across a requeue. The note names its root, since a script may have
//! several stages.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use super::survey::Survey;
use crate::operate::job_roots;
use crate::slurm::{self, Job, Standing};
use crate::{Error, Result, events};

/// How long before the limit a job that has not ended is killed. Slurm would do it soon after, but
/// would end this process too.
const LEAD: Duration = Duration::from_secs(10);
/// For the calls that cannot be done without, should the controller be busy or restarting.
const TRIES: u32 = 5;
const RETRY_AFTER: Duration = Duration::from_secs(3);
const NOTE: &str = "stepkeep-progress=";

pub(super) struct Allocation {
    pub(super) number: u32,
    /// As Slurm last described it.
    job: Job,
    asked: Instant,
    restarts: u32,
    /// Stands for the root in the note.
    key: String,
    /// The most progress that is known from before this allocation.
    earlier: Progress,
    /// Whether this process has requeued the job.
    requeued: bool,
}

/// An upload counts too: on another node, only what is mirrored is left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    steps: usize,
    mirrored: usize,
}

/// What became of a job whose work is not done.
pub(super) enum Fate {
    Requeued,
    Cancelled,
    NoProgress,
}

impl Allocation {
    /// Refuses now what could not be requeued hours later.
    pub(super) fn find(root: &Path, survey: &Survey) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("cannot requeue: {why}"));
        let number = slurm::own_job()
            .ok_or_else(|| refuse("this is no Slurm job, as SLURM_JOB_ID is not set to one"))?;
        let job = insist(|| Job::ask(number))?
            .ok_or_else(|| refuse(&format!("Slurm does not know job {number}")))?;
        if !job.is_batch {
            return Err(refuse("Slurm requeues only jobs that sbatch submitted"));
        }
        if !job.can_requeue {
            return Err(refuse(
                "the job does not allow it; submit it with `sbatch --requeue`",
            ));
        }
        let key = format!("{:.8}", job_roots::digest(root));
        let note = split_note(&job.comment).1;
        let note = note.filter(|(_, noted)| *noted == key && !survey.was_rewound());
        Ok(Self {
            number,
            asked: Instant::now(),
            restarts: job.restarts,
            earlier: note.unwrap_or_default().0.or_further(survey),
            key,
            requeued: false,
            job,
        })
    }

    pub(super) fn end(&self) -> Option<SystemTime> {
        self.job.end
    }

    /// Asks Slurm. If it does not answer, its last word holds.
    pub(super) fn refresh(&mut self) -> Standing {
        if let Ok(Some(job)) = Job::ask(self.number) {
            self.job = job;
        }
        self.asked = Instant::now();
        self.standing()
    }

    fn standing(&self) -> Standing {
        match self.requeued {
            true => Standing::Requeued,
            false => self.job.standing(self.restarts),
        }
    }

    pub(super) fn is_requeued(&self) -> bool {
        self.standing() == Standing::Requeued
    }

    /// Whether the job's time is up. It asks Slurm now and then, and always before it says yes.
    pub(super) fn is_out_of_time(&mut self) -> bool {
        if self.asked.elapsed() >= slurm::ASK_EVERY || self.is_at_limit() {
            self.refresh();
        }
        self.is_at_limit()
    }

    /// One that Slurm is ending for another reason may use what time it has left to stop.
    fn is_at_limit(&self) -> bool {
        match self.standing() {
            Standing::Running | Standing::InGrace => {
                (self.job.end).is_some_and(|end| SystemTime::now() + LEAD >= end)
            }
            other => other == Standing::TimedOut,
        }
    }

    /// Whether another attempt in this allocation would be in vain.
    pub(super) fn is_over(&mut self) -> bool {
        self.refresh() != Standing::Running || self.is_at_limit()
    }

    /// Acts on a signal, after which Slurm may kill this process before the job has stopped.
    pub(super) fn signalled(&mut self) {
        if self.refresh() == Standing::Preempted {
            self.requeued = self.job.requeue().is_ok();
        }
    }

    /// Requeues the job, unless it was cancelled or another allocation would do no better.
    pub(super) fn requeue(&mut self, survey: &Survey) -> Result<Fate> {
        let reached = self.earlier.or_further(survey);
        // With no note to go by, each allocation must have added a step on average.
        let is_slow = survey.steps() <= self.restarts as usize;
        // Another root's note, as when a root's path differs from one allocation to the next.
        let is_astray = split_note(&self.job.comment).1.is_some() && !self.has_note();
        insist(|| {
            let standing = self.refresh();
            match standing {
                Standing::Requeued | Standing::Cancelled => {}
                Standing::Running | Standing::TimedOut if reached == self.earlier => {
                    return Ok(Fate::NoProgress);
                }
                Standing::Running if is_astray && is_slow => return Ok(Fate::NoProgress),
                Standing::Running if !self.note(reached) && is_slow => return Ok(Fate::NoProgress),
                Standing::TimedOut if is_slow && !self.has_note() => {
                    return Ok(Fate::NoProgress);
                }
                // Slurm changes no comment of a job that has ended.
                Standing::TimedOut => self.job.requeue().map(|()| _ = self.note(reached))?,
                _ => self.job.requeue()?,
            }
            if !matches!(standing, Standing::Requeued | Standing::Cancelled) {
                self.job = Job::ask(self.number)?.unwrap_or_else(|| self.job.clone());
            }
            match self.standing() {
                Standing::Requeued => Ok(Fate::Requeued),
                Standing::Cancelled => Ok(Fate::Cancelled),
                // Its time ran out just before the request, which then did nothing.
                _ => Err(Error::system(
                    format!("requeue job {}", self.job.name),
                    std::io::Error::other("Slurm took the request, and did not act on it"),
                )),
            }
        })
    }

    fn has_note(&self) -> bool {
        (split_note(&self.job.comment).1).is_some_and(|(_, key)| key == self.key)
    }

    /// Returns whether Slurm took the note.
    fn note(&self, Progress { steps, mirrored }: Progress) -> bool {
        let (own, _) = split_note(&self.job.comment);
        let comment = format!("{own} {NOTE}{steps}/{mirrored}@{}", self.key);
        let noted = self.job.set_comment(comment.trim_start());
        let warn = |error: &Error| {
            events::warn(&format!(
                "{error}; the job's progress is not noted in Slurm"
            ));
        };
        noted.inspect_err(warn).is_ok()
    }

    /// Gives the job its own comment back.
    pub(super) fn remove_note(&self) {
        if self.has_note() {
            let _ = self.job.set_comment(split_note(&self.job.comment).0);
        }
    }
}

impl Progress {
    fn or_further(self, survey: &Survey) -> Self {
        Self {
            steps: self.steps.max(survey.steps()),
            mirrored: self.mirrored.max(survey.mirrored()),
        }
    }
}

/// A comment's own text, and the progress that is noted after it, with its root's key.
fn split_note(comment: &str) -> (&str, Option<(Progress, &str)>) {
    let parts = comment.rsplit_once(NOTE).and_then(|(own, note)| {
        let (note, key) = note.split_once('@')?;
        let (steps, mirrored) = note.split_once('/')?;
        let (steps, mirrored) = (steps.parse().ok()?, mirrored.parse().ok()?);
        Some((own.trim_end(), Some((Progress { steps, mirrored }, key))))
    });
    parts.unwrap_or((comment, None))
}

fn insist<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        match call() {
            Err(Error::Storage { cause, .. }) if cause.kind() != std::io::ErrorKind::NotFound => {
                std::thread::sleep(RETRY_AFTER);
            }
            outcome => return outcome,
        }
    }
    call()
}
