//! Makes each file call of a run fail in turn, and cuts the power afterwards.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::audit::audit_finished;
use super::explorer::Explorer;
use super::scenarios::neglected;
use super::script::{STEPS, Script};
use super::trial::Trial;
use super::{Outcome, report, states_wanted};
use crate::Error;
use crate::sys::sim::{Call, Fault, Loss, Op};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Failure {
    Once,
    /// The call takes effect all the same, as on NFS.
    OnceButApplied,
    /// Until the process ends. A full disk still reads and removes; a broken one does nothing.
    ForGood,
}

fn needs_room(call: &Call) -> bool {
    call.op == Op::Close || (call.changes() && !matches!(call.op, Op::RemoveFile | Op::RemoveDir))
}

/// Runs a job whose `nth` call fails, and then one that finishes on a disk that works. Returns
/// `false` if the job has fewer calls.
fn fail(trial: &Trial, explorer: &Explorer, nth: usize, how: Failure, code: i32) -> Outcome<bool> {
    let (process, struck) = (trial.process_on("here"), Arc::new(AtomicBool::new(false)));
    let (watch, has_struck, mut calls) = (explorer.watch_syncs(trial), struck.clone(), 0..);
    let watch_next = watch.clone();
    process.on_call(move |call| {
        let number = calls.next().unwrap();
        if number < nth {
            return Fault::None;
        }
        has_struck.store(true, Relaxed);
        let fault = match how {
            Failure::OnceButApplied if number == nth => Fault::FailAfter(code),
            _ if number == nth => Fault::Fail(code),
            Failure::ForGood if code == libc::EIO || needs_room(call) => Fault::Fail(code),
            _ => Fault::None,
        };
        watch(call);
        fault
    });

    // The job goes on to its next step after an error, where the commit is tried again. It does
    // two more, which is when what the failure left is collected.
    let mut errors = Vec::new();
    match trial.start(&process) {
        Err(error) => errors.push(error),
        Ok(mut attempt) => {
            let mut after = 0;
            while attempt.run.cursor() < STEPS && after < 3 {
                let outcome = attempt.run_to(attempt.run.cursor() + 1);
                errors.extend(outcome.err());
                after += usize::from(struck.load(Relaxed));
            }
        }
    }
    let cause = io::Error::from_raw_os_error(code).to_string();
    let is_named = |error: &&Error| error.to_string().contains(&cause);
    if let Some(error) = errors.iter().find(|error| !is_named(error)) {
        return Err(format!("the error hides its cause: {error}"));
    }
    if how != Failure::ForGood && errors.len() > 1 {
        return Err(format!("one failure spoiled a later commit: {errors:?}"));
    }

    // The machine stays up, so whatever a failed fsync dropped can still be read.
    let next = trial.process_on("here");
    next.on_call(move |call| {
        watch_next(call);
        Fault::None
    });
    let failed = |error| format!("the next attempt failed: {error}");
    let mut attempt = trial.start(&next).map_err(failed)?;
    attempt.run_to(attempt.run.cursor() + 1).map_err(failed)?;
    next.heal();
    attempt.finish().map_err(failed)?;
    explorer.cut(trial);
    explorer.verdict()?;
    audit_finished(&trial.script, &trial.machine)?;
    Ok(struck.load(Relaxed))
}

/// A few runs, each with a call and a kind of failure that the script's seed picks.
pub(super) fn fail_seeded_calls(script: &Arc<Script>, explorer: &Explorer) -> Outcome {
    let mut rng = Rng::with_seed(!script.seed);
    let kinds = [Failure::Once, Failure::OnceButApplied, Failure::ForGood];
    kinds.into_iter().try_for_each(|how| {
        let (nth, code) = (rng.usize(..200), [libc::EIO, libc::ENOSPC][rng.usize(..2)]);
        match fail(&Trial::fresh(script), explorer, nth, how, code) {
            Ok(true) => Ok(()),
            Ok(false) => Err(format!("the job made fewer than {nth} calls")),
            Err(why) => Err(format!("errno {code}, call {nth}, {how:?}: {why}")),
        }
    })
}

fn fail_every_call(how: Failure, codes: &[i32]) {
    let mut runs = 0;
    for seed in 0..(states_wanted() / 250_000).max(1) as u64 {
        // The even script commits in the background, and the odd one has a lock that works.
        let [new, old] = [0, 1].map(|odd| Arc::new(Script::new(2 * seed + odd)));
        for start in [Trial::fresh(&new), neglected(&old)] {
            let explorer = Explorer::new(seed, 1);
            for &code in codes {
                for nth in 0.. {
                    let machine = start.machine.after_power_cut(Loss::Nothing);
                    let trial = Trial::new(&start.script, machine, start.promise());
                    match fail(&trial, &explorer, nth, how, code) {
                        Ok(true) => runs += 1,
                        Ok(false) if nth > 200 => break,
                        Ok(false) => panic!("the job made only {nth} calls"),
                        Err(why) => panic!(
                            "script {}, errno {code}, call {nth}: {why}",
                            start.script.seed
                        ),
                    }
                }
            }
        }
    }
    report(format_args!("{runs} runs with a failing call ({how:?})"));
}

#[test]
fn any_call_that_fails_once_is_reported_and_loses_nothing() {
    fail_every_call(Failure::Once, &[libc::EIO, libc::ENOSPC]);
}

#[test]
fn any_call_that_is_applied_but_reports_a_failure_loses_nothing() {
    fail_every_call(Failure::OnceButApplied, &[libc::EIO]);
}

#[test]
fn disk_that_breaks_or_fills_for_good_at_any_call_loses_nothing() {
    fail_every_call(Failure::ForGood, &[libc::EIO, libc::ENOSPC]);
}
