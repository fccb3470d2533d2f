//! `stepkeep status`

use std::path::{Path, PathBuf};

use console::Style;
use serde::Serialize;

use super::advice;
use super::output::{
    Code, Output, count, cursors, duration, instant, one_line, ranks_here, row, size,
};
use crate::operate::{self, Flag, RankStatus, State, Status};
use crate::{Result, StopReason};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints, or the folder of a group of ranks
    root: PathBuf,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    print(&args.root, out).map(|status| Code::fine_if(!status.damaged))
}

pub(super) fn print(root: &Path, out: &mut Output) -> Result<Status> {
    #[derive(Serialize)]
    struct Report<'a> {
        #[serde(flatten)]
        status: &'a Status,
        next: &'a str,
    }
    let status = operate::status(root)?;
    let next = advice::in_state(&status, root);
    out.report(
        &Report {
            status: &status,
            next: &next,
        },
        |out| describe(&status, &next, out),
    )?;
    Ok(status)
}

pub(super) fn headline(state: State, reason: Option<StopReason>) -> String {
    reason.map_or(state.to_string(), |reason| format!("{state} ({reason})"))
}

pub(super) fn flags(flags: &[Flag]) -> String {
    Vec::from_iter(flags.iter().map(Flag::to_string)).join(", ")
}

fn describe(status: &Status, next: &str, out: &mut Output) {
    let style = match status.state {
        _ if !status.flags.is_empty() => Style::new().red(),
        State::Running | State::Finished => Style::new().green(),
        _ => Style::new().yellow(),
    };
    out.styled(&style.bold(), headline(status.state, status.stop_reason));

    let progress = match status.steps {
        Some(steps @ 1..) => format!(
            "{} of {steps} steps ({}%)",
            status.cursor,
            100 * status.cursor as u128 / steps as u128
        ),
        _ => format!("{} steps", status.cursor),
    };
    let kept = status
        .generations
        .iter()
        .map(|generation| generation.cursor);
    let about = if status.size_is_estimate {
        "about "
    } else {
        ""
    };
    let rows = [
        (!status.flags.is_empty()).then(|| row!["flags", flags(&status.flags)]),
        Some(row!["progress", progress]),
        status
            .holder
            .as_ref()
            .map(|h| row!["holder", format!("pid {} on {}", h.pid, h.host)]),
        status.last_seen.as_ref().map(|seen| match status.state {
            State::Running => row!["now", seen],
            _ => row!["last seen", seen],
        }),
        (status.quiet_s).map(|quiet| row!["last advanced", format!("{} ago", duration(quiet))]),
        status
            .last_commit_age_s
            .map(|age| row!["last commit", format!("{} ago", duration(age))]),
        status
            .time_left_s
            .filter(|left| *left > 0.0)
            .map(|left| row!["time left", format!("about {}", duration(left))]),
        (!status.generations.is_empty()).then(|| row!["generations", cursors(kept)]),
        status.mirror.as_ref().map(|mirror| {
            row![
                "mirrored",
                format!("{} in {}", count(mirror.cursor, "step"), mirror.url)
            ]
        }),
        (!status.ranks.is_empty())
            .then(|| row!["ranks", ranks_here(status.ranks.len(), status.world_size)]),
        Some(row!["size", format!("{about}{}", size(status.size_bytes))]),
    ];
    let rows = rows.into_iter().flatten().chain(failures(status));
    out.table("  ", rows.chain([row!["next", next]]));
    if !status.ranks.is_empty() {
        out.heading("ranks");
        out.table("  ", status.ranks.iter().map(describe_rank));
    }
}

/// What went wrong, with each error once.
fn failures(status: &Status) -> impl Iterator<Item = Vec<String>> {
    let commits = status.failed_commits.as_ref();
    let error = (status.last_error.as_ref())
        .filter(|error| commits.is_none_or(|commits| commits.error != **error));
    let ending = (status.last_ending.as_ref()).filter(|ending| {
        (status.last_error.as_ref()).is_none_or(|error| !ending.message.contains(error))
    });
    let rows = [
        commits.map(|failed| {
            let text = format!("{} in a row: {}", failed.count, one_line(&failed.error));
            row!["failed commits", text]
        }),
        error.map(|error| row!["last error", one_line(error)]),
        ending.map(|ending| {
            let text = format!(
                "{} ({})",
                one_line(&ending.message),
                instant(ending.time_ms)
            );
            match status.state {
                State::Running => row!["earlier attempt", text],
                _ => row!["last attempt", text],
            }
        }),
        (status.gave_up.as_ref()).map(|why| row!["supervisor", one_line(why)]),
    ];
    rows.into_iter().flatten()
}

fn describe_rank(RankStatus { rank, status }: &RankStatus) -> Vec<String> {
    let mirrored = status
        .mirror
        .as_ref()
        .map(|mirror| format!("{} mirrored", mirror.cursor));
    let holder = status
        .holder
        .as_ref()
        .map(|h| format!("pid {} on {}", h.pid, h.host));
    let seen = status.last_seen.as_ref().map(ToString::to_string);
    let mut row = row![
        rank,
        status.state,
        count(status.cursor, "step"),
        size(status.size_bytes)
    ];
    row.extend([mirrored, holder, seen].map(Option::unwrap_or_default));
    row.push(flags(&status.flags));
    row
}
