//! The crash search on one thread: cuts the power after every call that changes the disk.

use std::collections::HashSet;
use std::sync::Arc;

use super::explorer::Explorer;
use super::scenarios::{NO_OMISSION, Scenario, copied, eventful};
use super::script::Script;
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
