//! Running a job straight and from each boundary.

use std::path::Path;

use tempfile::TempDir;

use super::compare::generations;
use super::verdict::{Finding, Verdict};
use crate::error::IoContext;
use crate::store::{History, Root, Seed};
use crate::sys::env::Env;
use crate::{Adapter, Checkpoint, Config, Error, Looper, Plan, Result, Step, load};

/// Checks that a job ends each step alike, whichever boundary it was resumed from.
///
/// `build` makes a fresh job, as a new process would, and `work` does one step. This is
/// [`check_resume`] for a job that needs no more than [`Looper::run`].
///
/// # Errors
///
/// The first error of `build`, of `work` or of the checkpoint, unchanged. A difference is no error:
/// the [`Verdict`] tells of it.
pub fn check_adapter<J: Adapter>(
    plan: Plan,
    mut build: impl FnMut() -> Result<J>,
    mut work: impl FnMut(&mut J, &Step) -> Result<()>,
) -> Result<Verdict> {
    check_resume(|root| {
        let checkpoint = Checkpoint::open(Config::new(root).keep_every(1))?;
        let looper = Looper::new(plan.clone()).with(checkpoint);
        looper.run(&mut build()?, &mut work).map(drop)
    })
}

/// Checks a job that sets up its own checkpoint and loop.
///
/// Each call of `attempt` must build a fresh job and run it to its end on the given root, with
/// [`keep_every(1)`](Config::keep_every). The job first runs straight twice. If those runs agree,
/// it is resumed from each boundary in turn, and the state and the artifacts after every later
/// step are compared with the straight run's. The order of a map's keys, and of the artifacts, is
/// not compared.
///
/// A plan of `n` steps costs about `n²/2` of them, so use a small job. The roots lie in the
/// system's temporary folder, and are removed. All attempts share this process: state that is
/// left in a global is not lost as a kill would lose it.
///
/// # Errors
///
/// The first error of `attempt`, unchanged. [`Error::Invalid`] if an attempt did not finish, did
/// not keep every step, or had another plan than the first.
pub fn check_resume(mut attempt: impl FnMut(&Path) -> Result<()>) -> Result<Verdict> {
    let straight = Trial::new()?;
    attempt(straight.root())?;
    let (plan, expected) = straight.result(0)?;

    // A start from 0 is the second straight run.
    for start in 0..=plan.len() {
        let trial = Trial::new()?;
        if start > 0 {
            let to = Root::new(trial.root(), Env::real())?;
            Seed::copy_of(expected.outline(start as u64)?).plant(expected.root(), &to)?;
        }
        attempt(trial.root())?;
        let (its_plan, found) = trial.result(start)?;
        if its_plan != plan {
            return Err(Error::invalid(
                "two attempts had different plans; a job must list the same steps each time",
            ));
        }
        for (position, step) in plan.steps().iter().enumerate().skip(start) {
            let cursor = position as u64 + 1;
            let differences = generations([(&expected, cursor), (&found, cursor)])?;
            if !differences.is_empty() {
                let finding = Finding {
                    start,
                    step: step.clone(),
                    differences,
                };
                return Ok(Verdict::new(plan.len(), Some(finding)));
            }
        }
    }
    Ok(Verdict::new(plan.len(), None))
}

/// The temporary root of one attempt.
struct Trial(TempDir);

impl Trial {
    fn new() -> Result<Self> {
        let folder = TempDir::with_prefix("stepkeep-check-").map(Self);
        folder.at("create a folder in", &std::env::temp_dir())
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    /// What an attempt that began after `start` steps has left.
    fn result(&self, start: usize) -> Result<(Plan, History)> {
        let history = History::open(Root::new(self.root(), Env::real())?)?;
        let cursors = history.cursors();
        if cursors.is_empty() {
            return Err(Error::invalid(
                "the attempt committed nothing; it must run at least one step, and checkpoint \
                 into the root that it is given",
            ));
        }
        let newest = load(self.root())?;
        let (done, steps) = (newest.cursor(), newest.plan().len());
        if done < steps {
            return Err(Error::invalid(format!(
                "the attempt ended after {done} of {steps} steps; it must run the job to its end"
            )));
        }
        match (start + 1..=steps).find(|cursor| cursors.binary_search(&(*cursor as u64)).is_err()) {
            None => Ok((newest.plan().clone(), history)),
            Some(cursor) => Err(Error::invalid(format!(
                "the attempt did not keep the generation after {cursor} steps; set keep_every to \
                 1, so that every step can be compared"
            ))),
        }
    }
}
