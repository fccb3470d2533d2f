//! Tries to lose a commit: real checkpoints on the simulated disk, under power cuts, failing
//! calls, rival writers and damage. `docs/internals/durability.md` says what each part covers.

mod audit;
mod crashes;
mod damage;
mod explorer;
mod failing_calls;
mod forks;
mod mutations;
mod outcomes;
mod reshards;
mod scenarios;
mod script;
mod signature;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod threads;
mod trial;
mod two_hosts;
mod two_writers;

use std::io::Write;
use std::path::{Path, PathBuf};

/// Two folders deep, so that its parent is new too.
const ROOT: &str = "/data/run";

/// How many distinct crash states the usual run checks.
const STATES: usize = 20_000;

/// A broken promise, in words. It is a value so that the mutation tests can ask for one.
type Outcome<T = ()> = Result<T, String>;

fn in_root(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}

/// How many distinct crash states to check. The other parts grow in proportion.
fn states_wanted() -> usize {
    let asked = std::env::var("STEPKEEP_PROOF_STATES");
    asked.map_or(STATES, |states| STATES.max(states.parse().unwrap()))
}

/// Prints a figure past the test harness, which would hide it when the test passes.
fn report(figure: std::fmt::Arguments) {
    let _ = writeln!(std::io::stderr(), "proof: {figure}");
}
