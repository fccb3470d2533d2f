//! Roots in each condition that an operator meets.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stepkeep::{Adapter, Artifact, Artifacts, Capture, Checkpoint, Config, Identity, Looper};
use stepkeep::{Outcome, Plan, Result, Step, StopReason, Tensor};
use tempfile::TempDir;

use crate::common::{Worker, eventually, say, wait_for_test, worker_root};

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    done: usize,
    hidden: Tensor,
}

/// Each step saves a large artifact of tensors, and a small note.
pub struct Job {
    pub bits: u8,
    /// From this step on, the results are others.
    pub drifts_at: usize,
    pub unsaved: Vec<(String, Artifact)>,
    state: State,
}

pub fn weights(step: usize) -> [(&'static str, Tensor); 2] {
    let large: Vec<_> = (0..300_000).map(|i| (i + step) as f32).collect();
    [
        ("odd", Tensor::from_vec([3], vec![step as u8; 3]).unwrap()),
        ("weight", Tensor::from_vec([300, 1000], large).unwrap()),
    ]
}

impl Job {
    pub fn new() -> Self {
        let state = State {
            done: 0,
            hidden: Tensor::from_vec([2, 40_000], vec![0_f32; 80_000]).unwrap(),
        };
        Self {
            bits: 4,
            drifts_at: usize::MAX,
            unsaved: Vec::new(),
            state,
        }
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let (index, value) = (
            step.index(),
            step.index() + usize::from(step.index() >= self.drifts_at),
        );
        self.state.done += 1;
        self.state.hidden.make_mut::<f32>()?[index] = value as f32;
        // Named against the order of the steps.
        self.unsaved.push((
            format!("layer.{}", 9 - index),
            Artifact::tensors(weights(value)),
        ));
        self.unsaved.push((
            format!("notes/{index}"),
            Artifact::bytes(format!("note {index}")),
        ));
        Ok(())
    }

    /// Runs five steps and keeps all, or stops after `stop_at`. `before` is called before each.
    pub fn run(mut self, root: &Path, stop_at: usize, mut before: impl FnMut(usize)) -> Outcome {
        let checkpoint =
            Checkpoint::open(Config::new(root).background(false).keep_last(9)).unwrap();
        let handle = checkpoint.handle();
        let looper = Looper::new(Plan::numbered("layer", 5).unwrap()).with(checkpoint);
        let stop = looper.stop_handle();
        let outcome = looper.run(&mut self, |job, step| {
            fs::write(handle.scratch()?.join("offload"), [0; 1000]).unwrap();
            before(step.index());
            (step.index() + 1 == stop_at).then(|| stop.request(StopReason::Caller));
            job.step(step)
        });
        outcome.unwrap()
    }
}

impl Adapter for Job {
    type State = State;

    fn identity(&self) -> Result<Identity> {
        Identity::new().with("quantization.bits", &self.bits)
    }

    fn capture(&mut self) -> Result<Capture<State>> {
        Ok(Capture::new(self.state.clone()).with_artifacts(self.unsaved.drain(..)))
    }

    fn restore(&mut self, state: State, _: Artifacts) -> Result<()> {
        self.state = state;
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// Another process is in the middle of its fourth step.
    Live,
    Stopped,
    Killed,
    Finished,
    /// Stopped after three steps, with the third step's tensors cut short.
    Damaged,
}

/// A folder that the command runs in, with a root named `root`.
pub struct Place {
    pub worker: Option<Worker>,
    folder: TempDir,
}

/// What the process of a live or a killed root does.
#[test]
#[ignore = "other tests run it, in a process of its own"]
fn holder() {
    let pause = |step| {
        if step == 3 {
            say("in the fourth step");
            wait_for_test();
        }
    };
    say(Job::new().run(&worker_root().unwrap(), 0, pause));
}

impl Place {
    pub fn empty() -> Self {
        Self {
            worker: None,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn new(kind: Kind) -> Self {
        let mut place = Self::empty();
        let root = place.path("root");
        if matches!(kind, Kind::Live | Kind::Killed) {
            // A worker runs the test that its starting thread is named after.
            let start = std::thread::Builder::new().name("roots::holder".into());
            let mut worker = start
                .spawn(move || Worker::start(&root))
                .unwrap()
                .join()
                .unwrap();
            worker.hear().unwrap();
            await_pulse(&place.path("root"), r#""step":3"#);
            place.worker = Some(worker).filter(|_| kind == Kind::Live);
        } else {
            let _ = Job::new().run(&root, if kind == Kind::Finished { 0 } else { 3 }, |_| {});
        }
        if kind == Kind::Damaged {
            place.replace(&place.artifact("layer.7"), b"cut");
        }
        place
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn artifact(&self, name: &str) -> PathBuf {
        let snapshot = stepkeep::load(self.path("root")).unwrap();
        snapshot.artifacts().require(name).unwrap().path().unwrap()
    }

    /// Objects are read-only, so they are replaced and not written.
    pub fn replace(&self, path: &Path, bytes: &[u8]) {
        fs::remove_file(path).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Replaces the folder `to` with a copy of `from`. They share their objects, which never change.
    pub fn copy(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.path(to));
        fs::create_dir_all(self.path(to)).unwrap();
        for entry in fs::read_dir(self.path(from)).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let (source, copy) = (format!("{from}/{name}"), format!("{to}/{name}"));
            if self.path(&source).is_dir() {
                self.copy(&source, &copy);
            } else if from.ends_with("objects") {
                fs::hard_link(self.path(&source), self.path(&copy)).unwrap();
            } else {
                fs::copy(self.path(&source), self.path(&copy)).unwrap();
            }
        }
    }

    /// Adds an event to a root's journal.
    pub fn record(&self, root: &str, event: &str, detail: Value) {
        let usual =
            json!({"event": event, "time_ms": now_ms(), "attempt": "", "cursor": 3, "message": ""});
        let journal = self.path(root).join("journal.jsonl");
        let file = fs::File::options().append(true).create(true).open(journal);
        let line = format!("{}\n", merged(usual, detail));
        file.unwrap().write_all(line.as_bytes()).unwrap();
    }

    /// Changes fields in the `LEASE` or the `PULSE` of a root's only writer.
    pub fn edit_writer(&self, root: &str, file: &str, fields: Value) {
        let mut writers = fs::read_dir(self.path(root).join("work")).unwrap();
        let path = writers.next().unwrap().unwrap().path().join(file);
        let before = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        fs::write(self.path("edited"), merged(before, fields).to_string()).unwrap();
        fs::rename(self.path("edited"), path).unwrap();
    }

    pub fn manifest(&self) -> PathBuf {
        let current: serde_json::Value =
            serde_json::from_slice(&fs::read(self.path("root/CURRENT")).unwrap()).unwrap();
        let digest = current["stepkeep"]["generations"][0]["manifest"]["digest"]
            .as_str()
            .unwrap();
        self.path("root/objects").join(digest)
    }

    /// Runs the job to its end, which must then equal a straight run's. Returns the steps it ran.
    pub fn finish(&self) -> Vec<usize> {
        let mut ran = Vec::new();
        assert!(
            Job::new()
                .run(&self.path("root"), 0, |step| ran.push(step))
                .is_finished()
        );
        let _ = Job::new().run(&self.path("straight"), 0, |_| {});
        self.run("diff root straight")
            .says(0, &["the same after 5"]);
        ran
    }
}

pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

fn merged(mut object: Value, fields: Value) -> Value {
    for (key, value) in fields.as_object().unwrap() {
        object[key] = value.clone();
    }
    object
}

/// Waits until the pulse of the root's writer holds this text, and the writer's memory.
pub fn await_pulse(root: &Path, text: &str) {
    let read = |folder: fs::DirEntry| fs::read_to_string(folder.path().join("PULSE")).ok();
    let pulse = || {
        fs::read_dir(root.join("work"))
            .unwrap()
            .flatten()
            .find_map(read)
    };
    eventually(|| {
        pulse().filter(|pulse| pulse.contains(text) && !pulse.contains(r#""memory":null"#))
    });
}
