//! `stepkeep repair`

use std::path::PathBuf;

use super::output::{Code, Output, instant, row};
use super::terminal::{self, confirm};
use crate::Result;
use crate::operate::{self, Candidate, Repair};

/// A shorter start of a digest could be taken for a cursor.
const DIGITS: usize = 12;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints. Of a group of ranks, name one, such
    /// as ckpt/rank-0
    root: PathBuf,
    /// The checkpoint to resume from: its number of finished steps, or its manifest as the list
    /// shows it
    #[arg(long, value_name = "CURSOR", alias = "pick")]
    to: Option<String>,
    /// Do not ask. Without --to, pick the most recent intact checkpoint
    #[arg(long, short)]
    yes: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let mut refusal = Code::Fine;
    let repair = operate::repair(&args.root, |found| {
        if !out.is_json() {
            list(found, out);
        }
        pick(args, found).inspect_err(|code| refusal = *code).ok()
    })?;
    out.report(&repair, |out| {
        if let Some(head) = &repair.published {
            out.line(format!(
                "repaired: a resume starts from the checkpoint after {} steps",
                head.cursor
            ));
        }
    })?;
    Ok(refusal)
}

fn list(
    Repair {
        candidates,
        damaged,
        ..
    }: &Repair,
    out: &mut Output,
) {
    out.heading("intact checkpoints");
    let rows = candidates.iter().map(|c| {
        row![
            c.cursor,
            instant(c.time_ms),
            format!("{:.DIGITS$}", c.manifest)
        ]
    });
    out.table(
        "  ",
        [row!["cursor", "written", "manifest"]]
            .into_iter()
            .chain(rows),
    );
    for generation in damaged {
        out.heading(format!(
            "damaged: the checkpoint after {} steps",
            generation.cursor
        ));
        out.table("  ", generation.damage.iter().map(|damage| row![damage]));
    }
    // Now, since a question follows. An error shows again with the last line.
    let _ = out.flush();
}

fn pick(
    args: &Args,
    Repair {
        candidates,
        damaged,
        ..
    }: &Repair,
) -> Result<usize, Code> {
    let refuse = |message: &str, code| {
        terminal::error(&message, None);
        code
    };
    let wanted = match &args.to {
        Some(wanted) => wanted.to_lowercase(),
        None if args.yes => return Ok(0),
        None => terminal::ask("Resume from which one? Give its cursor or manifest:").ok_or_else(
            || {
                refuse(
                    "nothing was changed; pick a checkpoint with --to CURSOR",
                    Code::Failure,
                )
            },
        )?,
    };
    let is_wanted = |c: &Candidate| {
        c.cursor.to_string() == wanted
            || (wanted.len() >= DIGITS && c.manifest.to_string().starts_with(&wanted))
    };
    let matching: Vec<_> = candidates
        .iter()
        .enumerate()
        .filter(|(_, c)| is_wanted(c))
        .collect();
    match matching[..] {
        [(0, head)] if damaged.iter().all(|other| other.cursor <= head.cursor) => Ok(0),
        [(position, _)] => {
            let loss = "The later checkpoints, intact or damaged, are deleted for good";
            confirm(loss, args.yes).map(|()| position)
        }
        [] => Err(refuse(
            &format!(
                "{wanted:?} is none of the intact checkpoints; give a cursor or a manifest from \
                 the list"
            ),
            Code::Failure,
        )),
        _ => Err(refuse(
            &format!(
                "several have cursor {wanted}; give the manifest of one, as the list shows it"
            ),
            Code::Usage,
        )),
    }
}
