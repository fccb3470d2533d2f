//! A group that changes its size loses no step and no batch, wherever the power is cut.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::outcomes::Outcomes;
use super::{ROOT, STATES, report, states_wanted};
use crate::checkpoint::load_in;
use crate::store::rank_name;
use crate::sys::sim::{Locks, Loss, Machine};
use crate::thread_group::group_of;
use crate::*;

const STEPS: usize = 5;
const BATCHES: usize = 7;

/// Each batch lists the steps that it went through, and has an artifact from each.
#[derive(Default)]
struct Job {
    batches: BTreeMap<usize, Vec<usize>>,
    made: Vec<(String, Artifact)>,
}

fn output(batch: usize, step: usize) -> String {
    format!("{batch} after {step}")
}

impl Adapter for Job {
    type State = BTreeMap<usize, Vec<usize>>;

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> Result<Capture<Self::State>> {
        Ok(Capture::new(self.batches.clone()).with_artifacts(self.made.drain(..)))
    }

    fn restore(&mut self, batches: Self::State, artifacts: Artifacts) -> Result<()> {
        for (name, stored) in artifacts.iter() {
            assert_eq!(stored.read()?, name);
        }
        self.batches = batches;
        Ok(())
    }

    fn reshard(
        &mut self,
        old: &[OldRank],
        rank: usize,
        size: usize,
    ) -> Result<Capture<Self::State>> {
        let (mut own, mut artifacts) = (Self::State::new(), Vec::new());
        for old in old {
            let mut batches: Self::State = state::from_value(old.state()?)?;
            batches.retain(|batch, _| batch % size == rank);
            for (&batch, &step) in batches
                .iter()
                .flat_map(|(b, all)| all.iter().map(move |s| (b, s)))
            {
                let stored = old.artifacts().require(&output(batch, step))?;
                let artifact = match step {
                    0 => Artifact::bytes(stored.read()?),
                    _ => stored.into(),
                };
                artifacts.push((output(batch, step), artifact));
            }
            own.extend(batches);
        }
        Ok(Capture::new(own).with_artifacts(artifacts))
    }
}

/// One attempt of a group, all of whose ranks share a machine.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    size: usize,
    until: usize,
    reshards: bool,
    cuts: Option<&'a Outcomes>,
}

impl Attempt<'_> {
    fn of(size: usize, until: usize) -> Self {
        Self {
            size,
            until,
            reshards: true,
            cuts: None,
        }
    }

    /// Returns the cursor that the ranks began at.
    fn run(self, machine: &Machine, durable_before: usize) -> Result<usize> {
        let durable = Arc::new(AtomicUsize::new(durable_before));
        let rank = |(rank, group)| {
            let (process, seen) = (machine.process(), durable.clone());
            if let Some(cuts) = self.cuts {
                cuts.watch(machine, &process, move || seen.load(SeqCst));
            }
            let config = Config::new(ROOT).watch(false).reshard(self.reshards);
            let checkpoint = Checkpoint::open_in(config.group(group), process.env())?;
            let (handle, mut job) = (checkpoint.handle(), Job::default());
            let own = (0..BATCHES).filter(|batch| batch % self.size == rank);
            job.batches.extend(own.map(|batch| (batch, Vec::new())));
            let looper = Looper::new(Plan::numbered("step", STEPS)?).with(checkpoint);
            let stop = looper.stop_handle();
            let mut run = looper.start(&mut job)?;
            let began = run.cursor();
            while let Some(step) = run.next_step() {
                for (batch, steps) in &mut job.batches {
                    steps.push(step.index());
                    let name = output(*batch, step.index());
                    job.made.push((name.clone(), Artifact::bytes(name)));
                }
                if step.index() + 1 == self.until {
                    stop.request(StopReason::Caller);
                }
                run.boundary(&mut job, &step)?;
                durable.fetch_max(handle.stats().durable(), SeqCst);
            }
            run.finish(&mut job).map(|_| began)
        };
        std::thread::scope(|scope| {
            let ranks = group_of(self.size).into_iter().enumerate();
            let ranks = Vec::from_iter(ranks.map(|each| scope.spawn(|| rank(each))));
            let began = ranks.into_iter().map(|rank| rank.join().unwrap());
            began.collect::<Result<Vec<_>>>().map(|began| began[0])
        })
    }
}

#[track_caller]
fn assert_finished(machine: &Machine, size: usize) {
    let (machine, mut batches) = (machine.after_power_cut(Loss::All), Vec::new());
    for rank in 0..size {
        let root = Path::new(ROOT).join(rank_name(rank));
        let found = load_in(&root, machine.process().env()).unwrap();
        let own: BTreeMap<usize, Vec<usize>> = state::from_value(found.state().clone()).unwrap();
        assert_eq!(found.artifacts().len(), own.len() * STEPS);
        for (batch, steps) in own {
            assert_eq!(steps, Vec::from_iter(0..STEPS));
            for name in steps.into_iter().map(|step| output(batch, step)) {
                assert_eq!(
                    found.artifacts().require(&name).unwrap().read().unwrap(),
                    name
                );
            }
            batches.push(batch);
        }
    }
    batches.sort_unstable();
    assert_eq!(batches, Vec::from_iter(0..BATCHES));
}

#[test]
fn power_cut_in_a_reshard_loses_neither_layout() {
    let mut states = 0;
    for sizes in [&[4, 2][..], &[2, 3], &[4, 2, 3], &[1, 2], &[2, 1]] {
        let [earlier @ .., old, new] = sizes else {
            unreachable!()
        };
        let (machine, cuts) = (Machine::new(Locks::Local), Outcomes::default());
        for size in earlier {
            Attempt::of(*size, 1).run(&machine, 0).unwrap();
        }
        Attempt::of(*old, 2).run(&machine, 0).unwrap();
        let watched = Attempt {
            cuts: Some(&cuts),
            ..Attempt::of(*new, 4)
        };
        assert_eq!(watched.run(&machine, 2).unwrap(), 2);
        cuts.cut(&machine, 4);

        let all = cuts.take();
        let stride = (all.len() * STATES / 150 / states_wanted()).max(1);
        for (number, (booted, durable)) in all.into_iter().step_by(stride).enumerate() {
            states += 1;
            let size = [*new, *old, 3][number % 3];
            let plain = Attempt {
                reshards: false,
                ..Attempt::of(size, STEPS)
            };
            // With no reshard, just the size of the newest complete commit goes on.
            let began = match plain.run(&booted, 0) {
                Ok(began) => {
                    assert_eq!(size, if began == 2 { *old } else { *new });
                    began
                }
                Err(refusal) => {
                    assert!(refusal.to_string().contains("world_size"), "{refusal}");
                    let began = Attempt::of(size, STEPS).run(&booted, 0).unwrap();
                    assert_ne!(size, if began == 2 { *old } else { *new });
                    began
                }
            };
            assert!(
                began >= durable,
                "{sizes:?}: began at {began}, not {durable}"
            );
            assert_finished(&booted, size);
        }
    }
    report(format_args!("{states} crash states of reshards"));
}
