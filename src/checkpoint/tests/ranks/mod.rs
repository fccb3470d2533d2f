//! Ranks that commit together. Each has a machine of its own.

mod mirrors;

use super::*;
use crate::store::{History, Root};
use crate::thread_group::group_of;

const SIZE: usize = 3;
const STEPS: usize = 6;

type Hook = dyn FnMut(usize, &StopHandle, &CheckpointHandle) -> Result<()> + Send;

/// What a rank has before it runs, for a test to change.
struct Rank {
    number: usize,
    process: SimProcess,
    config: Config,
    steps: usize,
    toy: Toy,
    before_step: Box<Hook>,
}

impl Rank {
    fn set(&mut self, change: impl FnOnce(Config) -> Config) {
        self.config = change(self.config.clone());
    }

    fn fail_at(&mut self, failing: usize) {
        self.before_step = Box::new(move |step, _, _| match step == failing {
            true => Err(Error::job("out of memory")),
            false => Ok(()),
        });
    }

    fn stop_in(&mut self, stopping: usize) {
        self.before_step = Box::new(move |step, stop, _| {
            if step == stopping {
                stop.request(StopReason::Signal);
            }
            Ok(())
        });
    }

    fn run(&mut self, group: impl Group + 'static) -> Result<Outcome> {
        let checkpoint = open_in(self.config.clone().group(group), self.process.env())?;
        let handle = checkpoint.handle();
        let looper = Looper::new(plan(self.steps)).with(checkpoint);
        let stop = looper.stop_handle();
        looper.run(&mut self.toy, |toy, step| {
            (self.before_step)(step.index(), &stop, &handle)?;
            toy.step(step)
        })
    }
}

/// How a rank's attempt ended, and the cursor that it resumed from.
type Ended = (Result<Outcome>, usize);

fn machines() -> Vec<Machine> {
    (0..SIZE).map(|_| machine()).collect()
}

fn run_all(machines: &[Machine], adjust: impl Fn(&mut Rank) + Sync) -> Vec<Ended> {
    let run = |number, machine: &Machine, group| {
        let mut rank = Rank {
            number,
            process: machine.process(),
            config: config(),
            steps: STEPS,
            toy: Toy::new(),
            before_step: Box::new(|_, _, _| Ok(())),
        };
        adjust(&mut rank);
        let outcome = rank.run(group);
        (
            outcome,
            rank.toy
                .called("restore ")
                .first()
                .map_or(0, |at| at.parse().unwrap()),
        )
    };
    std::thread::scope(|scope| {
        let ranks = machines.iter().zip(group_of(machines.len())).enumerate();
        let ranks = ranks
            .map(|(number, (machine, group))| scope.spawn(move || run(number, machine, group)));
        Vec::from_iter(ranks)
            .into_iter()
            .map(|rank| rank.join().unwrap())
            .collect()
    })
}

/// Machines whose ranks stopped together after `cursor` steps.
fn machines_at(cursor: usize) -> Vec<Machine> {
    let machines = machines();
    assert_stopped(&run_all(&machines, |rank| rank.stop_in(cursor - 1)), cursor);
    machines
}

fn root_of(rank: usize) -> PathBuf {
    Path::new(ROOT).join(store::rank_name(rank))
}

fn history_of(machines: &[Machine], rank: usize) -> History {
    History::open(Root::new(&root_of(rank), machines[rank].process().env()).unwrap()).unwrap()
}

fn power_cut(machines: &[Machine], loss: Loss) -> Vec<Machine> {
    machines
        .iter()
        .map(|machine| machine.after_power_cut(loss))
        .collect()
}

fn all_stored(machines: &[Machine]) -> Vec<BTreeMap<PathBuf, Vec<u8>>> {
    machines
        .iter()
        .enumerate()
        .map(|(rank, machine)| machine.stored(root_of(rank)))
        .collect()
}

#[track_caller]
fn assert_stopped(ended: &[Ended], cursor: usize) {
    let expected = Outcome::Stopped {
        cursor,
        reason: StopReason::Signal,
    };
    assert!(
        ended
            .iter()
            .all(|(outcome, _)| outcome.as_ref().ok() == Some(&expected)),
        "{ended:?}"
    );
}

/// Asserts that one rank has its own error, and that the others name that rank.
#[track_caller]
fn assert_failed(ended: &[Ended], failing: usize, says: &str) {
    for (number, (outcome, _)) in ended.iter().enumerate() {
        let error = outcome.as_ref().unwrap_err();
        assert_says(error, &[says]);
        assert_eq!(
            matches!(error, Error::Rank { rank, .. } if *rank == failing),
            number != failing,
            "{error}"
        );
    }
}

