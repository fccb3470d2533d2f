//! The checkpoint extension, on the simulated disk.

mod adapters;
mod artifacts;
mod background;
mod borrowing;
mod compaction;
mod damage;
mod going_on;
mod growth;
mod handover;
mod identity;
mod lazy;
mod lifecycle;
mod mirror;
mod moving_memory;
mod policies;
mod ranks;
mod resources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::snapshot::load_in;
use crate::limits::SMALL_BYTES;
use crate::sys::env::Env;
use crate::sys::sim::{Call, Fault, Locks, Loss, Machine, Op, SimProcess};
use crate::test_support::{assert_says, logged, noise, warnings};
use crate::*;

const ROOT: &str = "/data/run";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct State {
    done: usize,
    hidden: Tensor,
}

/// Each step changes every element of a large tensor in place, and adds a small artifact.
struct Toy {
    identity: Identity,
    state: State,
    changes: Vec<(String, Option<Artifact>)>,
    complete: bool,
    format: u32,
    late: bool,
    trial: bool,
    /// What goes to `hand_over`.
    at_once: Vec<(String, Artifact)>,
    stored: Artifacts,
    /// The steps and the adapter calls, in order.
    calls: Vec<String>,
}

impl Toy {
    fn new() -> Self {
        let hidden = Tensor::from_vec([SMALL_BYTES], noise(0, SMALL_BYTES)).unwrap();
        Self {
            identity: Identity::new().with("quantization.bits", &4).unwrap(),
            state: State { done: 0, hidden },
            changes: Vec::new(),
            complete: false,
            format: 1,
            late: true,
            trial: false,
            at_once: Vec::new(),
            stored: Artifacts::default(),
            calls: Vec::new(),
        }
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        self.calls.push(format!("step {}", step.index()));
        let hidden = self.state.hidden.bytes_mut()?;
        let seed = u64::from_le_bytes(hidden[..8].try_into().unwrap());
        hidden.copy_from_slice(&noise(seed, SMALL_BYTES));
        self.state.done += 1;
        self.add(
            &format!("layer.{}", step.index()),
            Artifact::bytes(noise(seed, 64)),
        );
        Ok(())
    }

    fn add(&mut self, name: &str, artifact: impl Into<Artifact>) {
        self.changes.push((name.into(), Some(artifact.into())));
    }

    fn called(&self, prefix: &str) -> Vec<&str> {
        self.calls
            .iter()
            .filter_map(|call| call.strip_prefix(prefix))
            .collect()
    }
}

impl Adapter for Toy {
    type State = State;

    fn identity(&self) -> Result<Identity> {
        Ok(self.identity.clone())
    }

    fn hand_over(&mut self, artifacts: &mut Handover) -> Result<()> {
        self.at_once
            .drain(..)
            .for_each(|(name, artifact)| artifacts.add(name, artifact));
        Ok(())
    }

    fn capture(&mut self) -> Result<Capture<State>> {
        self.calls.push(format!("capture {}", self.state.done));
        let start = if self.complete {
            Capture::complete
        } else {
            Capture::new
        };
        let mut capture = start(self.state.clone()).needs_format(self.format);
        for (name, artifact) in self.changes.drain(..) {
            match artifact {
                Some(artifact) => capture.add(name, artifact),
                None => capture.remove(name),
            }
        }
        Ok(capture)
    }

    fn restore(&mut self, state: State, artifacts: Artifacts) -> Result<()> {
        self.calls.push(format!("restore {}", state.done));
        (self.state, self.stored) = (state, artifacts);
        Ok(())
    }

    fn committed(&mut self, artifacts: Artifacts) {
        self.calls.push(format!("committed {}", artifacts.len()));
        self.stored = artifacts;
    }

    fn takes_committed_late(&self) -> bool {
        self.late
    }

    fn allows_trial_capture(&self) -> bool {
        self.trial
    }
}

