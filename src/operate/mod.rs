//! What an operator does with a root. The `stepkeep` command is a thin layer over these calls.
//!
//! Readers take no lease and work on a live root. [`rewind`], [`repair`], [`gc`], [`push`] and
//! [`pull`] take the lease, so a live run makes them [`Busy`](crate::Error::Busy). Only `pull`
//! and `fork` create a root. Each report serializes as the command's `--json` prints it.
//!
//! # Errors
//!
//! A call that opens a root can fail in these ways, besides those that it lists:
//!
//! - [`Error::Invalid`] if the path is empty, a URL or a mirror;
//! - [`Error::NotFound`] if there is no root, and [`Error::Foreign`] if the folder is another program's;
//! - [`Error::NewerFormat`] if a later release wrote the root;
//! - [`Error::Storage`] if the file system refuses a call.

mod copy;
mod diff;
mod export;
mod fork;
mod gc;
mod group;
mod job_roots;
mod log;
mod ls;
pub(crate) mod pull;
pub(crate) mod push;
mod repair;
mod rewind;
mod show;
mod status;
mod stop;
mod supervise;
mod supervisor_records;
mod top;
mod verify;

use std::path::Path;

pub use copy::{Copied, CopyOptions};
pub use diff::{Diff, NumberPair, diff, diff_artifacts};
pub use export::{Export, ExportOptions, export};
#[cfg(any(test, fuzzing))]
pub(crate) use fork::fork_to;
pub use fork::{Fork, ForkOptions, ForkPoint, fork};
pub use gc::{Freed, Gc, KeptScratch, gc};
pub use log::{Follower, Generation, Log, LoggedEvent, LoggedNumber, Series, follow, log};
#[cfg(feature = "cli")]
pub(crate) use ls::path_text;
pub use ls::{ListOptions, ListedRoot, Listing, ls};
pub use pull::pull;
pub use push::push;
pub use repair::{Candidate, Repair, repair};
pub use rewind::{Rewind, rewind};
pub use show::{ArtifactInfo, ForkedFrom, StateEntry, StepRange, Summary, show};
pub use status::{
    Ending, FailedCommits, Flag, Holder, Mirrored, RankStatus, RetainedGeneration, State, Status,
    status,
};
pub use stop::{stop, stop_within};
pub use supervise::{Ran, RunOptions, report_failure, run};
#[cfg(feature = "cli")]
pub(crate) use supervisor_records::Restarter;
#[cfg(feature = "cli")]
pub(crate) use top::top_without_numbers;
pub use top::{Top, top};
pub use verify::{DamageFound, Verification, verify};

pub use crate::monitor::LastSeen;
use crate::store::{History, Root};
use crate::sys::env::Env;
use crate::{Error, Result, root_path};

/// How often a reader starts again because a writer has moved on.
const TRIES: usize = 100;

fn root_at(path: &Path) -> Result<Root> {
    let root = Root::new(root_path::parse(path).check()?, Env::real())?;
    if root.path.is_file() {
        return Err(root.foreign("it is a file"));
    }
    Ok(root)
}

/// Runs `read` on the root's generations, and again if it failed while a writer moved on.
fn read_steadily<T>(root: &Root, read: impl FnMut(&History) -> Result<T>) -> Result<T> {
    read_steadily_by(History::open_existing, root, read)
}

/// Like [`read_steadily`], for a `read` that needs only manifests, and so no threads.
fn read_manifests<T>(root: &Root, read: impl FnMut(&History) -> Result<T>) -> Result<T> {
    read_steadily_by(History::open_serial, root, read)
}

fn read_steadily_by<T>(
    open: fn(Root) -> Result<History>,
    root: &Root,
    mut read: impl FnMut(&History) -> Result<T>,
) -> Result<T> {
    for _ in 0..TRIES {
        let history = open(root.clone())?;
        let outcome = read(&history);
        if outcome.is_ok() || !history.is_stale()? {
            return outcome;
        }
    }
    Err(Error::not_found(format!(
        "the run in {} replaces its checkpoints faster than they can be read; stop it first",
        root.path.display()
    )))
}

/// The cursor that was asked for, or else the newest.
fn pick(history: &History, at: Option<usize>) -> Result<u64> {
    let nothing = || {
        Error::not_found(format!(
            "{} holds no checkpoint yet",
            history.root().path.display()
        ))
    };
    at.map(|at| at as u64)
        .or(history.cursors().pop())
        .ok_or_else(nothing)
}