/// Runs all ranks to the end, checks their bytes, and returns the cursor that all resumed from.
#[track_caller]
fn finish_all(machines: &[Machine], adjust: impl Fn(&mut Rank) + Sync) -> usize {
    let (ended, straight) = (
        run_all(machines, adjust),
        snapshot(&machine_at(STEPS, STEPS)),
    );
    for (rank, machine) in power_cut(machines, Loss::All).iter().enumerate() {
        assert!(
            matches!(ended[rank], (Ok(Outcome::Finished), at) if at == ended[0].1),
            "{ended:?}"
        );
        let found = load_in(&root_of(rank), machine.process().env()).unwrap();
        assert_eq!(found.state(), straight.state());
        assert_eq!(contents(found.artifacts()), contents(straight.artifacts()));
    }
    ended[0].1
}

#[test]
fn stop_on_one_rank_stops_all_at_one_step_although_no_commit_is_due() {
    let machines = machines();
    let ended = run_all(&machines, |rank| {
        rank.set(|config| config.interval("step:100".parse().unwrap()));
        if rank.number == 1 {
            rank.stop_in(2);
        }
    });
    assert_stopped(&ended, 3);
    assert_eq!(finish_all(&power_cut(&machines, Loss::All), |_| {}), 3);
}

#[test]
fn commit_that_is_due_on_one_rank_is_made_on_all() {
    let machines = machines();
    finish_all(&machines, |rank| {
        let interval = ["step:100", "step:4", "step:5"][rank.number]
            .parse()
            .unwrap();
        rank.set(|config| config.interval(interval).keep_last(9));
        rank.process = rank.process.clone().with_threads();
    });
    assert!((0..SIZE).all(|rank| history_of(&machines, rank).cursors() == [4, 5, 6]));
}

#[test]
fn kill_of_a_rank_at_any_call_and_a_power_cut_lose_nothing_that_was_reported_durable() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};
    for survives in 0.. {
        let (machines, reported) = (machines(), Arc::new(AtomicUsize::new(0)));
        let ended = run_all(&machines, |rank| {
            let (reported, mut calls) = (reported.clone(), 0..);
            rank.set(|config| config.background(survives % 2 == 0));
            rank.before_step = Box::new(move |_, _, handle| {
                reported.fetch_max(handle.stats().durable(), Ordering::SeqCst);
                Ok(())
            });
            if rank.number == survives as usize % SIZE {
                rank.process.fail_once(Fault::Kill, move |call| {
                    matches!(call.op, Op::Rename | Op::SyncDir) && calls.next() == Some(survives)
                });
            }
        });
        let resumed = finish_all(&power_cut(&machines, Loss::Seeded(survives)), |_| {});
        assert!(
            resumed >= reported.load(Ordering::SeqCst),
            "after {survives} calls"
        );
        if ended.iter().all(|(outcome, _)| outcome.is_ok()) {
            return assert!(survives > 50 && resumed == STEPS);
        }
    }
}

#[test]
fn cursor_that_ranks_hold_from_different_attempts_is_not_used() {
    let first = machines_at(2);
    let second = power_cut(&first, Loss::Nothing);
    for machines in [&first, &second] {
        assert_stopped(&run_all(machines, |rank| rank.stop_in(2)), 3);
    }
    let mixed = [first[0].clone(), second[1].clone(), first[2].clone()];
    assert!((0..SIZE).all(|rank| history_of(&mixed, rank).cursors().pop() == Some(3)));
    assert_eq!(finish_all(&mixed, |_| {}), 2);
}

#[test]
fn damage_on_one_rank_takes_all_back_to_the_generation_before() {
    let machines = machines_at(3);
    let continuation = history_of(&machines, 2).manifest(3).unwrap().continuation;
    machines[2].remove_file(root_of(2).join(store::object_name(continuation.digest)));
    assert_eq!(finish_all(&machines, |_| {}), 2);
}

#[test]
fn lost_disk_is_an_error_on_every_rank_and_nothing_changes() {
    let mut machines = machines_at(1);
    machines[1] = machine();
    let before = all_stored(&machines);
    for _ in 0..2 {
        for (outcome, _) in run_all(&machines, |_| {}) {
            assert!(matches!(outcome, Err(Error::Corrupt { .. })));
            assert_says(
                outcome.unwrap_err(),
                &[
                    "rank-1 holds no checkpoint",
                    "no checkpoint is common to all ranks",
                ],
            );
        }
    }
    assert!(
        [0, 2]
            .iter()
            .all(|&rank| all_stored(&machines)[rank] == before[rank])
    );
}

#[test]
fn first_commit_that_not_every_rank_made_is_given_up() {
    let machines = machines();
    let ended = run_all(&machines, |rank| {
        rank.set(|config| config.background(false));
        if rank.number == 1 {
            rank.process.fail_once(Fault::Fail(libc::ENOSPC), |call| {
                call.is(Op::Rename, "objects")
            });
        }
    });
    assert_failed(&ended, 1, "No space");
    assert_eq!(history_of(&machines, 0).cursors(), [1]);
    let required = run_all(&machines, |rank| {
        rank.set(|config| config.resume(Resume::Required))
    });
    assert!(
        required
            .iter()
            .all(|(outcome, _)| matches!(outcome, Err(Error::NotFound { .. })))
    );
    assert_eq!(finish_all(&machines, |_| {}), 0);
}

