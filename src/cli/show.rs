//! `stepkeep show`

use std::path::PathBuf;

use super::output::{Code, Output, count, row, size};
use crate::checkpoint::differences::render;
use crate::devices::Topology;
use crate::operate::{self, Summary};
use crate::{Result, Value};

/// The most characters of one value of the identity that the text shows.
const CHARS_SHOWN: usize = 100;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints. Of a group of ranks, name one, such
    /// as ckpt/rank-0
    root: PathBuf,
    /// Show the checkpoint after this many steps, which must still be kept [default: the newest]
    #[arg(long, value_name = "CURSOR")]
    at: Option<usize>,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let summary = operate::show(&args.root, args.at)?;
    out.report(&summary, |out| describe(&summary, out))?;
    Ok(Code::Fine)
}

fn describe(summary: &Summary, out: &mut Output) {
    out.line(format!(
        "after {} of {} steps",
        summary.cursor, summary.steps
    ));
    out.heading("identity");
    out.table("  ", settings("", &summary.identity));

    out.heading("devices");
    out.table("  ", devices(&summary.devices));
    history(summary, out);

    out.heading("state");
    out.table(
        "  ",
        summary
            .state
            .iter()
            .map(|entry| row![entry.path, entry.summary]),
    );

    let total = summary
        .artifacts
        .iter()
        .fold(0, |sum: u64, a| sum.saturating_add(a.bytes));
    out.heading(format!(
        "{}, {}",
        count(summary.artifacts.len(), "artifact"),
        size(total)
    ));
    let artifacts = summary.artifacts.iter();
    out.table(
        "  ",
        artifacts.map(|a| {
            row![
                a.name,
                size(a.bytes),
                format!("step {}", a.step),
                format!("{:.16}", a.digest)
            ]
        }),
    );
}

fn devices(topology: &Topology) -> Vec<Vec<String>> {
    let pools = topology.pools().map(|(role, devices)| {
        let tags: Vec<_> = devices.iter().map(ToString::to_string).collect();
        row![role, tags.join(", ")]
    });
    let gpus = topology.gpus().iter();
    let gpus = gpus.map(|gpu| row![format!("cuda:{}", gpu.index()), gpu.model(), gpu.uuid()]);
    let rows: Vec<_> = pools.chain(gpus).collect();
    match rows.is_empty() {
        true => vec![row!["the CPU"]],
        false => rows,
    }
}

/// Says how each range of steps ran, unless all ran as the lines above say.
fn history(summary: &Summary, out: &mut Output) {
    if let Some(fork) = &summary.fork {
        out.heading(format!(
            "forked from {} after {}",
            fork.root,
            count(fork.cursor, "step")
        ));
        if summary.cursor < fork.cursor {
            out.line(format!("  {} of them are replayed", summary.cursor));
        }
        if summary.cursor <= fork.cursor && !fork.allow_changes.is_empty() {
            out.line(format!("  may change: {}", fork.allow_changes.join(", ")));
        }
    } else if matches!(&summary.history[..], [only] if only.recorded) {
        return;
    }
    let moved = (summary.history.iter()).any(|range| range.devices != summary.devices);
    for range in &summary.history {
        let place = range.root.as_deref().unwrap_or("this root");
        out.heading(format!(
            "steps {} to {} ran in {place}",
            range.first, range.last
        ));
        if !range.recorded {
            out.line("  under stepkeep 0.1.0, which kept the settings of only the last of them");
        }
        let settings = range.settings.iter();
        out.table(
            "  ",
            settings.map(|(path, v)| row![path, v.as_deref().unwrap_or("nothing")]),
        );
        if moved {
            out.table("  ", devices(&range.devices));
        }
    }
}

/// A row for each dotted path.
fn settings(path: &str, value: &Value) -> Vec<Vec<String>> {
    if let Value::Map(map) = value {
        let below =
            |key: &crate::state::Key| format!("{path}.{}", key.as_str().unwrap_or_default());
        return map
            .iter()
            .flat_map(|(key, value)| settings(&below(key), value))
            .collect();
    }
    let mut text = render(value);
    if let Some((end, _)) = text.char_indices().nth(CHARS_SHOWN) {
        text.replace_range(end.., "…");
    }
    vec![row![path.strip_prefix('.').unwrap_or(path), text]]
}
