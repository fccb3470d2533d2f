//! `stepkeep log`

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use super::output::{Code, Output, count, duration, instant, one_line, row, size};
use crate::Result;
use crate::operate::{self, Log, LoggedEvent};
use crate::usage::Summary;

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The checkpoint's folder
    root: PathBuf,
    /// Keep printing events as they come; with --json, one object to a line
    #[arg(long, short)]
    follow: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    if args.follow {
        return follow(args, out);
    }
    let log = operate::log(&args.root)?;
    out.report(&log, |out| describe(&log, out))?;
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
