//! `stepkeep fork`

use std::path::PathBuf;

use super::output::{Code, Output, count, quoted, size};
use crate::Result;
use crate::operate::{self, Fork, ForkOptions, ForkPoint};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("point").required(true))]
pub(super) struct Args {
    /// The root to fork: the folder that holds the job's checkpoints, or the folder of a group of
    /// ranks. It is only read, and may be in use
    root: PathBuf,
    /// The new root: a folder that is empty or does not exist yet
    new: PathBuf,
    /// How many steps to keep, or the name of the last step to keep
    #[arg(long, value_name = "CURSOR|STEP", group = "point")]
    at: Option<String>,
    /// The name of the first step to do again
    #[arg(long, value_name = "STEP", group = "point")]
    before: Option<String>,
    /// Let this setting differ in the fork, such as quantization.bits, until the fork has finished
    /// a step of its own. `stepkeep show` lists the paths. May be repeated
    #[arg(long, value_name = "PATH", alias = "allow-changes")]
    allow_change: Vec<String>,
    /// Leave the saved state (such as activations) out, so that the job makes it again by running
    /// forward through the kept steps. That happens anyway if the state at that step is no longer
    /// kept
    #[arg(long)]
    replay: bool,
}

pub(super) fn run(args: Args, out: &mut Output) -> Result<Code> {
    let point = match args.at {
        Some(at) => (at.trim().parse()).map_or(ForkPoint::After(at), ForkPoint::Cursor),
        None => ForkPoint::Before(args.before.unwrap_or_default()),
    };
    let options = ForkOptions::default().allow_changes(args.allow_change);
    let fork = operate::fork(&args.root, &args.new, &point, &options.replay(args.replay))?;
    out.report(&fork, |out| describe(&fork, &quoted(&args.new), out))?;
    Ok(Code::Fine)
}

fn describe(fork: &Fork, new: &str, out: &mut Output) {
    let (steps, last) = (count(fork.cursor, "step"), &fork.last_step);
    out.line(match &fork.next_step {
        Some(next) => format!("{new} keeps {steps}, up to {last:?}, and goes on with {next:?}"),
        None => format!("{new} keeps all {steps}"),
    });
    if fork.bytes_copied > 0 {
        let copied = size(fork.bytes_copied);
        out.line(format!("{copied} could not be linked, and was copied"));
    }
    out.line(match fork.replay {
        true => format!(
            "run the job with {new} as its root. It must first replay the kept steps to make their \
             state again: the llm-compressor and auto-round plug-ins do, and so does a loop with \
             replay=True"
        ),
        false => format!("run the job with {new} as its root"),
    });
}
