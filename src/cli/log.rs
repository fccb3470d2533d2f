//! `stepkeep log`

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexSet;

use super::output::{
    Code, NUMBER_ROWS, Output, count, duration, figure, instant, one_line, row, size, summary,
};
use crate::Result;
use crate::operate::{self, Log, LoggedEvent, LoggedNumber, Series};
use crate::usage::Summary;

const POLL: Duration = Duration::from_millis(250);
/// The most names of logged numbers that get a column or a line each.
const NAMES: usize = 10;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints, or the folder of a group of ranks
    root: PathBuf,
    /// Print the events, and then each new one, through restarts, until Ctrl-C. With --json, each
    /// event is one line
    #[arg(long, short)]
    follow: bool,
    /// Print only the numbers that the steps logged, all of them, as CSV with the columns step
    /// (from 0), step_name, rank, name and value
    #[arg(long, conflicts_with_all = ["follow", "json"])]
    csv: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    if args.follow {
        return follow(args, out);
    }
    let log = operate::log(&args.root)?;
    out.report(&log, |out| match args.csv {
        true => csv(&log.numbers, out),
        false => describe(&log, out),
    })?;
    Ok(Code::Fine)
}

/// Ends only when its reader has gone, since another attempt may always come.
fn follow(args: &Args, out: &mut Output) -> Result<Code> {
    let mut follower = operate::follow(&args.root)?;
    loop {
        for event in follower.poll()? {
            if out.is_json() {
                out.json_line(&event)?;
            } else if is_shown(&event) {
                out.line(line(&event));
            }
        }
        out.flush()?;
        if !out.is_read_after(POLL) {
            return Ok(Code::Fine);
        }
    }
}

/// An event by itself, since a stream cannot be aligned or wait for a step's usage.
fn line(event: &LoggedEvent) -> String {
    let mut text = one_line(&event.message);
    if event.name() == "step" {
        text = format!("after {}: {text}", count(event.cursor, "step"));
    } else if let Some((bytes, seconds)) =
        event.number("bytes_written").zip(event.number("blocked_s"))
    {
        text += &format!(
            ": wrote {}, blocked {}",
            size(bytes as u64),
            duration(seconds)
        );
    }
    format!("{}  {:<16}  {text}", instant(event.time_ms), title(event))
}

fn title(event: &LoggedEvent) -> String {
    match event.rank {
        Some(rank) => format!("rank {rank} {}", event.name()),
        None => event.name().into(),
    }
}

fn is_shown(event: &LoggedEvent) -> bool {
    // These only announce the next line, unless they carry a warning.
    let quiet = ["capture_begin", "restore_begin", "topology_validated"];
    !quiet.contains(&event.name()) || event.message.contains(':')
}

fn describe(log: &Log, out: &mut Output) {
    out.heading("generations");
    let generations = log.generations.iter().map(|generation| {
        let written = generation
            .time_ms
            .map_or("its manifest is damaged".into(), instant);
        row![generation.cursor, written]
    });
    out.table(
        "  ",
        [row!["cursor", "written"]].into_iter().chain(generations),
    );

    out.heading("events");
    let shown = log.events.iter().filter(|event| is_shown(event));
    let header = row![
        "time",
        "event",
        "cursor",
        "step took",
        "memory",
        "CPU",
        "written",
        "reused",
        "blocked",
        "durable after"
    ];
    let steps = Steps::of(log);
    out.table(
        "  ",
        [header]
            .into_iter()
            .chain(shown.flat_map(|event| rows(event, &steps))),
    );
    if !log.numbers.is_empty() {
        numbers(&log.numbers, out);
    }
}

/// A row for each of the last steps, and then what stands out among all.
fn numbers(numbers: &[LoggedNumber], out: &mut Output) {
    let steps = Vec::from_iter(numbers.chunk_by(|a, b| (a.step, a.rank) == (b.step, b.rank)));
    let (hidden, shown) = steps.split_at(steps.len().saturating_sub(NUMBER_ROWS));
    let names = IndexSet::<_>::from_iter(shown.iter().copied().flatten().map(|n| &*n.name));
    let has_columns = names.len() <= NAMES;
    let line = |numbers: &&[LoggedNumber]| {
        let mut cells = row![numbers[0].step, numbers[0].step_name];
        cells.extend(numbers[0].rank.map(|rank| rank.to_string()));
        if has_columns {
            let find = |name| numbers.iter().find(|number| number.name == name);
            cells.extend(
                names
                    .iter()
                    .map(|name| find(*name).map_or("-".into(), |n| figure(n.value))),
            );
        } else {
            let named = numbers
                .iter()
                .map(|n| format!("{}={}", n.name, figure(n.value)));
            cells.push(crate::events::list(&Vec::from_iter(named)));
        }
        cells
    };
    let mut header = row!["step", "name"];
    header.extend(numbers[0].rank.map(|_| "rank".into()));
    match has_columns {
        true => header.extend(names.iter().map(|name| name.to_string())),
        false => header.push("numbers".into()),
    }
    out.heading("logged numbers");
    if !hidden.is_empty() {
        out.line(format!(
            "  --csv also has the {} before these",
            count(hidden.len(), "row")
        ));
    }
    out.table("  ", [header].into_iter().chain(shown.iter().map(line)));

    let series = Series::all(numbers);
    out.heading("farthest from the median");
    out.table(
        "  ",
        series
            .iter()
            .take(NAMES)
            .map(|one| row![one.name, summary(one)]),
    );
    if series.len() > NAMES {
        out.line(format!(
            "  and {}",
            count(series.len() - NAMES, "more name")
        ));
    }
}