#[test]
fn agreed_generations_stay_while_one_rank_cannot_commit() {
    let machines = machines_at(2);
    let ended = run_all(&machines, |rank| {
        rank.set(|config| config.on_commit_error(OnCommitError::Continue));
        if rank.number == 0 {
            let is_full = |call: &Call| call.is(Op::Rename, "objects");
            rank.process.on_call(move |call| {
                if is_full(call) {
                    Fault::Fail(libc::ENOSPC)
                } else {
                    Fault::None
                }
            });
        }
    });
    assert_failed(&ended, 0, "No space");
    assert_eq!(history_of(&machines, 1).cursors(), [1, 2, 5, 6]);
    assert_eq!(finish_all(&machines, |_| {}), 2);
}

#[test]
fn error_on_one_rank_is_an_error_on_all_that_names_it() {
    let on_rank_2 = |machines: &[Machine], change: fn(&mut Rank)| {
        run_all(machines, |rank| {
            if rank.number == 2 {
                change(rank);
            }
        })
    };
    let machines = machines();
    assert_failed(
        &on_rank_2(&machines, |rank| rank.fail_at(3)),
        2,
        "out of memory",
    );
    let before = all_stored(&machines);
    assert_failed(
        &on_rank_2(&machines, |rank| rank.set(|c| c.keep_last(1))),
        2,
        "keep_last",
    );
    assert_failed(
        &on_rank_2(&machines, |rank| rank.toy.identity = Identity::new()),
        2,
        "quantization",
    );
    assert_says(
        on_rank_2(&machines, |rank| rank.steps = 9)
            .remove(0)
            .0
            .unwrap_err(),
        &["rank 2", "9 steps"],
    );
    let holder = open_in(Config::new(root_of(2)), machines[2].process().env());
    assert_failed(&on_rank_2(&machines, |_| {}), 2, "is in use");
    drop(holder);
    assert_eq!(all_stored(&machines), before);
    assert_eq!(finish_all(&machines, |_| {}), 3);
}

#[test]
fn other_world_size_or_no_group_is_refused_whatever_may_change() {
    let machines = machines_at(2);
    let before = all_stored(&machines);
    let (outcome, _) =
        run_all(&machines[..2], |rank| rank.set(|c| c.allow_changes(["*"]))).remove(0);
    assert_says(
        outcome.unwrap_err(),
        &["world_size: checkpoint has 3, this run has 2"],
    );
    let alone = open_in(config(), machines[0].process().env());
    assert_says(
        alone.unwrap_err(),
        &["checkpoint has a group of ranks, this run has no group"],
    );
    assert_eq!(all_stored(&machines), before);

    let (outcome, _) = run_all(&[machine_at(2, STEPS)], |_| {}).remove(0);
    assert_says(outcome.unwrap_err(), &["checkpoint has no group"]);
}

#[test]
fn machines_that_come_back_under_other_ranks_do_not_start_at_0() {
    let mut machines = machines_at(2);
    machines.rotate_left(1);
    for (outcome, _) in run_all(&machines, |_| {}) {
        assert_says(outcome.unwrap_err(), &["that rank now runs elsewhere"]);
    }
    machines.rotate_right(1);
    assert_eq!(finish_all(&machines, |_| {}), 2);
}

#[test]
fn loading_a_generation_that_was_not_agreed_warns() {
    let machines = machines_at(1);
    let load = || {
        warnings(|| {
            load_in(&root_of(0), machines[0].process().env())
                .unwrap()
                .cursor()
        })
    };
    assert_eq!(load(), (1, vec![]));
    run_all(&machines, |rank| {
        if rank.number == 1 {
            rank.process
                .fail_once(Fault::Kill, |call| call.is(Op::Rename, "objects"));
        }
    });
    assert_says(&load().1[0], &["2 steps, which the other ranks may not"]);
}

#[test]
fn all_ranks_capture_again_when_a_complete_capture_fails_on_one() {
    let machines = machines();
    let ended = run_all(&machines, |rank| {
        rank.set(|config| config.on_commit_error(OnCommitError::Continue));
        (rank.toy.complete, rank.toy.late, rank.steps) = (true, false, 2);
        let (process, fails) = (rank.process.clone(), rank.number == 1);
        rank.before_step = Box::new(move |step, _, _| {
            if fails && step == 0 {
                process.fail_once(Fault::Fail(libc::ENOSPC), |call| {
                    call.is(Op::SyncDir, "objects")
                });
            }
            Ok(())
        });
    });
    assert!(
        ended
            .into_iter()
            .all(|(outcome, _)| outcome.unwrap().is_finished())
    );
    for rank in 0..SIZE {
        // Only the rank whose commit failed never got a handle to the first layer.
        let table = history_of(&machines, rank).outline(2).unwrap().table;
        assert_eq!(table.contains_key("layer.0"), rank == 1);
    }
}
