//! A fork has just the artifacts that its parent had at that cursor, and appears whole or not at all.

use std::collections::BTreeMap;
use std::path::Path;

use fastrand::Rng;

use super::outcomes::Outcomes;
use super::{ROOT, STATES, report, states_wanted};
use crate::checkpoint::{load_in, step_log};
use crate::limits::SMALL_BYTES;
use crate::operate::{Fork, ForkOptions, ForkPoint, fork_to};
use crate::store::{History, Root, gaps};
use crate::sys::sim::{Caches, Fault, Locks, Loss, Machine, SimProcess};
use crate::test_support::{noise, warnings};
use crate::*;

const STEPS: usize = 9;
const NEW: &str = "/forks/new";

type Contents = BTreeMap<String, Vec<u8>>;

/// Each step adds an artifact, and may replace or remove an earlier one.
#[derive(Clone)]
struct Job {
    edits: Vec<Vec<(String, Option<Vec<u8>>)>>,
    hands_over: bool,
    config: fn(Config, u64) -> Config,
    seed: u64,
    state: (usize, Tensor),
    waiting: Vec<(String, Option<Vec<u8>>)>,
    reused: usize,
}

impl Job {
    /// One edit in `calm` touches an earlier artifact.
    fn new(seed: u64, calm: u8, state_bytes: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let edits = (0..STEPS).map(|step| {
            let mut edits = vec![(format!("layer {step}"), Some(noise(step as u64, 50)))];
            if step > 0 && rng.u8(..calm) == 0 {
                let bytes = rng.bool().then(|| noise(rng.u64(..2), 20));
                edits.push((format!("layer {}", rng.usize(..step)), bytes));
            }
            if rng.u8(..calm) == 0 {
                edits.insert(
                    rng.usize(..2),
                    ("summary".into(), Some(noise(rng.u64(..2), 9))),
                );
            }
            edits
        });
        Self {
            edits: edits.collect(),
            hands_over: !seed.is_multiple_of(3),
            config: |config, seed| {
                let interval = Interval::steps([1, 1, 2, 4][seed as usize % 4]).unwrap();
                config
                    .interval(interval)
                    .keep_every([2, 3, 99, 99, 5][seed as usize % 5])
            },
            seed,
            state: (
                0,
                Tensor::from_vec([state_bytes], noise(0, state_bytes)).unwrap(),
            ),
            waiting: Vec::new(),
            reused: 0,
        }
    }

    fn expected(&self, cursor: usize) -> Contents {
        let mut contents = Contents::new();
        for (name, bytes) in self.edits[..cursor].iter().flatten().cloned() {
            match bytes {
                Some(bytes) => contents.insert(name, bytes),
                None => contents.remove(&name),
            };
        }
        contents
    }

    fn run(&self, process: &SimProcess, root: &str) -> Result<()> {
        let config = (self.config)(Config::new(root), self.seed).watch(false);
        let checkpoint = Checkpoint::open_in(config.replay(true), process.env())?;
        let handle = checkpoint.handle();
        let looper = Looper::new(Plan::numbered("layer", STEPS)?).with(checkpoint);
        let outcome = looper.run(&mut self.clone(), |job, step| {
            assert_eq!(job.state.0, step.index());
            job.state.0 += 1;
            job.state.1.bytes_mut()?[step.index()] ^= 1;
            let is_reused = step.index() < job.reused;
            if !is_reused {
                job.waiting.extend(job.edits[step.index()].clone());
            }
            handle.log("loss", if is_reused { -1.0 } else { step.index() as f64 })
        });
        outcome.map(drop)
    }

    fn give(&mut self, artifacts: &mut Handover) {
        for (name, bytes) in self.waiting.drain(..) {
            match bytes {
                Some(bytes) => artifacts.add(name, Artifact::bytes(bytes)),
                None => artifacts.remove(name),
            }
        }
    }

    /// Runs the fork to its end, which must be that of the parent.
    fn assert_finishes(&self, machine: &Machine) {
        self.run(&machine.process(), NEW).unwrap();
        let [own, parents] = [NEW, ROOT].map(|root| snapshot(machine, root));
        assert_eq!(own.state(), parents.state());
        assert_eq!(contents(&own), self.expected(STEPS));
        let history = History::open_serial(root_on(&machine.process(), NEW)).unwrap();
        let log = step_log::read(&history, STEPS as u64).unwrap();
        let losses = log.values().map(|numbers| numbers["loss"] as usize);
        assert!(losses.eq(0..STEPS), "{log:?}");
    }
}

