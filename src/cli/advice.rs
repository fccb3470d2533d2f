//! What to do next, in each state and after each error. Following it never leads back to it: no
//! advice names the command that gave it, or what has just been tried in vain.

use std::path::Path;

use super::output::{count, quoted};
use crate::Error;
use crate::operate::{Flag, Restarter, State, Status};
use crate::store::rank_name;

/// The commands that the advice after an error depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tried {
    Verify,
    Repair,
    Other,
}

pub(super) fn after_error(error: &Error, tried: Tried) -> Option<String> {
    let (command, root) = match error {
        Error::Busy { root, .. } => ("stop --wait", root),
        // `verify` would only send one back to `repair`.
        Error::Corrupt { .. } if tried == Tried::Repair => {
            return Some(format!("no checkpoint is intact; {RESTORE}"));
        }
        Error::Corrupt { root, damage, .. } if damage.iter().any(|d| d.is_in_current()) => {
            ("repair", root)
        }
        Error::Corrupt { root, .. } if tried != Tried::Verify => ("verify", root),
        _ => return None,
    };
    // A mirror is no root to these commands.
    (root.is_absolute()).then(|| format!("try: stepkeep {command} {}", quoted(root)))
}

pub(super) const RESTORE: &str =
    "restore what is lost from a mirror or a copy, or start in a new root";

pub(super) fn in_state(status: &Status, root: &Path) -> String {
    let advice = match (status.state, status.restarter) {
        (State::Running, _) => while_running(status, &quoted(root)),
        (_, Some(Restarter::Supervisor { .. }))
            if status.flags.contains(&Flag::Stalled) && !was_killed_for_stall(status) =>
        {
            "the job is suspended, or its file system hangs: on its host, let it go on, or kill it \
             so that `stepkeep run` starts it again"
                .into()
        }
        (_, Some(Restarter::Supervisor { .. })) => {
            "wait: `stepkeep run` is looking after the job".into()
        }
        (_, Some(Restarter::Queued(job))) => {
            format!("wait: it was requeued. If `squeue -j {job}` does not list it, submit it again")
        }
        _ => once_ended(status, root),
    };
    match &status.mirror {
        Some(mirror) if status.flags.contains(&Flag::MirrorBehind) && !status.damaged => {
            // `push` refuses a live root.
            let url = quoted(mirror.url.as_ref());
            match status.state {
                State::Running => {
                    format!("check the mirror, which the run keeps trying; {advice}")
                }
                _ => format!(
                    "update the mirror: stepkeep push {} {url}; {advice}",
                    quoted(root)
                ),
            }
        }
        _ => advice,
    }
}

fn was_killed_for_stall(status: &Status) -> bool {
    (status.last_ending.as_ref()).is_some_and(|ending| ending.cause == "stall")
}

fn while_running(status: &Status, root: &str) -> String {
    let stalled = status.flags.contains(&Flag::Stalled);
    match &status.holder {
        // A stop would fail too, and lose the steps that wait in memory.
        _ if status.failed_commits.is_some() => {
            "fix the cause of the failing commits, and leave the run going: it tries again".into()
        }
        _ if stalled && was_killed_for_stall(status) => {
            "wait: it was started again after a stall. If it stalls again, find what it waits for"
                .into()
        }
        // It would never reach the boundary at which it stops.
        Some(holder) if stalled => format!(
            "find what it waits for, or kill the job (pid {} on {}) and run it again",
            holder.pid, holder.host
        ),
        _ if status.damaged => "wait: its next commit replaces the damaged checkpoint".into(),
        _ if status.asked_to_stop => {
            "wait: it was asked to stop, and does once its current step ends".into()
        }
        _ => format!("wait, or: stepkeep stop {root}"),
    }
}

fn once_ended(status: &Status, path: &Path) -> String {
    let (root, steps) = (quoted(path), count(status.cursor, "step"));
    let cause = status.last_ending.as_ref().map(|ending| &*ending.cause);
    let has_error = status.last_error.is_some() || status.failed_commits.is_some();
    match (status.state, cause) {
        _ if status.damaged && status.cursor == 0 => {
            format!("{RESTORE}; to see what is lost: stepkeep verify {root}")
        }
        _ if status.damaged && !has_error => format!(
            "run the job again; it falls back to an intact checkpoint. To see which: stepkeep \
             verify {root}"
        ),
        _ if has_error || cause == Some("error") => {
            "fix the cause of that error, and run the job again".into()
        }
        (_, Some("out_of_memory")) => "give the job more memory, and run it again".into(),
        (_, Some("stall")) => {
            "find what the job waited for, or allow its steps more time, and run it again".into()
        }
        _ if cause == Some("exit") || status.gave_up.is_some() => {
            "find the cause in the job's own output, fix it, and run the job again".into()
        }
        (State::Finished, _) => {
            let rank = status.ranks.first().map(|first| rank_name(first.rank));
            let root = rank.map_or(root, |rank| quoted(&path.join(rank)));
            format!("run the job again for its output, or: stepkeep export {root} --out FOLDER")
        }
        // It has been run again already.
        _ if status.flags.contains(&Flag::Dead) && status.attempts_since_commit > 1 => format!(
            "the last {} attempts committed nothing: find in the job's own output what ends them, \
             or commit more often",
            status.attempts_since_commit
        ),
        (State::Empty, _) => "run the job; it starts at the first step".into(),
        _ if status.steps == Some(status.cursor) => {
            "run the job again; it has no step left, and goes on to its output".into()
        }
        _ => format!("run the job again; it resumes after {steps}"),
    }
}
