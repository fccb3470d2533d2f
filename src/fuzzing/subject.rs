//! The job that fuzzed roots belong to. It takes any state and any artifacts.

use bytes::Bytes;

use crate::devices::{Gpu, Topology};
use crate::state::{Device, Record};
use crate::sys::sim::{Locks, Machine};
use crate::*;

pub(super) const ROOT: &str = "/run";
/// How many steps the valid root has done, and how many its plan has.
pub(super) const DONE: usize = 2;
pub(super) const STEPS: usize = 4;

pub(super) struct Subject {
    bits: u8,
    state: Value,
    done: usize,
    carried: Artifacts,
    handle: CheckpointHandle,
}

impl Adapter for Subject {
    type State = Value;

    fn identity(&self) -> Result<Identity> {
        (Identity::new().with("model.bits", &self.bits)?).with("sizes", &(1, -2.5, "x", true, ()))
    }

    fn capture(&mut self) -> Result<Capture<Value>> {
        self.handle.log("done", self.done as f64)?;
        let mut capture = Capture::new(self.state.clone());
        let count = if self.done == 1 { 7 } else { 2 };
        for name in 0..count {
            let bytes = format!("{name} after {}", self.done);
            capture.add(name.to_string(), Artifact::bytes(bytes));
        }
        capture.remove((self.done + 3).to_string());
        if let Some((_, first)) = std::mem::take(&mut self.carried).iter().next() {
            capture.add("carried", first);
        }
        Ok(capture)
    }

    fn restore(&mut self, state: Value, artifacts: Artifacts) -> Result<()> {
        for (_, stored) in artifacts.iter() {
            assert_eq!(Digest::of(&stored.read()?), stored.digest());
        }
        (self.state, self.carried) = (state, artifacts);
        Ok(())
    }
}

/// A tree with every kind of node.
fn every_kind() -> Value {
    let tensor = Tensor::from_vec([2, 2], vec![1.0_f32; 4]).unwrap();
    let tensor = tensor.with_order([1, 0]).unwrap();
    Value::List(vec![
        Value::Tuple(vec![Value::Null, true.into(), (-7).into(), 0.5.into()]),
        Value::Map([(u128::MAX, "text")].into_iter().collect()),
        Record::new("name", Bytes::from("bytes").into()).into(),
        Device::cuda(1).into(),
        tensor.clone().into(),
        tensor.into(),
    ])
}

pub(super) fn config() -> Config {
    let gpu = Gpu::new(0, "GPU-0", "model", (9, 0)).with_serial("1");
    let devices = Topology::new().with_pool("work", [Device::cuda(0)]);
    (Config::new(ROOT).devices(devices.with_gpu(gpu))).background(false)
}

fn open(machine: &Machine, config: Config) -> Result<(Subject, Looper<'static, Subject>)> {
    let checkpoint = Checkpoint::open_in(config.watch(false), machine.process().env())?;
    let subject = Subject {
        bits: 4,
        state: every_kind(),
        done: 0,
        carried: Artifacts::default(),
        handle: checkpoint.handle(),
    };
    let looper = Looper::new(Plan::numbered("layer", STEPS)?).with(checkpoint);
    Ok((subject, looper))
}

/// Resumes the root. `allowed` changes the identity, and names what may differ.
pub(super) fn start(
    machine: &Machine,
    allowed: Option<&str>,
) -> Result<(Subject, Run<'static, Subject>)> {
    let (mut subject, looper) = open(machine, config().allow_changes(allowed))?;
    if allowed.is_some() {
        subject.bits = 8;
    }
    let run = looper.start(&mut subject)?;
    Ok((subject, run))
}

/// Starts on a new machine, does one step and stops, which waits for a mirror. Returns the step's
/// index. Only the start may fail.
pub(super) fn do_one_step(config: Config) -> Result<usize> {
    let (mut subject, looper) = open(&Machine::new(Locks::Local), config)?;
    let (stop, mut done) = (looper.stop_handle(), None);
    let outcome = looper.run(&mut subject, |subject, step| {
        assert_eq!(subject.state, every_kind());
        (subject.done, done) = (step.index() + 1, Some(step.index()));
        stop.request(StopReason::Caller);
        Ok(())
    });
    assert_eq!(outcome.is_ok(), done.is_some(), "{outcome:?}");
    outcome.map(|_| done.unwrap())
}

/// Commits each step up to `cursor`, closes the root, and returns the state.
pub(super) fn run_to((mut subject, mut run): (Subject, Run<Subject>), cursor: usize) -> Value {
    while let Some(step) = run.next_step().filter(|step| step.index() < cursor) {
        subject.done = step.index() + 1;
        run.boundary(&mut subject, &step).unwrap();
    }
    subject.state
}
