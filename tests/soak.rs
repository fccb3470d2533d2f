//! Real processes under random signals, with a reader that verifies all the while.
//! `STEPKEEP_PROOF_KILLS` sets the length.

#![allow(clippy::unwrap_used, clippy::panic)]

mod common;

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use common::{Worker, say, worker_root};
use fastrand::Rng;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions as Until, waitid};
use stepkeep::{Adapter, Artifact, Artifacts, Capture, Checkpoint, Config, Error, Identity};
use stepkeep::{Looper, Plan, Result, SnapshotMode, Tensor, Verify};

const STEPS: usize = 120;
/// Enough for an object of its own.
const LARGE: usize = 256 << 10;
/// Enough for direct I/O, with a tail that is no whole block.
const DIRECT: usize = (1 << 20) + 4097;
/// Little enough to share a pack with a small artifact, which then has to be moved out of it.
const PACKED: usize = 200_000;

fn noise(label: &str, cursor: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{label} {cursor}").as_bytes());
    hasher.finalize_xof().fill(&mut bytes);
    bytes
}

fn hidden(cursor: usize) -> Tensor {
    Tensor::from_vec([LARGE], noise("hidden", cursor, LARGE)).unwrap()
}

/// Panics unless a generation holds just what `cursor` steps make. Fails if a read does.
fn compare(cursor: usize, state: &Tensor, artifacts: &Artifacts) -> Result<()> {
    assert!(*state == hidden(cursor) && artifacts.len() == cursor + 2);
    assert!(artifacts.require("packed")?.read()? == noise("packed", cursor, PACKED));
    assert!(artifacts.require("latest")?.read()? == noise("latest", cursor, DIRECT));
    for layer in 1..=cursor {
        assert!(artifacts.require(&layer.to_string())?.read()? == noise("layer", layer, 500));
    }
    Ok(())
}

/// Each step renews a large tensor, replaces two artifacts, and adds a small one.
struct Job(usize, Tensor);

impl Adapter for Job {
    type State = (usize, Tensor);

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> Result<Capture<Self::State>> {
        say(format_args!("begun {}", self.0));
        Ok(Capture::new((self.0, self.1.clone())).with_artifacts([
            (
                "packed".into(),
                Artifact::bytes(noise("packed", self.0, PACKED)),
            ),
            (
                self.0.to_string(),
                Artifact::bytes(noise("layer", self.0, 500)),
            ),
            (
                "latest".into(),
                Artifact::bytes(noise("latest", self.0, DIRECT)),
            ),
        ]))
    }

    fn restore(&mut self, (cursor, state): Self::State, artifacts: Artifacts) -> Result<()> {
        self.0 = cursor;
        compare(cursor, &state, &artifacts)
    }

    fn committed(&mut self, artifacts: Artifacts) {
        say(format_args!("durable {}", artifacts.len() - 2));
    }

    fn takes_committed_late(&self) -> bool {
        true
    }
}

fn work(root: &Path) {
    let run = || {
        let looper = Looper::new(Plan::numbered("layer", STEPS)?);
        let looper = looper.stop_on_signals([stepkeep::Signal::Term])?;
        say("opening 0");
        let config = (Config::new(root).keep_every(50))
            .snapshot([SnapshotMode::Copy, SnapshotMode::Borrow][fastrand::usize(..2)])
            .verify([Verify::Eager, Verify::Lazy][fastrand::usize(..2)]);
        let checkpoint = Checkpoint::open(config)?;
        let mut job = Job(0, hidden(0));
        let _ = looper.with(checkpoint).run(&mut job, |job, _| {
            job.0 += 1;
            match fastrand::bool() {
                true => job.1 = hidden(job.0),
                false => job.1.bytes_mut()?.copy_from_slice(hidden(job.0).bytes()),
            }
            Ok(())
        })?;
        Ok(job.0)
    };
    match run() {
        Ok(cursor) => say(format_args!("ended {cursor}")),
        Err(Error::Fenced { .. }) => say("fenced 0"),
        Err(error) => say(error),
    }
}

/// The cursor that a reader finds, after checking every byte. `None` if the writer collected an
/// artifact between the load and its read.
fn read(root: &Path) -> Option<usize> {
    let snapshot = match stepkeep::load(root) {
        Err(Error::NotFound { .. }) => return Some(0),
        other => other.unwrap(),
    };
    let state = snapshot.state().as_slice().unwrap()[1].as_tensor().unwrap();
    match compare(snapshot.cursor(), state, snapshot.artifacts()) {
        Err(Error::NotFound { .. }) => None,
        other => other.map(|()| Some(snapshot.cursor())).unwrap(),
    }
}

/// A worker, and what it has said.
struct Watched {
    worker: Worker,
    durable: usize,
    begun: usize,
    last_word: String,
}

impl Watched {
    fn start(root: &Path, cursor: usize) -> Self {
        Self {
            worker: Worker::start(root),
            durable: cursor,
            begun: cursor,
            last_word: String::new(),
        }
    }

    /// Listens until the worker says `word`, or ends.
    fn until(&mut self, word: &str) -> &mut Self {
        while let Some(line) = self.worker.hear() {
            let parsed = line.split_once(' ').map(|(said, n)| (said, n.parse()));
            match parsed {
                Some(("begun", Ok(cursor))) => self.begun = cursor,
                Some(("durable", Ok(cursor))) => self.durable = cursor,
                // "Stopped at N" has to mean that N is durable.
                Some(("ended", Ok(cursor))) => assert_eq!(cursor, self.durable),
                Some(("opening" | "fenced", _)) => {}
                _ => panic!("the worker failed: {line}"),
            }
            self.last_word = line;
            if self.last_word.starts_with(word) {
                break;
            }
        }
        self
    }

