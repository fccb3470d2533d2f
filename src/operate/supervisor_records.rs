//! How `stepkeep stop` reaches a supervisor while no run holds the root: as the job loads, between
//! attempts, and while Slurm has it queued.
//!
//! A supervisor keeps a record under a name of its own, and looks for a request under the same
//! name, so no other supervisor ever obeys it. Under `--requeue` the name is the Slurm job's, which
//! is how a request reaches the next allocation.
//!
//! The record lies in the root. Until there is one it lies in the nearest folder above, because a
//! job may act on whether its root exists.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::job_roots;
use crate::error::IoContext;
use crate::store::Root;
use crate::sys::host::{Liveness, Process};
use crate::{Result, paths, slurm};

pub(super) const FOLDER: &str = ".stepkeep-supervisors";
pub(super) const REQUEST: &str = "stop";

/// For one on another host. It allows for a cache of attributes, and for clocks that differ.
const DEAD_AFTER: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) process: Process,
    #[serde(default)]
    pub(super) started_ms: u64,
    pub(super) renewed_ms: u64,
    pub(super) slurm_job: Option<u32>,
    /// Whether the supervisor has ended, and left its job in Slurm's queue.
    pub(super) queued: bool,
}

impl Record {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    /// In place and at one length, so that a reader always finds a record, and a full disk or a
    /// job that is removing its root meets no new file.
    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let mut options = OpenOptions::new();
        let mut file = (options.write(true).create(true).truncate(false)).open(path)?;
        file.write_all(format!("{:1024}", serde_json::to_string(self)?).as_bytes())
    }

    fn is_running(&self, root: &Root) -> bool {
        let age = Duration::from_millis(root.host.wall_ms().abs_diff(self.renewed_ms));
        match root.host.liveness(&self.process) {
            _ if self.queued => false,
            Liveness::Unknown => age < DEAD_AFTER,
            known => known == Liveness::Alive,
        }
    }

    /// Whether Slurm may start its job again. That is assumed if Slurm cannot be asked from here,
    /// since a request that nobody reads does no harm.
    fn may_run_again(&self) -> bool {
        let answer = self.slurm_job.map(slurm::Job::ask);
        answer.is_some_and(|job| job.map_or(true, |job| job.is_some_and(|job| job.is_active())))
    }
}

/// The folders that may hold a root's records, nearest first.
pub(super) fn folders(root: &Root) -> Vec<PathBuf> {
    let path = paths::resolve(&root.path);
    let above = path.ancestors().skip(1).filter_map(|above| {
        let name = job_roots::digest(path.strip_prefix(above).ok()?);
        Some(above.join(format!("{FOLDER}-{name}")))
    });
    std::iter::once(path.join(FOLDER)).chain(above).collect()
}

fn records(root: &Root) -> impl Iterator<Item = (PathBuf, Record)> {
    let entries = folders(root).into_iter().flat_map(fs::read_dir).flatten();
    let paths = entries.flatten().map(|entry| entry.path());
    let records = paths.filter(|path| path.extension().is_none());
    records.filter_map(|path| Record::read(&path).map(|record| (path, record)))
}

/// Removes a record, and its folder if that is then empty.
pub(super) fn remove(record: &Path) {
    let _ = fs::remove_file(record);
    let _ = record.parent().map(fs::remove_dir);
}

/// What may start a root's job again with no person's help.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Restarter {
    /// A supervisor that has been running since then.
    Supervisor { started_ms: u64 },
    /// This Slurm job, unless it has been cancelled since it was requeued.
    Queued(u32),
}

impl Restarter {
    /// It changes nothing, and does not ask Slurm. A job that was queued before the last attempt
    /// `began_ms`, or has been asked to stop, does not count.
    pub(super) fn of(root: &Root, began_ms: u64) -> Option<Self> {
        let of = |(path, record): (PathBuf, Record)| {
            let started_ms = record.started_ms;
            match record.queued {
                true if record.renewed_ms < began_ms => None,
                true if path.with_extension(REQUEST).exists() => None,
                true => record.slurm_job.map(Self::Queued),
                false => (record.is_running(root)).then_some(Self::Supervisor { started_ms }),
            }
        };
        let own = records(root).filter_map(of).min();
        own.or_else(|| Self::of(&job_roots::enclosing(root)?, began_ms))
    }
}

/// A supervisor, as another process finds it.
pub(super) struct Supervisor {
    pub(super) process: Process,
    path: PathBuf,
}

impl Supervisor {
    /// Those that run, or that Slurm will start again. The records of the others are removed.
    pub(super) fn all(root: &Root) -> Vec<Self> {
        let mut all = Vec::new();
        for (path, record) in records(root) {
            if record.is_running(root) || record.may_run_again() {
                let process = record.process;
                all.push(Self { process, path });
            } else {
                let _ = fs::remove_file(path.with_extension(REQUEST));
                remove(&path);
            }
        }
        all
    }

    /// Returns `false` if it has ended meanwhile.
    pub(super) fn ask_to_stop(&self, root: &Root) -> Result<bool> {
        // Its record may have moved into the root since it was found.
        for path in std::iter::once(self.path.clone()).chain(self.places(root)) {
            let request = path.with_extension(REQUEST);
            match fs::write(&request, "") {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                written => return written.at("write", &request).map(|()| true),
            }
        }
        Ok(false)
    }

    pub(super) fn is_running(&self, root: &Root) -> bool {
        // One that cannot be read is being written.
        let runs =
            |path: PathBuf| Record::read(&path).map_or(path.exists(), |r| r.is_running(root));
        // Farthest first, since a record moves inward.
        self.places(root).rev().any(runs)
    }

    fn places(&self, root: &Root) -> impl DoubleEndedIterator<Item = PathBuf> {
        let name = self.path.file_name().unwrap_or_default();
        folders(root)
            .into_iter()
            .map(move |folder| folder.join(name))
    }
}
