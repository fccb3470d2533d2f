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
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::survey as roots;
use crate::error::IoContext;
use crate::store::{Holder, Root};
use crate::sys::host::{Liveness, Process};
use crate::sys::sync;
use crate::{Error, Result, events, slurm};

const FOLDER: &str = ".stepkeep-supervisors";
const REQUEST: &str = "stop";
const ROUND: Duration = Duration::from_millis(250);
const RENEW_EVERY: Duration = Duration::from_secs(5);
/// For one on another host. It allows for a cache of attributes, and for clocks that differ.
const DEAD_AFTER: Duration = Duration::from_secs(120);
/// How long to wait for the root's file system, which may hang.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Record {
    process: Process,
    #[serde(default)]
    started_ms: u64,
    renewed_ms: u64,
    slurm_job: Option<u32>,
    /// Whether the supervisor has ended, and left its job in Slurm's queue.
    queued: bool,
}

/// The folders that may hold a root's records, nearest first.
fn folders(root: &Root) -> Vec<PathBuf> {
    let path = roots::real_path(root);
    let above = path.ancestors().skip(1).filter_map(|above| {
        let name = roots::digest(path.strip_prefix(above).ok()?);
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
    pub(in crate::operate) fn of(root: &Root, began_ms: u64) -> Option<Self> {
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
        own.or_else(|| Self::of(&roots::enclosing(root)?, began_ms))
    }
}

/// Removes a record, and its folder if that is then empty.
fn remove(record: &Path) {
    let _ = fs::remove_file(record);
    let _ = record.parent().map(fs::remove_dir);
}

/// A supervisor, as another process finds it.
pub(in crate::operate) struct Supervisor {
    pub(in crate::operate) process: Process,
    path: PathBuf,
}

impl Supervisor {
    /// Those that run, or that Slurm will start again. The records of the others are removed.
    pub(in crate::operate) fn all(root: &Root) -> Vec<Self> {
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
    pub(in crate::operate) fn ask_to_stop(&self, root: &Root) -> Result<bool> {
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

    pub(in crate::operate) fn is_running(&self, root: &Root) -> bool {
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

impl Record {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    /// In place and at one length, so that a reader always finds a record, and a full disk or a
    /// job that is removing its root meets no new file.
    fn write(&self, path: &Path) -> io::Result<()> {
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

    /// Also if Slurm cannot be asked from here: a request that nobody reads does no harm.
    fn may_run_again(&self) -> bool {
        let answer = self.slurm_job.map(slurm::Job::ask);
        answer.is_some_and(|job| job.map_or(true, |job| job.is_some_and(|job| job.is_active())))
    }
}

/// This process as a root's supervisor. A thread does the work, and nothing waits long for it.
pub(super) struct Presence {
    asked: Arc<AtomicBool>,
    calls: Sender<(Call, Sender<()>)>,
}

enum Call {
    Look,
    Leave { queued: bool },
}

impl Presence {
    pub(super) fn announce(root: &Root, slurm_job: Option<u32>) -> Result<Self> {
        let failed = |cause| Error::system("listen for `stepkeep stop`", cause);
        let name = match slurm_job {
            Some(job) => format!("slurm-{job}"),
            None => format!("{:032x}", root.host.random().map_err(failed)?),
        };
        let heartbeat = Heartbeat {
            root: root.clone(),
            places: folders(root).iter().map(|f| f.join(&name)).collect(),
            record: Record {
                process: root.host.process(),
                started_ms: root.host.wall_ms(),
                renewed_ms: 0,
                slurm_job,
                queued: false,
            },
            asked: Arc::default(),
            told: None,
        };
        let (asked, (calls, received)) = (heartbeat.asked.clone(), mpsc::channel());
        sync::spawn("stepkeep-presence", move || heartbeat.run(&received)).map_err(failed)?;
        Ok(Self { asked, calls })
    }

    /// Whether an operator has asked for a stop by now.
    pub(super) fn is_asked_to_stop(&self) -> bool {
        self.call(Call::Look);
        self.asked.load(Ordering::SeqCst)
    }

    /// If the job is `queued`, the record and any request stay for its next allocation.
    pub(super) fn leave(self, queued: bool) {
        self.call(Call::Leave { queued });
    }

    fn call(&self, call: Call) {
        let (done, answer) = mpsc::channel();
        let _ = self.calls.send((call, done));
        let _ = answer.recv_timeout(PATIENCE);
    }
}

struct Heartbeat {
    root: Root,
    /// Where the record may lie, nearest first.
    places: Vec<PathBuf>,
    record: Record,
    asked: Arc<AtomicBool>,
    /// The run that was last told of the request.
    told: Option<Holder>,
}

impl Heartbeat {
    fn run(mut self, calls: &Receiver<(Call, Sender<()>)>) {
        let _ = Supervisor::all(&self.root);
        let (mut place, mut renewed) = (self.renew(), Instant::now());
        if place.is_none() {
            events::warn(&format!(
                "cannot write in or beside {}, so `stepkeep stop` works only while the job holds it",
                self.root.path.display()
            ));
        }
        // An earlier allocation may have left its request in any of them.
        let mut used = self.places.clone();
        used.retain(|path| path.parent().is_some_and(Path::exists));
        let (queued, _done) = loop {
            let call = calls.recv_timeout(ROUND);
            if renewed.elapsed() >= RENEW_EVERY {
                (place, renewed) = (self.renew(), Instant::now());
            }
            used.extend(place.take().filter(|place| !used.contains(place)));
            match call {
                Ok((Call::Leave { queued }, done)) => break (queued, Some(done)),
                Err(RecvTimeoutError::Disconnected) => break (false, None),
                _ if self.asked.load(Ordering::SeqCst) => self.pass_on(),
                _ => {
                    let is_asked = used.iter().any(|p| p.with_extension(REQUEST).exists());
                    self.asked.store(is_asked, Ordering::SeqCst);
                }
            }
        };
        if queued {
            self.record.queued = true;
            self.renew();
            return;
        }
        for path in used {
            let _ = fs::remove_file(path.with_extension(REQUEST));
            remove(&path);
        }
    }

    /// Writes the record at the best place that there is now, and removes it from the others.
    fn renew(&mut self) -> Option<PathBuf> {
        self.record.renewed_ms = self.root.host.wall_ms();
        let mut order = Vec::from_iter(&self.places);
        // A job may take a folder that has anything in it for one that has a checkpoint.
        let entries = fs::read_dir(&self.root.path)
            .into_iter()
            .flatten()
            .flatten();
        if order.len() > 1 && entries.into_iter().all(|entry| entry.file_name() == FOLDER) {
            order.swap(0, 1);
        }
        let place = order.into_iter().find(|path| {
            let _ = path.parent().map(fs::create_dir);
            self.record.write(path).is_ok()
        })?;
        (self.places.iter().filter(|other| *other != place)).for_each(|other| remove(other));
        Some(place.clone())
    }

    /// Tells each run that opens the root. One rank tells the others.
    fn pass_on(&mut self) {
        let members = roots::members(&self.root).unwrap_or_default();
        let live = |member: Root| Some((member.writers().ok()?.live?, member));
        if let Some((holder, member)) = members.into_iter().find_map(live)
            && !self.told.as_ref().is_some_and(|told| told.is_same(&holder))
            && holder.ask_to_stop(&member).is_ok()
        {
            self.told = Some(holder);
        }
    }
}
