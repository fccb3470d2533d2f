//! `stepkeep rewind`

use std::path::PathBuf;

use super::output::{Code, Output, count};
use super::terminal::confirm;
use crate::{Result, operate};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints. Of a group of ranks, name one, such
    /// as ckpt/rank-0
    root: PathBuf,
    /// Go back to the checkpoint after this many steps. `stepkeep status` lists those that are
    /// kept, as generations
    #[arg(long, value_name = "CURSOR")]
    to: usize,
    /// Do not ask before deleting the later checkpoints
    #[arg(long, short)]
    yes: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let mut leave = Ok(());
    let rewind = operate::rewind(&args.root, args.to, |rewind| {
        let steps = count(rewind.from - rewind.to, "finished step");
        leave = confirm(
            &format!(
                "Going back from {} to {} drops {steps} for good",
                rewind.from, rewind.to
            ),
            args.yes,
        );
        leave.is_ok()
    })?;
    if let Some(rewind) = rewind {
        out.report(&rewind, |out| match rewind.dropped.is_empty() {
            true => out.line(format!(
                "the checkpoint after {} steps is the newest already",
                rewind.to
            )),
            false => out.line(format!("rewound from {} to {}", rewind.from, rewind.to)),
        })?;
    }
    Ok(leave.err().unwrap_or(Code::Fine))
}
