//! Runs a script through a real checkpoint, and records which commits were reported durable.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::audit::Promise;
use super::script::{Given, Script, source};
use crate::sys::sim::{Machine, SimProcess};
use crate::sys::sync::lock;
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
        (lock(&self.told).handles).insert(process.pid, checkpoint.handle());
        let mut job = Job {
            trial: self.clone(),
            pid: process.pid,
            done: 0,
            captured: 0,
            stored: Artifacts::default(),
        };
        let looper = Looper::new(self.script.plan.clone()).with(checkpoint);
        let run = looper.start(&mut job)?;
        Ok(Attempt { run, job })
    }
}

pub(super) struct Attempt {
    pub(super) run: Run<'static, Job>,
    job: Job,
}

impl Attempt {
    /// Does the steps before `cursor`, and waits for their commits.
    pub(super) fn run_to(&mut self, cursor: usize) -> Result<()> {
        while let Some(step) = self.run.next_step().filter(|step| step.index() < cursor) {
            self.job.done += 1;
            self.run.boundary(&mut self.job, &step)?;
        }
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
}

impl Job {
    fn artifact(&self, content: usize, given: Given) -> Artifact {
        let bytes = &self.trial.script.stock[content];
        let handle = || {
            let mut stored = self.stored.iter().map(|(_, stored)| stored);
            stored.find(|stored| stored.digest() == Digest::of(bytes))
        };
        match given {
            Given::File => Artifact::file(source(content)),
            Given::FrozenFile => Artifact::frozen_file(source(content)),
            Given::Handle if let Some(stored) = handle() => stored.into(),
            Given::Bytes | Given::Handle => Artifact::bytes(bytes.clone()),
        }
    }
}

impl Adapter for Job {
    type State = Value;

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> Result<Capture<Value>> {
        let script = &self.trial.script;
        let mut capture = Capture::new(script.expected[self.done].0.clone());
        for (name, content) in script.edits[self.captured..self.done].iter().flatten() {
            match *content {
                Some((content, given)) => capture.add(*name, self.artifact(content, given)),
                None => capture.remove(*name),
            }
        }
        self.captured = self.done;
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
