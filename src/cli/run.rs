//! `stepkeep run`

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use signal_hook::iterator::Signals;

use super::output::{Code, Output};
use super::terminal;
use crate::operate::{self, RunOptions};
use crate::{Error, Result, Signal, parse_duration};

const PASSED: [Signal; 4] = [Signal::Term, Signal::Int, Signal::Usr1, Signal::Usr2];

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that the job saves its checkpoints in. The job must be given the same
    /// one
    root: PathBuf,
    /// Give up after this many restarts [default: no limit]
    #[arg(long, value_name = "N")]
    max_restarts: Option<u32>,
    /// Kill and restart the job after this long with no progress between its first step and its
    /// last, such as 30m. Allow time for a commit [default: off]
    #[arg(long, value_name = "DURATION", value_parser = stall)]
    stall: Option<Duration>,
    /// Kill and restart the job after this long with no progress before its first step, while it
    /// loads, restores or waits for its mirror [default: off]
    #[arg(long, value_name = "DURATION", value_parser = stall)]
    stall_loading: Option<Duration>,
    /// Kill and restart the job after this long with no progress after its last step, while it
    /// writes its output [default: off]
    #[arg(long, value_name = "DURATION", value_parser = stall)]
    stall_export: Option<Duration>,
    /// Give up after this many attempts in a row that save no new checkpoint [default: 3]
    #[arg(long, value_name = "N")]
    patience: Option<NonZeroU32>,
    /// Give up once another job has held the root, or the mirror has been unreachable, for this
    /// long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_wait: Option<Duration>,
    /// In a Slurm batch job: requeue the job if its allocation ends before its work does
    #[arg(long)]
    requeue: bool,
    /// A shell command to run on giving up, or if the job cannot be started. It gets the variables
    /// STEPKEEP_ROOT and STEPKEEP_REASON, and at most 5 minutes
    #[arg(long, value_name = "COMMAND")]
    on_give_up: Option<OsString>,
    /// The job's command and its arguments, after --
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn stall(text: &str) -> Result<Duration> {
    let limit = Some(parse_duration(text)?).filter(|limit| !limit.is_zero());
    limit.ok_or_else(|| {
        Error::invalid(
            "with a limit of 0, every job would be stalled at once; leave the flag out to turn \
             it off",
        )
    })
}

impl Args {
    fn options(&self) -> RunOptions {
        fn set<T>(
            options: RunOptions,
            value: Option<T>,
            set: fn(RunOptions, T) -> RunOptions,
        ) -> RunOptions {
            value.into_iter().fold(options, set)
        }
        let options = RunOptions::default().requeue(self.requeue);
        let options = set(options, self.max_restarts, RunOptions::max_restarts);
        let options = set(options, self.patience, RunOptions::patience);
        let options = set(options, self.max_wait, RunOptions::max_wait);
        let options = set(options, self.stall, RunOptions::stall);
        let options = set(options, self.stall_loading, RunOptions::stall_loading);
        let options = set(options, self.stall_export, RunOptions::stall_export);
        set(options, self.on_give_up.clone(), RunOptions::on_give_up)
    }
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let Some((program, arguments)) = args.command.split_first() else {
        return Ok(Code::Usage);
    };
    let number = |signal: Signal| signal.raw().as_raw();
    // SIGHUP is caught and dropped. Ignoring it is inherited by the job, which is for `nohup` to ask.
    let hangup = Some(Signal::Hup).filter(|signal| !signal.is_ignored());
    let caught = PASSED.into_iter().chain(hangup).map(number);
    let mut signals =
        Signals::new(caught).map_err(|cause| Error::system("handle signals", cause))?;
    let passed = |received| PASSED.into_iter().find(|s| number(*s) == received);
    let received = || signals.pending().find_map(passed);
    let ran = operate::run(
        &args.root,
        Command::new(program).args(arguments),
        &args.options(),
        received,
    )?;
    if let Some(failure) = &ran.failure {
        terminal::error(failure, None);
    }
    out.report(&ran, |_| {})?;
    Ok(Code::Job(ran.exit_code))
}