    /// Returns whether it was still there to be stopped.
    fn freeze(&self) -> bool {
        self.worker.signal(Signal::STOP);
        let child = WaitId::Pid(Pid::from_child(&self.worker.child));
        let status = waitid(child, Until::STOPPED | Until::EXITED | Until::NOWAIT);
        status.unwrap().unwrap().stopped()
    }

    /// Waits for its end. Returns the root's cursor, and whether it died of a kill.
    fn end(mut self, root: &Path) -> (usize, bool) {
        let status = self.until("never").worker.child.wait().unwrap();
        let killed = status.signal() == Some(libc::SIGKILL);
        // Once the run has ended, nothing handles a `SIGTERM`.
        let too_late = status.signal() == Some(libc::SIGTERM) && self.durable == STEPS;
        assert!(status.success() || killed || too_late, "{status}");
        let cursor = read(root).unwrap();
        assert!((self.durable..=self.begun).contains(&cursor));
        (cursor, killed)
    }
}

#[derive(Debug, Default)]
struct Tally {
    kills: usize,
    pauses: usize,
    stops: usize,
    reads: usize,
    finished_runs: usize,
}

fn kills_wanted() -> usize {
    std::env::var("STEPKEEP_PROOF_KILLS").map_or(100, |kills| kills.parse().unwrap())
}

fn dawdle(rng: &mut Rng) {
    let longest = 1 << rng.u32(8..16);
    std::thread::sleep(Duration::from_micros(rng.u64(..longest)));
}

/// Starts a worker, ends it by some signal, and returns the root's cursor.
fn round(root: &Path, cursor: usize, rng: &mut Rng, tally: &mut Tally) -> usize {
    let mut watched = Watched::start(root, cursor);
    // Waiting for a commit now and then keeps the run moving on a slow file system.
    watched.until(["opening", "begun", "durable"][rng.usize(..3)]);
    dawdle(rng);
    let choice = rng.u8(..5);
    if choice == 0 && watched.freeze() {
        assert!(read(root).unwrap() >= cursor);
        tally.pauses += 1;
        watched.worker.signal(Signal::CONT);
        dawdle(rng);
    }
    (watched.worker).signal(if choice == 1 {
        Signal::TERM
    } else {
        Signal::KILL
    });
    let (cursor, killed) = watched.end(root);
    tally.kills += usize::from(killed);
    tally.stops += usize::from(!killed && cursor < STEPS);
    cursor
}

#[test]
fn random_signals_lose_nothing_and_a_reader_never_sees_a_mixture() {
    if let Some(root) = worker_root() {
        return work(&root);
    }
    let (mut rng, mut tally) = (Rng::with_seed(1), Tally::default());
    while tally.kills < kills_wanted() {
        let folder = tempfile::tempdir().unwrap();
        let root = &folder.path().join("run");
        std::thread::scope(|scope| {
            let (working, ended) = mpsc::channel::<()>();
            let reader = scope.spawn(move || {
                let mut cursors = Vec::new();
                while ended.recv_timeout(Duration::from_millis(10))
                    == Err(RecvTimeoutError::Timeout)
                {
                    cursors.extend(read(root));
                }
                assert!(cursors.is_sorted(), "{cursors:?}");
                cursors.iter().filter(|cursor| **cursor > 0).count()
            });
            let mut cursor = 0;
            while cursor < STEPS && tally.kills < kills_wanted() {
                cursor = round(root, cursor, &mut rng, &mut tally);
            }
            if cursor < STEPS {
                assert_eq!(Watched::start(root, cursor).end(root), (STEPS, false));
            }
            drop(working);
            tally.reads += reader.join().unwrap();
        });
        tally.finished_runs += 1;
    }
    // Past the test harness, which would hide it.
    writeln!(std::io::stderr(), "soak: {tally:?}").unwrap();
    assert!(tally.pauses > 0 && tally.stops > 0 && tally.reads > 0);
}

#[test]
fn stopped_writer_that_was_replaced_wakes_to_change_nothing() {
    if let Some(root) = worker_root() {
        return work(&root);
    }
    let mut rng = Rng::with_seed(2);
    // Few, since each waits for a lease to run out.
    let mut left = kills_wanted().div_ceil(200);
    while left > 0 {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let mut stale = Watched::start(root, 0);
        stale.until("durable");
        dawdle(&mut rng);
        if !stale.freeze() || read(root) == Some(STEPS) {
            continue;
        }
        left -= 1;
        // The next writer gets a lock of its own, as it would on another host.
        std::fs::remove_file(root.join("LOCK")).unwrap();
        let next = Watched::start(root, read(root).unwrap());
        assert_eq!(next.end(root), (STEPS, false));

        let stored =
            || ["CURRENT", "objects"].map(|n| stepkeep::fingerprint(root.join(n)).unwrap());
        let before = stored();
        stale.worker.signal(Signal::CONT);
        assert_eq!(stale.until("fenced").last_word, "fenced 0");
        assert_eq!(stored(), before);
    }
}
