//! `stepkeep ls`

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::output::{Code, Output, duration, one_line, row};
use super::{prometheus, status};
use crate::operate::{self, ListOptions, ListedRoot, State, path_text};
use crate::{Result, events, parse_duration};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The folders to search, at every depth
    #[arg(value_name = "DIR", default_value = ".")]
    folders: Vec<PathBuf>,
    /// Print Prometheus gauges with the label `root`, for node_exporter's textfile collector
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Exit with 1 if any root is flagged, for example as stalled or dead
    #[arg(long)]
    check: bool,
    /// Flag a job as stalled after this long with no progress, such as 30m [default: the job's
    /// stall_after, or else ten times its longest recent step or commit and at least 10m; 6h before
    /// any step is timed]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    stall: Option<Duration>,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let mut options = ListOptions::default();
    if let Some(limit) = args.stall {
        options = options.stall(limit);
    }
    let listing = operate::ls(&args.folders, &options)?;
    if listing.roots.is_empty() {
        events::warn("no root was found; give a folder that has checkpoints in or below it");
    }
    out.report(&listing, |out| match args.prometheus {
        true => prometheus::write(&listing.roots, out.raw()),
        false if listing.roots.is_empty() => {}
        false => {
            let header = row![
                "root",
                "state",
                "progress",
                "last commit",
                "time left",
                "flags"
            ];
            let here = std::env::current_dir().unwrap_or_default();
            let rows = listing.roots.iter().map(|root| describe(root, &here));
            out.table("", [header].into_iter().chain(rows));
        }
    })?;
    let is_fine = listing.roots.iter().all(|root| root.flags.is_empty());
    Ok(Code::fine_if(is_fine || !args.check))
}

fn describe(root: &ListedRoot, here: &Path) -> Vec<String> {
    let path = match root.root.strip_prefix(here).unwrap_or(&root.root) {
        path if path.as_os_str().is_empty() => Path::new("."),
        path => path,
    };
    let state = (root.state).map(|state| status::headline(state, root.stop_reason));
    let progress = root.cursor.map(|cursor| match root.steps {
        Some(steps) => format!("{cursor}/{steps}"),
        None => cursor.to_string(),
    });
    let age = (root.last_commit_age_s).map(|age| format!("{} ago", duration(age)));
    let left = (root.time_left_s).filter(|_| root.state != Some(State::Finished));
    let cells = [state, progress, age, left.map(duration)];
    let mut flags = status::flags(&root.flags);
    if let Some(error) = &root.error {
        flags = format!("{flags}: {}", one_line(error));
    }
    let cells = cells.map(|cell| cell.unwrap_or("-".into()));
    [row![path_text(path)], cells.into(), row![flags]].concat()
}
