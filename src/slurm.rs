//! Asking Slurm about a job, and requeueing it, through its commands.

use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use crate::sys::subprocess;
use crate::{Error, Result};

/// The Unix time at which the job ends. Slurm sets it from 23.02 on, and only at the start.
pub(crate) const END_TIME: &str = "SLURM_JOB_END_TIME";
/// The least time between two routine questions, since each is a call to the cluster's controller.
pub(crate) const ASK_EVERY: Duration = Duration::from_secs(30);
/// A little above Slurm's own default `MessageTimeout`.
const TIMEOUT: Duration = Duration::from_secs(12);

const FIELDS: [&str; 11] = [
    "JobID",
    "ArrayJobID",
    "ArrayTaskID",
    "State",
    "Reason",
    "EndTime",
    "PreemptTime",
    "RestartCnt",
    "Requeue",
    "BatchFlag",
    "Comment",
];
/// Ends each field. A comment can hold any printable character.
const SEPARATOR: char = '\x1f';

/// The number of the job that this process runs in. Each task of an array has its own.
pub(crate) fn own_job() -> Option<u32> {
    std::env::var("SLURM_JOB_ID").ok()?.trim().parse().ok()
}

/// A job, as the controller described it at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Job {
    /// What names this job alone. One task of an array has the array's number, which to `scontrol`
    /// means every task, so a task goes by `ARRAY_TASK`.
    pub(crate) name: String,
    state: String,
    reason: String,
    /// When its time is up, or was when it ended. `None` if it has no limit.
    pub(crate) end: Option<SystemTime>,
    preempted: Option<SystemTime>,
    pub(crate) restarts: u32,
    pub(crate) can_requeue: bool,
    pub(crate) is_batch: bool,
    pub(crate) comment: String,
}

/// What has become of one allocation of a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Running,
    /// Chosen for preemption, and in its grace time.
    InGrace,
    /// Ended for another job's sake, and not put back in the queue.
    Preempted,
    TimedOut,
    /// Back in the queue, by Slurm's doing or a person's.
    Requeued,
    /// Ended in any other way, such as by `scancel`.
    Cancelled,
}

impl Job {
    /// `None` if Slurm no longer knows the job.
    pub(crate) fn ask(number: u32) -> Result<Option<Self>> {
        let format = FIELDS.map(|field| format!("{field}:{SEPARATOR}")).join(",");
        let mut squeue = Command::new("squeue");
        squeue.args(["--noheader", "--all", "--states=all", "--Format", &format]);
        // A user's defaults would filter the job out, or change how its times are written.
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("SQUEUE_") {
                squeue.env_remove(name);
            }
        }
        squeue.env("SLURM_TIME_FORMAT", "%s");
        match call(squeue.arg(format!("--jobs={number}"))) {
            Ok(listing) => Ok(Self::find(&listing, number)),
            Err(error) if error.to_string().contains("Invalid job id") => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The listing has all the tasks of an array, if `number` is also the array's.
    pub(crate) fn find(listing: &str, number: u32) -> Option<Self> {
        let fields = Vec::from_iter(listing.split(SEPARATOR).map(str::trim));
        let mut jobs = fields.as_chunks::<{ FIELDS.len() }>().0.iter();
        let [
            id,
            array,
            task,
            state,
            reason,
            end,
            preempted,
            restarts,
            requeue,
            batch,
            comment,
        ] = *jobs.find(|[id, ..]| id.parse() == Ok(number))?;
        Some(Self {
            name: (task.parse()).map_or(id.into(), |task: u32| format!("{array}_{task}")),
            state: state.into(),
            reason: reason.into(),
            end: unix_time(end),
            preempted: unix_time(preempted),
            restarts: restarts.parse().ok()?,
            can_requeue: requeue != "0",
            is_batch: batch != "0",
            comment: if comment == "(null)" { "" } else { comment }.into(),
        })
    }

    /// Whether it runs now, or may again.
    pub(crate) fn is_active(&self) -> bool {
        let waits = ["PENDING", "COMPLETING", "REQUEUE"];
        self.is_running() || waits.iter().any(|state| self.state.starts_with(state))
    }

    pub(crate) fn is_running(&self) -> bool {
        ["RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING"].contains(&&*self.state)
    }

    /// That of the allocation which began after this many restarts.
    pub(crate) fn standing(&self, restarts: u32) -> Standing {
        // While its processes end, a job is `COMPLETING` whatever the cause. Slurm stamps the
        // preemption again as it ends the job, so an older stamp means `scancel` in the grace time.
        let ended_by_preemption = (self.preempted.zip(self.end))
            .is_some_and(|(stamp, end)| end <= stamp + Duration::from_secs(1));
        match () {
            () if self.restarts > restarts => Standing::Requeued,
            () if self.is_running() && self.preempted.is_some() => Standing::InGrace,
            () if self.is_running() => Standing::Running,
            () if ended_by_preemption => Standing::Preempted,
            () if self.state == "TIMEOUT" || self.reason == "TimeLimit" => Standing::TimedOut,
            () => Standing::Cancelled,
        }
    }

    /// Puts the job back in the queue. Slurm then ends its processes, this one among them.
    ///
    /// A job that was running is requeued only if it still is, since a plain request would bring
    /// back one that `scancel` has ended meanwhile. So success does not say that it was requeued.
    pub(crate) fn requeue(&self) -> Result<()> {
        let mut scontrol = Command::new("scontrol");
        (scontrol.arg("requeue")).args(self.is_running().then_some("Incomplete"));
        call(scontrol.arg(&self.name)).map(drop)
    }

    pub(crate) fn set_comment(&self, comment: &str) -> Result<()> {
        let fields = [format!("JobId={}", self.name), format!("Comment={comment}")];
        call(Command::new("scontrol").arg("update").args(fields)).map(drop)
    }
}

/// Sends a signal to the tasks that an `srun` on this host has started in our job. Returns `false`
/// if it has none that Slurm knows of.
pub(crate) fn signal_tasks(host: &str, srun: u32, signal: i32) -> bool {
    let list = |job| call(Command::new("scontrol").args(["-o", "show", "step", &format!("{job}")]));
    let Some(Ok(listing)) = own_job().map(list) else {
        return false;
    };
    let Some(step) = step_of(&listing, host, srun) else {
        return false;
    };
    // It is refused if Slurm is ending the job, and has therefore signalled the tasks itself.
    let _ = call(Command::new("scancel").args([&format!("--signal={signal}"), step]));
    true
}

fn step_of<'a>(listing: &'a str, host: &str, srun: u32) -> Option<&'a str> {
    let is_its = |line: &&str| {
        let mut origins = line
            .split(' ')
            .filter_map(|f| f.strip_prefix("SrunHost:Pid="));
        (origins
            .next_back()
            .and_then(|origin| origin.split_once(':')))
        .is_some_and(|(name, pid)| {
            name.split('.').next() == host.split('.').next() && pid.parse() == Ok(srun)
        })
    };
    let line = listing.lines().find(is_its)?;
    line.split(' ').next()?.strip_prefix("StepId=")
}

