//! Races two writers on one root. The lock excludes nobody, and each takes the other for dead.

use std::collections::BTreeSet;
use std::sync::Arc;

use fastrand::Rng;

use super::audit::{Promise, audit_finished};
use super::explorer::Explorer;
use super::script::Script;
use super::trial::Trial;
use super::{Outcome, report, states_wanted};
use crate::Error;
use crate::sys::sim::{Call, Fault, Locks, Machine, SimProcess, interleave};

/// Changes what a call does, for the mutation test.
pub(super) type Tamper = fn(&Machine, &Call) -> Fault;

/// Lets two writers fight over one root, and cuts the power between any two of their calls.
/// Returns the cursors at which a running writer was replaced.
pub(super) fn race(seed: u64, tamper: Tamper) -> Outcome<Vec<usize>> {
    let (script, mut rng) = (Arc::new(Script::new(seed)), Rng::with_seed(!seed));
    let machine = script.machine(Locks::ExcludeNobody);
    let trial = Trial::new(&script, machine.clone(), Promise::default());
    let explorer = Explorer::new(seed, 0);
    let processes = ["alpha", "beta"].map(|host| machine.process_on(host));
    // Neither renews its lease, so each replaces the other in the middle of its work.
    processes.iter().for_each(SimProcess::pause);

    let (stride, delay) = (1 << rng.u32(..7), rng.usize(..300));
    let writer = |process: &SimProcess| {
        if process.pid == processes[1].pid {
            (0..delay).for_each(|_| drop(process.env().disk.stat("/".as_ref())));
        }
        let mut replaced = Vec::new();
        for _ in 0..3 {
            let mut running = false;
            let attempt = trial.start(process).inspect(|_| running = true);
            match attempt.and_then(|attempt| attempt.finish()) {
                Ok(()) => break,
                Err(Error::Fenced { .. }) if running => replaced.push(trial.promise().acknowledged),
                Err(Error::Fenced { .. } | Error::Busy { .. }) => {}
                Err(error) => return Err(format!("a writer failed: {error}")),
            }
        }
        Ok(replaced)
    };
    let watch = explorer.watch(&trial);
    let hook = move |call: &Call| {
        watch(call);
        tamper(&machine, call)
    };
    let outcomes = interleave((seed, stride), &processes, hook, writer);
    explorer.cut(&trial);
    explorer.verdict()?;
    let replaced = outcomes.into_iter().collect::<Outcome<Vec<_>>>()?.concat();

    // Both write the same bytes, so one commit that overwrote another shows only here.
    let committed = trial.committed();
    if BTreeSet::from_iter(&committed).len() < committed.len() {
        return Err(format!("a cursor was acknowledged twice: {committed:?}"));
    }
    let last = trial.start(&trial.machine.process());
    (last.and_then(|attempt| attempt.finish())).map_err(|error| error.to_string())?;
    audit_finished(&script, &trial.machine)?;
    Ok(replaced)
}

#[test]
fn replaced_writer_damages_no_acknowledged_commit() {
    let races = states_wanted() / 400;
    let race = |seed| race(seed, |_, _| Fault::None).unwrap_or_else(|e| panic!("seed {seed}: {e}"));
    let replaced: Vec<_> = (0..races as u64).flat_map(race).collect();
    report(format_args!(
        "{races} races of two writers, in which a running writer was replaced {} times",
        replaced.len()
    ));
    assert!(replaced.len() >= races);
    assert!(BTreeSet::from_iter(replaced).len() >= 5);
}