fn config() -> Config {
    Config::new(ROOT)
        .staging_bytes(16 << 20)
        .deadline(Deadline::None)
}

fn plan(steps: usize) -> Plan {
    Plan::numbered("layer", steps).unwrap()
}

fn looper<J: Adapter>(
    process: &SimProcess,
    config: Config,
    steps: usize,
) -> Result<Looper<'static, J>> {
    Ok(Looper::new(plan(steps)).with(open_in(config, process.env())?))
}

/// A toy, and its run under the caller's own loop.
struct Attempt {
    toy: Toy,
    run: Run<'static, Toy>,
    handle: CheckpointHandle,
    stop: StopHandle,
    deferred: Deferred,
}

impl Attempt {
    fn start(process: &SimProcess, config: Config, steps: usize) -> Self {
        let checkpoint = open_in(config, process.env()).unwrap();
        let handle = checkpoint.handle();
        let looper = Looper::new(plan(steps)).with(checkpoint);
        let (stop, deferred, mut toy) = (looper.stop_handle(), looper.deferred(), Toy::new());
        let run = looper.start(&mut toy).unwrap();
        Self {
            toy,
            run,
            handle,
            stop,
            deferred,
        }
    }

    /// Does the next step, and its boundary.
    fn step(&mut self) -> Result<()> {
        let step = self.run.next_step().unwrap();
        self.toy.step(&step)?;
        self.run.boundary(&mut self.toy, &step)
    }

    fn steps(mut self, count: usize) -> Self {
        (0..count).for_each(|_| self.step().unwrap());
        self
    }

    fn flush(&mut self) -> Result<()> {
        self.run.flush(&mut self.toy)
    }

    fn finish(mut self) -> Result<Outcome> {
        self.run.finish(&mut self.toy)
    }
}

fn machine() -> Machine {
    thread_local!(static MADE: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });
    // A mirror tells its writers apart by their tokens.
    Machine::new(Locks::Local).with_seed(MADE.replace(MADE.get() + 1) << 32)
}

/// A machine whose root holds `cursor` of `steps` steps.
fn machine_at(cursor: usize, steps: usize) -> Machine {
    let machine = machine();
    drop(Attempt::start(&machine.process(), config(), steps).steps(cursor));
    machine
}

fn snapshot(machine: &Machine) -> Snapshot {
    load_in(ROOT.as_ref(), machine.process().env()).unwrap()
}

fn contents(artifacts: &Artifacts) -> BTreeMap<String, Vec<u8>> {
    let read = |(name, stored): (&str, Stored)| (name.into(), stored.read().unwrap().into());
    artifacts.iter().map(read).collect()
}

/// Asserts that a power cut now would leave what a straight run has after `cursor` steps.
#[track_caller]
fn assert_durable(machine: &Machine, cursor: usize) {
    let found = snapshot(&machine.after_power_cut(Loss::All));
    assert_eq!(found.cursor(), cursor);
    let straight = snapshot(&machine_at(cursor, cursor));
    assert_eq!(found.state(), straight.state());
    assert_eq!(contents(found.artifacts()), contents(straight.artifacts()));
}

/// The objects and `CURRENT`: what a refusal must leave alone.
fn stored(machine: &Machine) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = ["objects", "CURRENT"].map(|name| machine.files(Path::new(ROOT).join(name)));
    files.into_iter().flatten().collect()
}

fn object_path(digest: Digest) -> PathBuf {
    Path::new(ROOT).join(store::object_name(digest))
}

/// The bytes that these calls read from objects.
fn bytes_read(calls: &std::sync::Mutex<Vec<Call>>) -> usize {
    let calls = calls.lock().unwrap();
    let reads = calls.iter().filter(|call| call.is(Op::Read, "objects"));
    reads.map(|call| call.len).sum()
}

/// Opens a root in a simulated world, where there is nothing to watch.
fn open_in(config: Config, env: Env) -> Result<Checkpoint> {
    Checkpoint::open_in(config.watch(false), env)
}
