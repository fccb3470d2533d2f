//! Runs a script through a real checkpoint, and records which commits were reported durable.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::audit::Promise;
use super::script::{Given, Script, source};
use crate::sys::sim::{Machine, SimProcess};
use crate::sys::sync::lock;
use crate::test_support::SharedMemory;
use crate::*;

/// One machine, and everything that the jobs on it were told.
#[derive(Clone)]
pub(super) struct Trial {
    pub(super) script: Arc<Script>,
    pub(super) machine: Machine,
    told: Arc<Mutex<Told>>,
}

struct Told {
    promise: Promise,
    /// Of the live attempts, by pid. Each knows of a commit the moment that it is acknowledged.
    handles: BTreeMap<u32, CheckpointHandle>,
    /// The cursor of each commit that an adapter heard of.
    committed: Vec<usize>,
}

impl Trial {
    pub(super) fn new(script: &Arc<Script>, machine: Machine, promise: Promise) -> Self {
        let told = Told {
            promise,
            handles: BTreeMap::new(),
            committed: Vec::new(),
        };
        Self {
            script: script.clone(),
            machine,
            told: Arc::new(Mutex::new(told)),
        }
    }

    /// A trial that has no root yet.
    pub(super) fn fresh(script: &Arc<Script>) -> Self {
        Self::new(script, script.machine(script.locks), Promise::default())
    }

    /// A process for an attempt, with threads if the script asks for them.
    pub(super) fn process_on(&self, host: &'static str) -> SimProcess {
        let process = self.machine.process_on(host);
        match self.script.threads {
            true => process.with_threads(),
            false => process,
        }
    }

    pub(super) fn promise(&self) -> Promise {
        let told = &mut *lock(&self.told);
        for handle in told.handles.values() {
            told.promise.acknowledge(handle.stats().durable());
        }
        told.promise
    }

    pub(super) fn set_promise(&self, promise: Promise) {
        lock(&self.told).promise = promise;
    }

    pub(super) fn committed(&self) -> Vec<usize> {
        lock(&self.told).committed.clone()
    }

    /// Opens and resumes the root. The adapter refuses any bytes but the script's.
    pub(super) fn start(&self, process: &SimProcess) -> Result<Attempt> {
        let checkpoint = Checkpoint::open_in(self.script.config().watch(false), process.env())?;
        let handle = checkpoint.handle();
        (lock(&self.told).handles).insert(process.pid, handle.clone());
        let mut job = Job {
            trial: self.clone(),
            pid: process.pid,
            done: 0,
            captured: 0,
            stored: Artifacts::default(),
            lends: process.env().host.cores() > 0,
            lent_memory: Vec::new(),
            lent_files: Vec::new(),
            borrowed: None,
        };
        let looper = Looper::new(self.script.plan.clone()).with(checkpoint);
        let run = looper.start(&mut job)?;
        Ok(Attempt { run, handle, job })
    }
}

pub(super) struct Attempt {
    pub(super) run: Run<'static, Job>,
    pub(super) handle: CheckpointHandle,
    job: Job,
}

impl Attempt {
    /// Does the steps before `cursor`. The last commit may still be in flight.
    pub(super) fn step_to(&mut self, cursor: usize) -> Result<()> {
        while let Some(step) = self.run.next_step().filter(|step| step.index() < cursor) {
            self.job.done += 1;
            self.run.boundary(&mut self.job, &step)?;
            self.job.take_back();
        }
        Ok(())
    }

    /// Does the steps before `cursor`, and waits for their commits.
    pub(super) fn run_to(&mut self, cursor: usize) -> Result<()> {
        self.step_to(cursor)?;
        self.run.flush(&mut self.job)
    }

    /// Does the remaining steps, and closes the root.
    pub(super) fn finish(mut self) -> Result<()> {
        self.run_to(usize::MAX)?;
        self.run.finish(&mut self.job).map(drop)
    }
}

pub(super) struct Job {
    trial: Trial,
    pid: u32,
    done: usize,
    captured: usize,
    stored: Artifacts,
    /// Whether it gives memory and files that it spoils later. Only other threads could notice.
    lends: bool,
    /// What the checkpoint may use only until the boundary returns.
    lent_memory: Vec<SharedMemory>,
    lent_files: Vec<String>,
    /// The tensor that a commit has borrowed.
    borrowed: Option<Tensor>,
}

