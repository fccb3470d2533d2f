//! `--drill`: runs a job once undisturbed and once under SIGKILLs, and compares the outputs.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGINT, SIGKILL, SIGTERM};

use crate::args::Args;
use crate::model::SINGLE;
use crate::report::{Line, print};

/// A drill with fewer kills than this fails.
const MIN_KILLS: usize = 5;
/// How many kills are planned, if the run saves often enough.
const PLANNED_KILLS: usize = 7;

pub fn run(args: &Args) -> Result<ExitCode> {
    let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
    // Catch these signals, so that the folder is removed and the child is killed before we exit.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let [straight, killed] = ["straight", "killed"].map(|name| folder.path().join(name));
    print(format_args!(
        "drill: working in {}; --root and --out are not used",
        folder.path().display()
    ));

    print("drill: the straight run");
    let whole = attempt(args, &straight, None, &interrupted)?;
    print("drill: the same job under SIGKILLs");
    let mut attempts = Vec::new();
    for save in choose_kill_points(&whole.saved)? {
        let delay = whole.layer_time.mul_f64(fastrand::f64());
        attempts.push(attempt(args, &killed, Some((save, delay)), &interrupted)?);
        print(format_args!("drill: SIGKILL {}", attempts.len()));
    }
    attempts.push(attempt(args, &killed, None, &interrupted)?);

    let (expected, found) = (digest(&straight)?, digest(&killed)?);
    print(format_args!("straight: {expected}\nkilled:   {found}"));
    ensure!(
        expected == found,
        "the digests differ: the killed run did not write the same model as the straight run"
    );
    let kills = check_attempts(&attempts, whole.quantized.len())?;
    print(format_args!(
        "drill passed: identical after {kills} kills, and no committed layer ran twice"
    ));
    Ok(ExitCode::SUCCESS)
}

/// The saves after which to kill, one from each equal part of the run. The last two saves are never
/// chosen, so that every kill lands while there is work to do.
fn choose_kill_points(saves: &[usize]) -> Result<Vec<usize>> {
    let (count, needed) = (saves.len(), MIN_KILLS + 2);
    ensure!(
        count >= needed,
        "a drill needs a run that saves at least {needed} times, and this one saves {count} times; \
         use a shorter --interval or a model with more layers"
    );
    let (room, kills) = (count - 2, PLANNED_KILLS.min(count - 2));
    let part = |kill: usize| (kill * room / kills, (kill + 1) * room / kills);
    // A run may get one save further before it dies, so a part's last save is not chosen.
    let pick =
        |(start, end): (usize, usize)| saves[fastrand::usize(start..(end - 1).max(start + 1))];
    Ok((0..kills).map(part).map(pick).collect())
}

/// Checks that each attempt carried on from all that was saved before it, and returns the number
/// of kills that landed mid-run, after progress.
fn check_attempts(attempts: &[Attempt], layers: usize) -> Result<usize> {
    let (mut saved, mut kills) = (0, 0);
    for attempt in attempts {
        saved = saved.max(attempt.resumed);
        if let Some(layer) = attempt.quantized.iter().find(|&&layer| layer <= saved) {
            bail!("layer {layer} ran again after it was committed");
        }
        let reached = attempt.saved.last().copied().unwrap_or(0);
        kills += usize::from(attempt.killed && saved < reached && reached < layers);
        saved = saved.max(reached);
    }
    ensure!(
        kills >= MIN_KILLS,
        "only {kills} kills landed mid-run; the layers are too quick or too few, so use a larger \
         model or more --samples"
    );
    Ok(kills)
}

