//! Asking a job to stop.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::status::Holder;
use super::supervise::survey::Survey;
use super::supervisor_records::Supervisor;
use super::{job_roots, root_at};
use crate::store::{History, Writers, member_roots};
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(100);

/// Asks the root's live run, on this host or another, to stop at its next boundary, and returns who
/// that is. With `wait`, it returns once that run has ended.
///
/// A supervisor ([`run`](super::run)) of the root is asked too. It holds the request while its job
/// loads, and neither starts it again nor requeues it. No later job ever sees the request.
///
/// # Errors
///
/// [`Error::NotFound`] if there is neither a live run nor a supervisor.
pub fn stop(root: impl AsRef<Path>, wait: bool) -> Result<Holder> {
    ask(root.as_ref(), wait.then_some(Duration::MAX))
}

/// Asks the root's live run to [`stop`], and waits for at most `timeout` until it has ended.
///
/// # Errors
///
/// [`Error::NotFound`] if there is neither a live run nor a supervisor. [`Error::Storage`], with a
/// cause of the kind `TimedOut`, if the job is still running then; the request stands.
pub fn stop_within(root: impl AsRef<Path>, timeout: Duration) -> Result<Holder> {
    ask(root.as_ref(), Some(timeout))
}

fn ask(root: &Path, wait: Option<Duration>) -> Result<Holder> {
    let (root, began) = (&root_at(root)?, Instant::now());
    // First, so that none starts its job again between the two requests.
    let mut supervisors = Vec::new();
    for supervisor in Supervisor::all(root) {
        supervisors.extend(supervisor.ask_to_stop(root)?.then_some(supervisor));
    }
    let (members, mut live) = (job_roots::members(root)?, Vec::new());
    for member in &members {
        live.extend(Writers::of(member)?.live.map(|holder| (member, holder)));
    }
    let asked = match (live.first(), supervisors.first()) {
        // One rank tells the others.
        (Some((member, first)), _) if first.ask_to_stop(member)? => Holder::of(first),
        (_, Some(Supervisor { process, .. })) => Holder {
            pid: process.pid,
            host: process.host.clone(),
        },
        _ => {
            // Only now: a damaged `CURRENT` is no reason to let a run go on.
            (member_roots(root)?.into_iter())
                .try_for_each(|m| History::open_existing(m).map(drop))?;
            let root = root.path.display();
            return Err(Error::not_found(format!(
                "no run is live in {root}, so there is nothing to stop"
            )));
        }
    };
    // A job in Slurm's queue would not put the request on record until its next allocation.
    if live.is_empty() && !supervisors.iter().any(|s| s.is_running(root)) {
        Survey::of(root).record_stop();
    }
    let is_running = || -> Result<bool> {
        for (member, holder) in &live {
            if (Writers::of(member)?.live).is_some_and(|live| live.is_same(holder)) {
                return Ok(true);
            }
        }
        Ok(supervisors.iter().any(|s| s.is_running(root)))
    };
    while let Some(timeout) = wait
        && is_running()?
    {
        if began.elapsed() >= timeout {
            let Holder { pid, host } = asked;
            let timeout = humantime::format_duration(timeout);
            let why = format!("pid {pid} on {host} is still running; the request to stop stands");
            let cause = io::Error::new(io::ErrorKind::TimedOut, why);
            return Err(Error::system(
                format!("stop the job within {timeout}"),
                cause,
            ));
        }
        root.host.sleep(POLL);
    }
    Ok(asked)
}
