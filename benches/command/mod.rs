//! Timing the `stepkeep` command.

use std::ffi::OsStr;
use std::process::Command;
use std::time::{Duration, Instant};

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// The time of one whole run of the command, and what it printed.
pub fn run(arguments: &[&OsStr]) -> Outcome<(Duration, String)> {
    let began = Instant::now();
    let mut command = Command::new(env!("CARGO_BIN_EXE_stepkeep"));
    let output = command.args(arguments).output()?;
    match output.status.success() {
        true => Ok((began.elapsed(), String::from_utf8(output.stdout)?)),
        false => Err(String::from_utf8_lossy(&output.stderr).into()),
    }
}

pub fn median_ms(runs: usize, mut time: impl FnMut() -> Outcome<Duration>) -> Outcome<f64> {
    let mut times = (0..runs).map(|_| time()).collect::<Outcome<Vec<_>>>()?;
    times.sort();
    Ok(times[runs / 2].as_secs_f64() * 1000.0)
}