fn digest(folder: &Path) -> Result<blake3::Hash> {
    let path = folder.join("out").join(SINGLE);
    let hash = || {
        anyhow::Ok(
            blake3::Hasher::new()
                .update_reader(fs::File::open(&path)?)?
                .finalize(),
        )
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}

/// What one process reported. Layers count from 1.
#[derive(Default)]
struct Attempt {
    resumed: usize,
    quantized: Vec<usize>,
    saved: Vec<usize>,
    /// The time between its last two layers.
    layer_time: Duration,
    killed: bool,
}

/// Runs the job in a child. With `kill`, the child dies that long after it reports that save, or
/// as its next layer ends and the commit begins, whichever comes first.
fn attempt(
    args: &Args,
    folder: &Path,
    kill: Option<(usize, Duration)>,
    interrupted: &AtomicBool,
) -> Result<Attempt> {
    let (mut child, lines) = Child::spawn(args, folder)?;
    let mut attempt = Attempt::default();
    let (mut deadline, mut last_layer) = (None::<Instant>, Instant::now());
    loop {
        let wait = deadline.map_or(Duration::MAX, |at| {
            at.saturating_duration_since(Instant::now())
        });
        let line = lines.recv_timeout(wait.min(Duration::from_millis(100)));
        ensure!(
            !interrupted.load(Ordering::Relaxed),
            "the drill was interrupted"
        );
        let line = match line {
            Ok(line) => {
                print(format_args!("  {line}"));
                Line::parse(&line)
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => break,
        };
        match line {
            Some((Line::Resumed, layer)) => attempt.resumed = layer,
            Some((Line::Quantized, layer)) => {
                attempt.quantized.push(layer);
                (attempt.layer_time, last_layer) = (last_layer.elapsed(), Instant::now());
                deadline = deadline.and(Some(last_layer));
            }
            Some((Line::Saved, layer)) => {
                attempt.saved.push(layer);
                let due = kill.filter(|&(save, _)| layer >= save);
                deadline = deadline.or(due.map(|(_, delay)| Instant::now() + delay));
            }
            None => {}
        }
        if deadline.take_if(|at| *at <= Instant::now()).is_some() {
            child.0.kill()?;
        }
    }
    let status = child.0.wait()?;
    attempt.killed = kill.is_some() && status.signal() == Some(SIGKILL);
    ensure!(
        attempt.killed || status.success(),
        "a run of the drill failed ({status})"
    );
    Ok(attempt)
}

/// A child that is killed if the drill gives up.
struct Child(process::Child);

impl Child {
    fn spawn(args: &Args, folder: &Path) -> Result<(Self, Receiver<String>)> {
        let mut command = Command::new(env::current_exe()?);
        command.args(args.job_flags()).stdout(Stdio::piped());
        command.arg("--root").arg(folder.join("root"));
        command.arg("--out").arg(folder.join("out"));
        let mut child = Self(command.spawn().context("cannot start a run")?);
        let output = BufReader::new(child.0.stdout.take().context("the run has no output")?);
        let (sender, lines) = mpsc::channel();
        let forward = move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        };
        thread::Builder::new().spawn(forward)?;
        Ok((child, lines))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Five killed attempts of two layers each, of which one is saved, then one that finishes.
    fn valid_attempts() -> Vec<Attempt> {
        let attempt = |resumed| Attempt {
            resumed,
            quantized: vec![resumed + 1, resumed + 2],
            saved: vec![resumed + 1],
            killed: resumed < 5,
            ..Attempt::default()
        };
        (0..=5).map(attempt).collect()
    }

    #[test]
    fn a_layer_may_run_again_only_if_it_was_not_committed() {
        let mut attempts = valid_attempts();
        assert_eq!(check_attempts(&attempts, 7).unwrap(), 5);
        attempts[1].saved.push(3);
        let error = check_attempts(&attempts, 7).unwrap_err().to_string();
        assert!(error.contains("layer 3 ran again"), "{error}");
    }

    #[test]
    fn a_kill_before_any_progress_does_not_count() {
        let mut attempts = valid_attempts();
        attempts[2].saved.clear();
        let error = check_attempts(&attempts, 7).unwrap_err().to_string();
        assert!(error.contains("only 4 kills"), "{error}");
    }
}