impl Adapter for Job {
    type State = (usize, Tensor);

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn hand_over(&mut self, artifacts: &mut Handover) -> Result<()> {
        if self.hands_over {
            self.give(artifacts);
        }
        Ok(())
    }

    fn capture(&mut self) -> Result<Capture<Self::State>> {
        let mut capture = Capture::new(self.state.clone());
        self.give(&mut capture.artifacts);
        Ok(capture)
    }

    fn restore(&mut self, state: Self::State, _: Artifacts) -> Result<()> {
        self.state = state;
        Ok(())
    }

    fn replay(&mut self, replay: Replay) -> Result<()> {
        self.reused = replay.reused();
        Ok(())
    }
}

fn root_on(process: &SimProcess, path: &str) -> Root {
    Root::new(Path::new(path), process.env()).unwrap()
}

fn snapshot(machine: &Machine, root: &str) -> Snapshot {
    load_in(Path::new(root), machine.process().env()).unwrap()
}

fn contents(snapshot: &Snapshot) -> Contents {
    let read = |(name, stored): (&str, Stored)| (name.into(), stored.read().unwrap().into());
    snapshot.artifacts().iter().map(read).collect()
}

fn fork(process: &SimProcess, from: &str, to: &str, at: usize) -> Result<Fork> {
    let [from, to] = [from, to].map(|path| root_on(process, path));
    fork_to(&from, &to, &ForkPoint::Cursor(at), &ForkOptions::default())
}

fn finished(job: &Job) -> Machine {
    let machine = Machine::new(Locks::Local);
    job.run(&machine.process(), ROOT).unwrap();
    machine.after_power_cut(Loss::Nothing)
}