/// `None` for Slurm's words, such as `NONE` and `N/A`.
pub(crate) fn unix_time(text: &str) -> Option<SystemTime> {
    // No real time is near the upper bound, and sums of the others cannot overflow.
    let seconds = (text.trim().parse().ok()).filter(|seconds| (1..1 << 40).contains(seconds))?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
}

/// Runs one of Slurm's commands, and returns what it printed.
fn call(command: &mut Command) -> Result<String> {
    let action = format!("run {}", command.get_program().display());
    let mut run = || {
        let (out, err) = (Stdio::piped(), Stdio::piped());
        let child = (command.stdin(Stdio::null()).stdout(out).stderr(err)).spawn()?;
        match subprocess::wait_within(child, TIMEOUT)? {
            Some(output) if output.is_success() => Ok(output.stdout),
            Some(output) => Err(io::Error::other(
                Vec::from_iter(output.stderr.lines()).join("; "),
            )),
            None => Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "Slurm does not answer",
            )),
        }
    };
    run().map_err(|cause| Error::system(action, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(listing: &str, number: u32) -> Option<Job> {
        Job::find(&listing.replace('|', "\x1f"), number)
    }

    #[test]
    fn task_that_has_its_arrays_number_is_named_apart_from_the_array() {
        let listing = "8|7|0|RUNNING|None|100|N/A|0|1|1|two\nlines|\n\
                       7|7|1|RUNNING|None|200|N/A|2|1|1|(null)|\n";
        let job = find(listing, 7).unwrap();
        assert_eq!((&*job.name, job.restarts, &*job.comment), ("7_1", 2, ""));
        assert_eq!(job.end, unix_time("200"));
        assert_eq!(find(listing, 8).unwrap().comment, "two\nlines");
        assert_eq!([find(listing, 9), find("7|7|", 7)], [None, None]);

        let alone = find("7|7|N/A|RUNNING|None|NONE|N/A|0|0|1|(null)|\n", 7).unwrap();
        assert_eq!(
            (&*alone.name, alone.end, alone.can_requeue),
            ("7", None, false)
        );
    }

    #[test]
    fn step_is_found_by_the_host_and_pid_of_its_srun() {
        let listing = "StepId=2_0.batch Name=batch SrunHost:Pid=(null):0\n\
                       StepId=2_0.0 Name=python SrunHost:Pid=node1:83\n\
                       StepId=2_1.0 Name=python SrunHost:Pid=node2:83\n";
        assert_eq!(step_of(listing, "node2.example", 83), Some("2_1.0"));
        assert_eq!(step_of(listing, "node1", 8), None);
    }

    #[test]
    fn the_ways_that_an_allocation_ends_are_told_apart() {
        for (fields, standing) in [
            ("RUNNING|None|100|N/A|1", Standing::Running),
            ("RUNNING|None|100|70|1", Standing::InGrace),
            ("COMPLETING|None|100|100|1", Standing::Preempted),
            ("COMPLETING|None|100|70|1", Standing::Cancelled),
            ("COMPLETING|None|100|N/A|1", Standing::Cancelled),
            ("COMPLETING|TimeLimit|100|N/A|1", Standing::TimedOut),
            ("COMPLETING|None|100|100|2", Standing::Requeued),
        ] {
            let job = find(&format!("7|7|N/A|{fields}|1|1||"), 7).unwrap();
            assert_eq!(job.standing(1), standing, "{fields}");
        }
    }
}
