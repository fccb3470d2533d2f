//! `stepkeep diff`

use std::collections::HashMap;
use std::path::PathBuf;

use super::output::{Code, NUMBER_ROWS, Output, figure, row};
use crate::operate::{self, Diff, NumberPair};
use crate::{Difference, Result};

/// The most lines of one section, and of the items of one list in it.
const LINES: usize = 20;
const ITEMS: usize = 3;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The first root (the folder that holds a job's checkpoints)
    a: PathBuf,
    /// The root to compare it with
    b: PathBuf,
    /// Compare the checkpoints after this many steps, which both roots must still keep [default:
    /// the newest of each]
    #[arg(long, value_name = "CURSOR")]
    at: Option<usize>,
    /// Compare only the artifacts (the results), so that the exit code says whether those are the
    /// same
    #[arg(long)]
    artifacts: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let diff = match args.artifacts {
        true => operate::diff_artifacts(&args.a, &args.b, args.at)?,
        false => operate::diff(&args.a, &args.b, args.at)?,
    };
    out.report(&diff, |out| describe(&diff, out))?;
    Ok(Code::fine_if(diff.is_same()))
}

fn describe(diff: &Diff, out: &mut Output) {
    out.line(match diff.finished {
        [a, b] if a == b && diff.is_same() => format!("the same after {a} steps"),
        [a, b] if a == b && diff.artifacts.is_empty() => {
            format!("A and B differ after {a} steps, but not in their artifacts")
        }
        [a, b] if a == b => format!("A and B differ after {a} steps"),
        [a, b] if diff.is_same() => format!("the same, although A has {a} steps and B has {b}"),
        [a, b] if diff.finished != diff.cursors => format!("A has {a} steps and B has {b}"),
        [a, b] => format!("A has {a} steps and B has {b}; --at compares them at one cursor"),
    });
    for (side, (cursor, finished)) in ["A", "B"]
        .iter()
        .zip(diff.cursors.iter().zip(diff.finished))
    {
        if *cursor < finished {
            out.line(format!(
                "{side} is a fork with the results of {finished} steps, and the state after {cursor}"
            ));
        }
    }
    section("identity", &diff.identity, out);
    section("artifacts, earliest step first", &diff.artifacts, out);
    section("state", &diff.state, out);
    numbers(&diff.numbers, out);
}

fn section(name: &str, differences: &[Difference], out: &mut Output) {
    if differences.is_empty() {
        return;
    }
    // One long list must not crowd out what follows it.
    let mut seen = HashMap::<_, usize>::new();
    let is_among_first = |difference: &&Difference| {
        let count = seen.entry(without_indexes(difference.path())).or_default();
        *count += 1;
        *count <= ITEMS
    };
    let line = |d: &Difference| {
        let [a, b] = [d.stored(), d.current()].map(|side| side.unwrap_or("nothing"));
        row![d.path(), format!("A: {a}"), format!("B: {b}")]
    };
    let rows = Vec::from_iter(
        differences
            .iter()
            .filter(is_among_first)
            .take(LINES)
            .map(line),
    );
    let hidden = differences.len() - rows.len();
    out.heading(name);
    out.table("  ", rows);
    say_hidden(hidden, out);
}

fn without_indexes(path: &str) -> String {
    let parts = path.split('[');
    String::from_iter(parts.map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit())))
}

fn say_hidden(hidden: usize, out: &mut Output) {
    if hidden > 0 {
        out.line(format!("  and {hidden} more, which --json lists"));
    }
}

fn numbers(pairs: &[NumberPair], out: &mut Output) {
    if pairs.is_empty() {
        return;
    }
    let differs = |pair: &&NumberPair| {
        let [a, b] = pair.values.map(|value| value.map(f64::to_bits));
        a != b
    };
    let line = |pair: &&NumberPair| {
        let [a, b] = pair.values.map(|value| value.map_or("-".into(), figure));
        let change = pair.values[0]
            .zip(pair.values[1])
            .map(|(a, b)| (b - a) / a.abs() * 100.0);
        let change = match change.filter(|change| change.is_finite()) {
            Some(change) if change > 0.0 => format!("+{}%", figure(change)),
            Some(change) => format!("{}%", figure(change)),
            None => String::new(),
        };
        row![pair.step, pair.step_name, pair.name, a, b, change]
    };
    let others = Vec::from_iter(pairs.iter().filter(differs));
    out.heading(format!(
        "logged numbers: {} of {} differ",
        others.len(),
        pairs.len()
    ));
    if !others.is_empty() {
        let header = row!["step", "name", "number", "A", "B", "change"];
        let rows = others.iter().take(NUMBER_ROWS).map(line);
        out.table("  ", [header].into_iter().chain(rows));
        say_hidden(others.len().saturating_sub(NUMBER_ROWS), out);
    }
}
