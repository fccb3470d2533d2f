//! `stepkeep push` and `stepkeep pull`

use std::path::PathBuf;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::output::{Code, Output, count, cursors, size};
use super::terminal::confirm;
use crate::Result;
use crate::operate::{self, Copied, CopyOptions};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints, or the folder of a group of ranks
    root: PathBuf,
    /// The mirror: s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or a folder
    url: String,
    /// Do not ask before deleting checkpoints that a rewind or another attempt has replaced
    #[arg(long, short)]
    yes: bool,
    /// How long to wait for a mirror that is unreachable or throttling, such as 90s [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = crate::parse_duration)]
    max_wait: Option<Duration>,
}

pub(super) fn push(args: &Args, out: &mut Output) -> Result<Code> {
    run(args, out, "mirror", |options| {
        operate::push(&args.root, &args.url, options)
    })
}

pub(super) fn pull(args: &Args, out: &mut Output) -> Result<Code> {
    run(args, out, "root", |options| {
        operate::pull(&args.root, &args.url, options)
    })
}

fn run(
    args: &Args,
    out: &mut Output,
    receiver: &str,
    copy: impl FnOnce(CopyOptions) -> Result<Option<Copied>>,
) -> Result<Code> {
    let style = ProgressStyle::with_template("{bytes} at {bytes_per_sec}");
    let bar = ProgressBar::no_length()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    let (meter, mut leave) = (bar.clone(), Ok(()));
    let mut options = CopyOptions::default().progress(move |bytes| meter.inc(bytes));
    if let Some(most) = args.max_wait {
        options = options.patience(most);
    }
    let copied = copy(options.confirm(|lost| {
        let lost = cursors(lost.iter().copied());
        let loss = format!(
            "A rewind or another attempt has replaced the {receiver}'s checkpoints after {lost} \
             steps, so this drops them"
        );
        leave = bar.suspend(|| confirm(&loss, args.yes));
        leave.is_ok()
    }));
    bar.finish_and_clear();
    if let Some(copied) = copied? {
        let ranks = match copied.ranks.len() {
            0 => String::new(),
            ranks => format!(" of {}", count(ranks, "rank")),
        };
        let (steps, bytes) = (count(copied.cursor, "step"), size(copied.bytes));
        out.report(&copied, |out| {
            out.line(format!(
                "the {receiver} holds {steps}{ranks}; copied {bytes}"
            ))
        })?;
    }
    Ok(leave.err().unwrap_or(Code::Fine))
}
