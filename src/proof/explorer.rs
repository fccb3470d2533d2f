//! Cuts the power under a trial, checks what is left, and recovers from it.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::Outcome;
use super::audit::{Holdings, Promise, audit, audit_finished};
use super::signature::{Signature, Signer};
use super::trial::Trial;
use crate::sys::sim::{Call, Fault, Loss, Machine, Op, SimProcess};
use crate::sys::sync::lock;

/// The crash states of one script. Clones share them.
#[derive(Clone)]
pub(super) struct Explorer(Arc<Mutex<Findings>>);

struct Findings {
    rng: Rng,
    /// Seeded losses are drawn at each point until so many in a row gave a known state.
    patience: usize,
    signer: Signer,
    states: HashMap<Signature, Holdings>,
    /// Machines that booted in a new state, and have yet to recover.
    booted: Vec<Trial>,
    points: usize,
    violation: Option<String>,
}

impl Explorer {
    pub(super) fn new(seed: u64, patience: usize) -> Self {
        Self(Arc::new(Mutex::new(Findings {
            rng: Rng::with_seed(seed),
            patience,
            signer: Signer::default(),
            states: HashMap::new(),
            booted: Vec::new(),
            points: 0,
            violation: None,
        })))
    }

    /// A hook that cuts the power between any two calls. After a call that changed neither the
    /// disk nor the promise, a cut could only repeat the one before.
    pub(super) fn watch(&self, trial: &Trial) -> impl Fn(&Call) + Clone + Send + Sync + use<> {
        let (explorer, trial) = (self.clone(), trial.clone());
        let unchanged_since = Arc::new(Mutex::new(None));
        move |call| {
            let promise = Some(trial.promise());
            let next = promise.filter(|_| !call.changes());
            if std::mem::replace(&mut *lock(&unchanged_since), next) != promise {
                explorer.cut(&trial);
            }
        }
    }

    /// A cheaper hook, for tests that need very many runs. It cuts where the most is unsynced,
    /// which is before each sync of a folder, and after each acknowledgement.
    pub(super) fn watch_syncs(&self, trial: &Trial) -> impl Fn(&Call) + Clone + Send + use<> {
        let (explorer, trial) = (self.clone(), trial.clone());
        let acknowledged = Cell::new(trial.promise().acknowledged);
        move |call| {
            let now = trial.promise().acknowledged;
            if acknowledged.replace(now) != now || call.op == Op::SyncDir {
                explorer.cut(&trial);
            }
        }
    }

    /// Checks the ways in which a power cut could leave the trial's disk now.
    pub(super) fn cut(&self, trial: &Trial) {
        let findings = &mut *lock(&self.0);
        findings.points += 1;
        for loss in [Loss::All, Loss::Bytes, Loss::Nothing] {
            findings.check(trial, loss);
        }
        let mut known = 0;
        while known < findings.patience {
            known = if findings.draw(trial) { 0 } else { known + 1 };
        }
    }

    /// Recovers from each new state and finishes the run. The power is cut again under each
    /// recovery: at every call until its first commit for one in 32, and at one call for the
    /// others. What those cuts leave is recovered from in turn. Returns how many states they added.
    pub(super) fn recover(&self) -> Outcome<usize> {
        let (before, first) = (self.states().len(), self.take_booted());
        for (number, trial) in first.into_iter().enumerate() {
            let process = trial.machine.process();
            let (explorer, watched, start) = (self.clone(), trial.clone(), trial.promise());
            let (chosen, mut changes) = (lock(&self.0).rng.usize(..45), 0..);
            process.on_call(move |call| {
                if call.changes()
                    && (changes.next() == Some(chosen)
                        || number % 32 == 0 && watched.promise().acknowledged == start.acknowledged)
                {
                    lock(&explorer.0).draw(&watched);
                }
                Fault::None
            });
            finish(&trial, &process)?;
        }
        self.finish_all()?;
        Ok(self.states().len() - before)
    }

    /// Recovers from each new state and finishes the run, undisturbed.
    pub(super) fn finish_all(&self) -> Outcome {
        self.verdict()?;
        let mut booted = self.take_booted().into_iter();
        booted.try_for_each(|trial| finish(&trial, &trial.machine.process()))
    }

    /// The first broken promise that a cut showed.
    pub(super) fn verdict(&self) -> Outcome {
        lock(&self.0).violation.clone().map_or(Ok(()), Err)
    }

    pub(super) fn states(&self) -> Vec<Signature> {
        lock(&self.0).states.keys().copied().collect()
    }

    /// At how many points the power was cut, not counting those in a recovery.
    pub(super) fn points(&self) -> usize {
        lock(&self.0).points
    }

    fn take_booted(&self) -> Vec<Trial> {
        std::mem::take(&mut lock(&self.0).booted)
    }
}

impl Findings {
    fn draw(&mut self, trial: &Trial) -> bool {
        let loss = Loss::Seeded(self.rng.u64(..));
        self.check(trial, loss)
    }

    /// Returns whether the state is new.
    fn check(&mut self, trial: &Trial, loss: Loss) -> bool {
        let before = self.states.len();
        if self.violation.is_none() {
            let outcome = self.boot(trial, trial.machine.after_power_cut(loss), trial.promise());
            let point = self.points;
            self.violation = outcome
                .err()
                .map(|why| format!("cut {point}, {loss:?}: {why}"));
        }
        self.states.len() > before
    }

    fn boot(&mut self, trial: &Trial, machine: Machine, promise: Promise) -> Outcome {
        let signature = self.signer.sign(&machine);
        // A known state is checked too: more may have been promised since it was last seen.
        if let Some(holdings) = self.states.get(&signature) {
            // Some are read again, in case the signature overlooks something that matters.
            if self.rng.u8(..32) == 0 {
                promise.check(&audit(&trial.script, &machine)?)?;
            }
            return promise.check(holdings);
        }
        let holdings = audit(&trial.script, &machine)?;
        promise.check(&holdings)?;
        (self.booted).push(Trial::new(&trial.script, machine, holdings.promise()));
        self.states.insert(signature, holdings);
        Ok(())
    }
}

/// Resumes where the audit said, runs to the end, and checks what is retained.
fn finish(trial: &Trial, process: &SimProcess) -> Outcome {
    let failed = |error| format!("a recovery failed: {error}");
    let expected = trial.promise().acknowledged;
    let attempt = trial.start(process).map_err(failed)?;
    if attempt.run.cursor() != expected {
        let cursor = attempt.run.cursor();
        return Err(format!("a recovery began at {cursor}, not {expected}"));
    }
    attempt.finish().map_err(failed)?;
    match audit_finished(&trial.script, &trial.machine)?.whole {
        whole if whole == trial.script.retained() => Ok(()),
        whole => Err(format!("the finished root retains {whole:?}")),
    }
}
