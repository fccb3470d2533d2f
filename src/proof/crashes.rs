//! The crash search on one thread: cuts the power after every call that changes the disk.

use std::collections::HashSet;
use std::sync::Arc;

use super::explorer::Explorer;
use super::scenarios::{NO_OMISSION, Scenario, copied, eventful};
use super::script::Script;
use super::trial::Trial;
use super::{Outcome, report, states_wanted};

#[derive(Default)]
struct Tally {
    states: HashSet<super::signature::Signature>,
    points: usize,
    nested: usize,
    runs: u64,
}

impl Tally {
    fn explore(&mut self, scenario: Scenario, script: Script, patience: usize) -> Outcome {
        let explorer = Explorer::new(script.seed, patience);
        scenario(&Arc::new(script), &explorer, NO_OMISSION)?;
        self.nested += explorer.recover()?;
        self.states.extend(explorer.states());
        self.points += explorer.points();
        self.runs += 1;
        Ok(())
    }
}

#[test]
fn power_cut_at_any_call_and_again_in_recovery_loses_nothing() {
    let (mut tally, wanted) = (Tally::default(), states_wanted());
    // A bound, so that a simulation which stops finding new states fails instead of hanging.
    for seed in 0..wanted as u64 / 200 {
        let outcome = match seed % 64 {
            1 => tally.explore(eventful, Script::with_large_data(seed), 1),
            n if n % 8 == 2 => tally.explore(copied, Script::new(seed), 6),
            _ => tally.explore(eventful, Script::new(seed), 6),
        };
        outcome.unwrap_or_else(|why| panic!("seed {seed}: {why}"));
        if tally.states.len() >= wanted {
            break;
        }
    }
    let Tally {
        states,
        points,
        nested,
        runs,
    } = tally;
    let stored: HashSet<_> = states.iter().map(|state| state.stored).collect();
    report(format_args!(
        "{} distinct crash states ({} by CURRENT and objects alone) from {points} crash points \
         of {runs} runs; {nested} recoveries were from a cut during a recovery",
        states.len(),
        stored.len(),
    ));
    assert!(states.len() >= wanted && nested > wanted / 10);
}

#[test]
fn power_cut_loses_nothing_in_a_compaction_or_a_lazy_resume() {
    let (mut tally, seeds) = (Tally::default(), states_wanted() as u64 / 20_000);
    for seed in 0..seeds {
        let cases: [(Scenario, _); 3] = [
            (eventful, Script::with_dead_pack(seed)),
            (eventful, Script::new(seed).verifying_lazily()),
            (copied, Script::new(seed).verifying_lazily()),
        ];
        for (number, (scenario, script)) in cases.into_iter().enumerate() {
            let outcome = tally.explore(scenario, script, 1);
            outcome.unwrap_or_else(|why| panic!("seed {seed}, case {number}: {why}"));
        }
    }
    report(format_args!(
        "{} distinct crash states from {} runs that compact or resume lazily",
        tally.states.len(),
        tally.runs
    ));
}

#[test]
fn script_with_a_dead_pack_does_compact_it() {
    let trial = Trial::fresh(&Arc::new(Script::with_dead_pack(0)));
    let mut attempt = trial.start(&trial.machine.process()).unwrap();
    let is_alone = [1, 2].map(|cursor| {
        attempt.run_to(cursor).unwrap();
        let alive = attempt.handle.artifacts().require("alive").unwrap();
        alive.entry.at.is_whole()
    });
    assert_eq!(is_alone, [false, true]);
}
