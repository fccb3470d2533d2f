//! The histories that a root goes through during the crash search, such as a kill and a takeover.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::audit::{Promise, audit_finished, history};
use super::explorer::Explorer;
use super::script::{NAMES, STEPS, Script};
use super::trial::{Attempt, Trial};
use super::{Outcome, ROOT, in_root};
use crate::store::object_name;
use crate::sys::sim::{Call, Fault, Locks, Loss, SimProcess};
use crate::{Error, Stored};

/// Picks the calls to leave out, given whether their process is still opening the root.
pub(super) type Omission = fn(&Call, bool) -> bool;

pub(super) const NO_OMISSION: Omission = |_, _| false;

/// A scenario runs a script to its end, and lets the explorer cut the power throughout.
pub(super) type Scenario = fn(&Arc<Script>, &Explorer, Omission) -> Outcome;

/// Starts a process on `host` that shows each call to `watch`, whose answer is its fault.
fn start(
    trial: &Trial,
    host: &'static str,
    omit: Omission,
    mut watch: impl FnMut(&Call, bool) -> Fault + Send + 'static,
) -> Outcome<(SimProcess, Attempt)> {
    let (process, opening) = (trial.process_on(host), Arc::new(AtomicBool::new(true)));
    let is_opening = opening.clone();
    process.on_call(move |call| match watch(call, is_opening.load(Relaxed)) {
        Fault::None if omit(call, is_opening.load(Relaxed)) => Fault::Skip,
        fault => fault,
    });
    let attempt = trial.start(&process).map_err(|error| error.to_string())?;
    opening.store(false, Relaxed);
    Ok((process, attempt))
}

/// Four writers in a row. The first is killed inside a commit. The second's last generation is
/// damaged. The third falls back, and stalls. The fourth takes over, and the third wakes.
pub(super) fn eventful(script: &Arc<Script>, explorer: &Explorer, omit: Omission) -> Outcome {
    let (trial, mut rng) = (Trial::fresh(script), Rng::with_seed(!script.seed));
    let watch = explorer.watch(&trial);
    let start = |host, killed_at: Option<usize>| {
        let (watch, mut changes) = (watch.clone(), 0..);
        start(&trial, host, omit, move |call, opening| {
            watch(call);
            match !opening && call.changes() && changes.next() == killed_at {
                true => Fault::Kill,
                false => Fault::None,
            }
        })
    };
    let text = |error: Error| error.to_string();

    let (killed, mut first) = start("alpha", Some(rng.usize(15..45)))?;
    assert!(first.run_to(3).is_err() && killed.is_dead());
    drop(first);

    let damaged = rng.usize(3..=4);
    start("alpha", None)?.1.run_to(damaged).map_err(text)?;
    explorer.verdict()?;
    spoil(&trial, damaged);

    let (stalled, mut third) = start("beta", None)?;
    assert_eq!(third.run.cursor(), damaged - 1);
    third.run_to(damaged).map_err(text)?;
    // A lock that works keeps others out for as long as its holder lives.
    match script.locks {
        Locks::Local => stalled.kill(),
        _ => stalled.pause(),
    }

    let (_, mut fourth) = start("gamma", None)?;
    fourth.run_to(damaged + 1).map_err(text)?;
    match third.finish() {
        Err(Error::Fenced { .. }) => {}
        Err(_) if stalled.is_dead() => {}
        other => return Err(format!("the replaced writer ended with {other:?}")),
    }
    fourth.finish().map_err(text)?;
    explorer.cut(&trial);
    explorer.verdict()
}

/// One writer that never waits for a commit, and reads its artifacts while one is in flight.
pub(super) fn busy(script: &Arc<Script>, explorer: &Explorer, omit: Omission) -> Outcome {
    let (trial, mut rng) = (Trial::fresh(script), Rng::with_seed(!script.seed));
    let watch = explorer.watch(&trial);
    let (_, mut attempt) = start(&trial, "alpha", omit, move |call, _| {
        watch(call);
        Fault::None
    })?;
    let text = |error: Error| error.to_string();
    let expect = |cursor: usize, name: &str, stored: Option<Stored>| {
        let read = stored
            .map(|stored| stored.read())
            .transpose()
            .map_err(text)?;
        match read.as_ref() == script.expected[cursor].1.get(name) {
            true => Ok(()),
            false => Err(format!("the loop read a wrong {name:?} of step {cursor}")),
        }
    };
    for cursor in 1..=STEPS {
        attempt.step_to(cursor).map_err(text)?;
        let handle = &attempt.handle;
        let (durable, artifacts) = (handle.stats().durable(), handle.artifacts());
        for name in NAMES {
            match rng.u8(..12) {
                // Seldom, since it may wait for the commit.
                0 => expect(cursor, name, handle.latest(name).map_err(text)?)?,
                1..=8 => expect(durable, name, artifacts.get(name))?,
                _ => {}
            }
        }
    }
    attempt.finish().map_err(text)?;
    explorer.cut(&trial);
    explorer.verdict()?;
    audit_finished(script, &trial.machine).map(drop)
}

/// A root is copied, and resumed before any of the copy is on the disk. Nothing is promised
/// until the resume is reported.
pub(super) fn copied(script: &Arc<Script>, explorer: &Explorer, omit: Omission) -> Outcome {
    let original = Trial::fresh(script);
    let elsewhere = original.machine.after_power_cut(Loss::All);
    let copy = Trial::new(script, elsewhere, Promise::default());
    let text = |error: Error| error.to_string();
    let mut attempt = original.start(&original.machine.process()).map_err(text)?;
    attempt.run_to(STEPS / 2).map_err(text)?;
    for (path, bytes) in original.machine.files(ROOT) {
        copy.machine.put_file(path, &bytes);
    }
    copy.set_promise(original.promise());

    let watch = explorer.watch(&copy);
    let (_, attempt) = start(&copy, "beta", omit, move |call, opening| {
        if !opening {
            watch(call);
        }
        Fault::None
    })?;
    attempt.finish().map_err(text)?;
    explorer.cut(&copy);
    explorer.verdict()
}

/// Flips a bit of the newest continuation, which takes back the commit at `cursor`.
pub(super) fn spoil(trial: &Trial, cursor: usize) {
    let newest = history(&trial.machine).unwrap().outline(cursor as u64);
    let path = in_root(&object_name(newest.unwrap().manifest.continuation.digest));
    let mut bytes = trial.machine.read(&path).unwrap();
    bytes[20] ^= 1;
    trial.machine.put_file(&path, &bytes);
    trial.set_promise(Promise {
        acknowledged: cursor - 1,
        in_flight: cursor,
        spoiled: Some(cursor),
    });
}

/// A root at rest that calls for all of recovery: a dead writer's folder, objects that no
/// generation names, and a damaged newest generation.
pub(super) fn neglected(script: &Arc<Script>) -> Trial {
    let trial = Trial::fresh(script);
    let process = trial.machine.process();
    let mut attempt = trial.start(&process).unwrap();
    attempt.run_to(3).unwrap();
    process.fail_once(Fault::Kill, |call| call.path == in_root("CURRENT"));
    attempt.run_to(4).unwrap_err();
    drop(attempt);
    spoil(&trial, 3);
    let machine = trial.machine.after_power_cut(Loss::Nothing);
    Trial::new(script, machine, trial.promise())
}