/// The columns are fixed, since each step may log names of its own.
fn csv(numbers: &[LoggedNumber], out: &mut Output) {
    let text = |text: &str| match text.contains([',', '"']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text.into(),
    };
    out.line("step,step_name,rank,name,value");
    for number in numbers {
        let (step, step_name, name) = (number.step, text(&number.step_name), text(&number.name));
        let rank = number.rank.map(|rank| rank.to_string()).unwrap_or_default();
        out.line(format!(
            "{step},{step_name},{rank},{name},{:?}",
            number.value
        ));
    }
}

/// What the journal knows of each step, by its attempt and the cursor after it.
struct Steps<'a> {
    usage: HashMap<(&'a str, usize), Summary>,
    /// Those that a commit lists, and that so need no row of their own.
    saved: HashSet<(&'a str, usize)>,
}

impl<'a> Steps<'a> {
    fn of(log: &'a Log) -> Self {
        let usage = |e: &'a LoggedEvent| Some(((&*e.attempt, e.cursor), e.usage()?));
        let saved = |e: &'a LoggedEvent| timed(e).map(|(cursor, _)| (&*e.attempt, cursor));
        Self {
            usage: log.events.iter().filter_map(usage).collect(),
            saved: log.events.iter().flat_map(saved).collect(),
        }
    }

    /// The cursor, and the step's time, its most memory and its CPU time.
    fn cells(&self, event: &LoggedEvent, cursor: usize, seconds: Option<f64>) -> Vec<String> {
        let usage = self.usage.get(&(&*event.attempt, cursor));
        let figures = [
            seconds.or(usage.map(|usage| usage.seconds)).map(duration),
            usage
                .and_then(|usage| usage.memory)
                .map(|memory| size(memory.max)),
            usage.and_then(|usage| usage.cpu_s_per_unit).map(duration),
        ];
        [cursor.to_string()]
            .into_iter()
            .chain(figures.map(Option::unwrap_or_default))
            .collect()
    }
}

/// The steps that a commit saved: the cursor after each, and its seconds.
fn timed(event: &LoggedEvent) -> impl Iterator<Item = (usize, f64)> + use<> {
    let times = event.step_seconds();
    (event.cursor.saturating_add(1).saturating_sub(times.len())..=event.cursor).zip(times)
}

/// One row, after one for each earlier step that the same commit saved.
fn rows(event: &LoggedEvent, steps: &Steps) -> Vec<Vec<String>> {
    let mut cells = row![instant(event.time_ms), title(event)];
    let mut times: Vec<_> = timed(event).collect();
    let message = || one_line(&event.message);
    match event.name() {
        "step" if steps.saved.contains(&(&*event.attempt, event.cursor)) => return Vec::new(),
        "step" => cells.extend(steps.cells(event, event.cursor, None)),
        "committed" => {
            cells.extend(steps.cells(event, event.cursor, times.pop().map(|(_, seconds)| seconds)));
            let bytes = |key| event.number(key).map(|bytes| size(bytes as u64));
            let seconds = |key| event.number(key).map(duration);
            let figures = [
                bytes("bytes_written"),
                bytes("bytes_reused"),
                seconds("blocked_s"),
                seconds("durable_s"),
            ];
            cells.extend(figures.map(Option::unwrap_or_default));
        }
        // Whoever asks does not know how far the run is.
        "stop_requested" => cells.extend(row!["", message()]),
        _ => cells.extend(row![event.cursor, message()]),
    }
    let earlier =
        |(cursor, seconds)| [row!["", "step"], steps.cells(event, cursor, Some(seconds))].concat();
    times.into_iter().map(earlier).chain([cells]).collect()
}
