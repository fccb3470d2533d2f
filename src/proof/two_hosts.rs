//! Two hosts on a shared file system, with caches of their own and locks that outlive them.

use std::sync::Arc;

use fastrand::Rng;

use super::audit::{Promise, audit_finished};
use super::script::{STEPS, Script};
use super::trial::Trial;
use super::{Outcome, ROOT, report, states_wanted};
use crate::Error;
use crate::store::{History, Root, load_newest};
use crate::sys::sim::{Caches, Call, Fault, Locks, Op, SimProcess, interleave};
use crate::test_support::assert_says;

const HOSTS: [&str; 2] = ["alpha", "beta"];

fn shared_trial(seed: u64, locks: Locks, caches: Caches) -> Trial {
    let script = Arc::new(Script::new(seed));
    let machine = script.machine(locks).with_seed(seed).with_caches(caches);
    Trial::new(&script, machine, Promise::default())
}

fn root_of(process: &SimProcess) -> Root {
    Root::new(ROOT.as_ref(), process.env()).unwrap()
}

/// Hands a job back and forth. Each holder closes, dies or freezes, and the standby has read
/// `CURRENT` before the holder's last commit.
fn hand_over(seed: u64, locks: Locks, caches: Caches, tamper: fn(&Call) -> Fault) -> Outcome {
    let (trial, mut rng) = (shared_trial(seed, locks, caches), Rng::with_seed(seed));
    let mut frozen = Vec::new();
    for turn in 0..STEPS - 1 {
        let [holder, standby] = [0, 1].map(|n| trial.machine.process_on(HOSTS[(turn + n) % 2]));
        holder.on_call(tamper);
        let failed = |error| format!("the writer after {turn} steps failed: {error}");
        let mut attempt = trial.start(&holder).map_err(failed)?;
        if attempt.run.cursor() != turn {
            let cursor = attempt.run.cursor();
            return Err(format!("it resumed at {cursor}, but {turn} was durable"));
        }
        drop(standby.env().disk.open(&super::in_root("CURRENT")));
        attempt.run_to(turn + 1).map_err(failed)?;
        match rng.u8(..3) {
            0 => holder.kill(),
            1 => {
                holder.pause();
                frozen.push(attempt);
            }
            _ => {}
        }
    }
    let last = trial.start(&trial.machine.process_on("gamma"));
    (last.and_then(|attempt| attempt.finish())).map_err(|error| error.to_string())?;
    for attempt in frozen {
        match attempt.finish() {
            Err(Error::Fenced { .. }) => {}
            other => return Err(format!("a replaced writer ended with {other:?}")),
        }
    }
    audit_finished(&trial.script, &trial.machine).map(drop)
}

fn always_hands_over(locks: Locks, caches: Caches) {
    let runs = states_wanted() as u64 / 1000;
    for seed in 0..runs {
        let outcome = hand_over(seed, locks, caches, |_| Fault::None);
        assert_eq!(outcome, Ok(()), "seed {seed}");
    }
    let handovers = runs as usize * (STEPS - 1);
    report(format_args!("{handovers} handovers, {locks:?}, {caches:?}"));
}

#[test]
fn new_writer_sees_past_its_hosts_cache() {
    for caches in [Caches::WithLinks, Caches::WithoutLinks] {
        always_hands_over(Locks::Unsupported, caches);
    }
}

#[test]
fn silent_holder_is_replaced_though_its_lock_lives_on() {
    always_hands_over(Locks::OutliveHost, Caches::WithLinks);
}

#[test]
fn link_alone_finds_the_newest_current() {
    let stays_cached = |call: &Call| match call.is(Op::Revalidate, "run/CURRENT") {
        true => Fault::Skip,
        false => Fault::None,
    };
    let outcomes =
        |caches| (0..10).map(move |seed| hand_over(seed, Locks::OutliveHost, caches, stays_cached));
    outcomes(Caches::WithLinks).for_each(|outcome| assert_eq!(outcome, Ok(())));
    // With neither, the test can fail.
    let losses: Vec<_> = outcomes(Caches::WithoutLinks)
        .filter_map(Result::err)
        .collect();
    assert_says(losses.join("\n"), &["but 1 was durable"]);
}

#[test]
fn reader_on_another_host_finds_no_damage_in_a_live_root() {
    for seed in 0..states_wanted() as u64 / 500 {
        let trial = shared_trial(seed, Locks::OutliveHost, Caches::WithLinks);
        let processes = HOSTS.map(|host| trial.machine.process_on(host));
        let work = |process: &SimProcess| {
            if process.pid == processes[0].pid {
                return trial.start(process)?.finish();
            }
            for _ in 0..200 {
                let audit = crate::store::audit(&History::open(root_of(process))?, &|_, _| ())?;
                let damage = audit.generations.iter().flat_map(|(_, damage)| damage);
                assert_eq!(damage.count(), 0, "seed {seed}: {:?}", audit.generations);
                let durable = trial.promise().acknowledged as u64;
                let found = load_newest(&root_of(process))?;
                let cursor = found.map_or(0, |found| found.loaded.generation.listed.cursor);
                assert!(cursor >= durable, "seed {seed}: {cursor} of {durable}");
                if cursor == STEPS as u64 {
                    break;
                }
            }
            Ok(())
        };
        let turns = (seed, 1 << (seed % 7));
        for outcome in interleave(turns, &processes, |_| Fault::None, work) {
            outcome.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        }
    }
}