/// The cursors that a refusal says would work.
fn offered(refusal: &Error) -> Vec<usize> {
    let text = refusal.to_string();
    let ranges = text.split_once("it can be at ").unwrap().1.split(", ");
    let range = |range: &str| {
        let (first, last) = range.split_once(" to ").unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    ranges.flat_map(range).collect()
}

#[test]
fn fork_has_the_artifacts_of_its_cursor_or_names_the_cursors_that_work() {
    let (mut replayed, mut refused) = (0, 0);
    for seed in 0..(120 * states_wanted() / STATES) as u64 {
        let job = Job::new(seed, [3, 8][seed as usize / 60 % 2], STEPS);
        let parent = finished(&job);
        let works = offered(&fork(&parent.process(), ROOT, NEW, STEPS + 1).unwrap_err());
        for at in 1..=STEPS {
            let machine = parent.after_power_cut(Loss::Nothing);
            let made = fork(&machine.process(), ROOT, NEW, at);
            assert_eq!(
                made.is_ok(),
                works.contains(&at),
                "seed {seed} at {at}: {made:?}"
            );
            let Ok(made) = made else {
                refused += 1;
                continue;
            };
            replayed += usize::from(made.replay);
            assert_eq!(
                contents(&snapshot(&machine, NEW)),
                job.expected(at),
                "seed {seed} at {at}"
            );
            // A fork of it, before it has run and afterwards.
            let again = 1 + (seed as usize + at) % STEPS;
            for to in ["/forks/early", "/forks/late"] {
                if fork(&machine.process(), NEW, to, again).is_ok() {
                    let found = contents(&snapshot(&machine, to));
                    assert_eq!(found, job.expected(again), "seed {seed} at {at}, {again}");
                }
                job.assert_finishes(&machine);
            }
        }
    }
    assert!(replayed > 100 && refused > 100, "{replayed} {refused}");
    report(format_args!(
        "{replayed} forks replayed, and {refused} refused"
    ));
}

#[test]
fn order_of_artifacts_gives_away_most_that_the_first_release_did_not_note() {
    let (mut open, mut closed, mut lacking) = (0, 0, 0);
    for seed in 0..300 {
        let job = Job::new(seed, 8, STEPS);
        let machine = finished(&job);
        let history = History::open_serial(root_on(&machine.process(), ROOT)).unwrap();
        let older = history.cursors()[history.cursors().len() - 2];
        let [table, older] = [STEPS as u64, older].map(|at| history.outline(at).unwrap().table);
        let gaps = gaps::infer(&table, &older, STEPS as u64);
        for at in 1..STEPS {
            if gaps.iter().any(|gap| gap.contains(at as u64)) {
                closed += 1;
                continue;
            }
            open += 1;
            let mut expected = job.expected(at);
            for (name, entry) in table.iter().filter(|(_, entry)| entry.step < at as u64) {
                let bytes = expected.remove(&**name).unwrap();
                assert_eq!(
                    entry.at.content.digest,
                    Digest::of(&bytes),
                    "seed {seed} at {at}"
                );
            }
            lacking += usize::from(!expected.is_empty());
        }
    }
    // The order cannot show everything, which is why such a fork warns.
    assert!(
        open > 200 && closed > 200 && lacking < open / 20,
        "{open} {closed} {lacking}"
    );
    report(format_args!(
        "{lacking} of {open} forks with no gaps noted lack an artifact"
    ));
}

#[test]
fn job_that_replaces_nothing_is_forked_at_every_step() {
    let mut job = Job::new(1, 1, STEPS);
    (job.edits.iter_mut())
        .for_each(|edits| edits.retain(|(_, bytes)| bytes.as_ref().is_some_and(|b| b.len() == 50)));
    for seed in 0..4 {
        job.seed = seed;
        let refusal = fork(&finished(&job).process(), ROOT, NEW, STEPS + 1).unwrap_err();
        assert_eq!(offered(&refusal), Vec::from_iter(1..=STEPS));
    }
}

fn calm_job() -> Job {
    Job {
        config: |config, _| config,
        ..Job::new(1, u8::MAX, SMALL_BYTES)
    }
}

#[test]
fn power_cut_in_a_fork_or_its_replay_leaves_it_absent_or_whole() {
    let (job, mut states) = (calm_job(), 0);
    let parent = finished(&job);
    for (at, links) in [(3, true), (STEPS - 1, true), (3, false)] {
        let mut machine = parent.after_power_cut(Loss::Nothing);
        if !links {
            machine = machine.with_caches(Caches::WithoutLinks);
        }
        let (outcomes, process) = (Outcomes::default(), machine.process());
        outcomes.watch(&machine, &process, || 0);
        let made = fork(&process, ROOT, NEW, at).unwrap();
        assert_eq!((made.replay, made.bytes_copied == 0), (at == 3, links));
        outcomes.cut(&machine, 1);
        if links {
            outcomes.watch(&machine, &process, || 1);
            job.run(&process, NEW).unwrap();
        }
        for (booted, promised) in outcomes.take() {
            states += 1;
            assert_eq!(booted.stored(ROOT), parent.stored(ROOT));
            if booted.names(NEW).is_none() {
                assert_eq!(promised, 0, "a fork that was reported is lost");
                fork(&booted.process(), ROOT, NEW, at).unwrap();
                assert_eq!(booted.names("/forks").unwrap(), ["new"]);
            }
            let found = snapshot(&booted, NEW);
            assert_eq!(contents(&found), job.expected(at.max(found.cursor())));
            job.assert_finishes(&booted);
        }
    }
    report(format_args!("{states} crash states of forks and replays"));
}

#[test]
fn failing_call_leaves_a_fork_absent_or_whole_and_its_parent_alone() {
    let job = calm_job();
    let parent = finished(&job);
    for fault in [Fault::Fail(libc::EIO), Fault::FailAfter(libc::EIO)] {
        for failing in 0.. {
            let machine = parent.after_power_cut(Loss::Nothing);
            let (process, mut calls) = (machine.process(), 0..);
            let roots = [ROOT, NEW].map(|path| root_on(&process, path));
            let fired = std::sync::Arc::new(std::sync::Once::new());
            let fire = fired.clone();
            process.on_call(move |_| match calls.next() == Some(failing) {
                true => (fire.call_once(|| ()), fault).1,
                false => Fault::None,
            });
            let (made, warned) = warnings(|| {
                fork_to(
                    &roots[0],
                    &roots[1],
                    &ForkPoint::Cursor(3),
                    &ForkOptions::default(),
                )
            });
            assert_eq!(
                (machine.stored(ROOT), warned),
                (parent.stored(ROOT), Vec::new())
            );
            let booted = machine.after_power_cut(Loss::All);
            if made.is_ok() || booted.names(NEW).is_some() {
                job.assert_finishes(&booted);
            }
            if !fired.is_completed() {
                break;
            }
        }
    }
}