impl Job {
    /// Gives the edits of the steps since the last call.
    fn give(&mut self, artifacts: &mut Handover) {
        let script = self.trial.script.clone();
        for (name, content) in script.edits[self.captured..self.done].iter().flatten() {
            match *content {
                Some((content, given)) => artifacts.add(*name, self.artifact(content, given)),
                None => artifacts.remove(*name),
            }
        }
        self.captured = self.done;
    }

    fn artifact(&mut self, content: usize, given: Given) -> Artifact {
        let bytes = self.trial.script.stock[content].clone();
        let handle = || {
            let mut stored = self.stored.iter().map(|(_, stored)| stored);
            stored.find(|stored| stored.digest() == Digest::of(&bytes))
        };
        match given {
            Given::File if self.lends => Artifact::file(self.lend_file(&bytes)),
            Given::File => Artifact::file(source(content)),
            Given::FrozenFile => Artifact::frozen_file(source(content)),
            Given::Handle if let Some(stored) = handle() => stored.into(),
            Given::Bytes | Given::Handle if self.lends => Artifact::bytes(self.lend_memory(&bytes)),
            Given::Bytes | Given::Handle => Artifact::bytes(bytes),
        }
    }

    fn state(&mut self) -> Result<Value> {
        let mut state = self.trial.script.expected[self.done].0.clone();
        if self.lends
            && let Value::List(fields) = &mut state
            && let Value::Tensor(tensor) = &mut fields[1]
        {
            if self.trial.script.borrows {
                *tensor = Tensor::from_vec(tensor.shape(), tensor.bytes().to_vec())?;
                self.borrowed = Some(tensor.clone());
            } else {
                let bytes = self.lend_memory(tensor.bytes());
                *tensor = Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes)?;
            }
        }
        Ok(state)
    }

    fn lend_memory(&mut self, bytes: &[u8]) -> Bytes {
        let memory = SharedMemory::new(bytes);
        self.lent_memory.push(memory.clone());
        Bytes::from_owner(memory)
    }

    fn lend_file(&mut self, bytes: &[u8]) -> String {
        let path = format!("/lent-{}-{}", self.pid, self.lent_files.len());
        self.trial.machine.put_file(&path, bytes);
        self.lent_files.push(path.clone());
        path
    }

    /// Spoils all that was lent, as a job does that uses its buffers and files again.
    fn take_back(&mut self) {
        let mut rng = fastrand::Rng::with_seed(self.trial.script.seed + self.done as u64);
        if let Some(mut tensor) = self.borrowed.take().filter(|_| rng.bool()) {
            let bytes = tensor.bytes_mut().unwrap();
            bytes[rng.usize(..bytes.len())] ^= 1;
        }
        for memory in self.lent_memory.drain(..) {
            memory.overwrite(b"the next step's");
        }
        for path in self.lent_files.drain(..) {
            self.trial.machine.remove_file(path);
        }
    }
}

impl Adapter for Job {
    type State = Value;

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn hand_over(&mut self, artifacts: &mut Handover) -> Result<()> {
        if self.trial.script.hands_over {
            self.give(artifacts);
        }
        Ok(())
    }

    fn capture(&mut self) -> Result<Capture<Value>> {
        let mut capture = Capture::new(self.state()?);
        self.give(&mut capture.artifacts);
        let promise = &mut lock(&self.trial.told).promise;
        promise.in_flight = promise.in_flight.max(self.done);
        Ok(capture)
    }

    fn restore(&mut self, state: Value, artifacts: Artifacts) -> Result<()> {
        let mut read = BTreeMap::new();
        for (name, stored) in artifacts.iter() {
            read.insert(name, stored.read()?);
        }
        let mut expected = self.trial.script.expected.iter();
        let cursor = expected.position(|expected| (&expected.0, &expected.1) == (&state, &read));
        self.done = cursor.ok_or_else(|| Error::job("the adapter was given wrong bytes"))?;
        (self.captured, self.stored) = (self.done, artifacts);
        Ok(())
    }

    fn committed(&mut self, artifacts: Artifacts) {
        lock(&self.trial.told).committed.push(self.captured);
        self.stored = artifacts;
    }

    fn takes_committed_late(&self) -> bool {
        true
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The promise outlives the handle.
        self.trial.promise();
        lock(&self.trial.told).handles.remove(&self.pid);
    }
}
