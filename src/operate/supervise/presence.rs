//! Keeping this supervisor's [record](crate::operate::supervisor_records) fresh, and listening for
//! `stepkeep stop` beside it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::operate::job_roots;
use crate::operate::supervisor_records::{FOLDER, REQUEST, Record, Supervisor, folders, remove};
use crate::store::{Holder, Root, Writers};
use crate::sys::sync;
use crate::{Error, Result, events};

const ROUND: Duration = Duration::from_millis(250);
const RENEW_EVERY: Duration = Duration::from_secs(5);
/// How long to wait for the root's file system, which may hang.
const TIMEOUT: Duration = Duration::from_secs(2);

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
        let _ = answer.recv_timeout(TIMEOUT);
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
        let members = job_roots::members(&self.root).unwrap_or_default();
        let live = |member: Root| Some((Writers::of(&member).ok()?.live?, member));
        if let Some((holder, member)) = members.into_iter().find_map(live)
            && !self.told.as_ref().is_some_and(|told| told.is_same(&holder))
            && holder.ask_to_stop(&member).is_ok()
        {
            self.told = Some(holder);
        }
    }
}
