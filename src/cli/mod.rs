//! The `stepkeep` command. Each subcommand is a thin layer over [`operate`](crate::operate).

mod advice;
mod copy;
mod diff;
mod export;
mod failure;
mod fork;
mod gc;
mod log;
mod ls;
mod output;
mod prometheus;
mod repair;
mod rewind;
mod run;
mod show;
mod status;
mod stop;
mod terminal;
mod top;
mod verify;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};

use self::advice::Tried;
use self::failure::Failure;
use self::output::{Code, Output};
use crate::Result;

/// Inspects, exports and repairs the checkpoints of a job, and keeps the job running.
///
/// A root is the folder that holds a job's checkpoints. A cursor is a number of finished steps:
/// cursor 7 names the checkpoint saved after 7 steps. To commit is to save a checkpoint, and a
/// saved one is also called a generation.
///
/// A checkpoint holds the state (what the next step needs), the artifacts (finished results, such
/// as quantized layers) and the identity (the settings that must match for a resume).
///
/// In a root's path, a leading ~ is expanded and a URL is refused. rewind, repair, gc, push and
/// pull refuse a root that a job is using. The other commands work beside the job.
///
/// Exit codes: 0 for success; 1 for a failure, damage or roots that differ; 2 for wrong usage,
/// which includes a missing --yes with no terminal to ask on; 75 if the job of `run` stopped and
/// can resume.
#[derive(Parser)]
#[command(name = "stepkeep", bin_name = "stepkeep", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of text. An error is printed as JSON too, and as text on
    /// standard error
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show where a job stands, and what to do next
    ///
    /// Prints whether the job is running, its progress, the age of its last checkpoint, the time
    /// left, its size on disk, and why its last attempt ended. It exits with 1 if it sees damage,
    /// but reads very little: only `verify` can say that a root is intact.
    Status(status::Args),
    /// List the roots below some folders, and flag those that need attention
    ///
    /// Prints one line for each root or group of ranks, at any depth, and changes nothing. The
    /// flags are stalled, dead, failing, mirror behind, damaged and unreadable.
    Ls(ls::Args),
    /// Show a job's checkpoints, its events, and the numbers that its steps logged
    ///
    /// The events give each step's time, memory and CPU time, the bytes that each commit wrote and
    /// reused, how long it blocked the job, and why each attempt ended.
    Log(log::Args),
    /// Show what a checkpoint holds: its settings, devices, state and artifacts
    Show(show::Args),
    /// Check every stored byte against its checksum, and name what is damaged
    ///
    /// Names each damaged file, with the artifacts and checkpoints that need it, and says where a
    /// resume would start. It changes nothing, and exits with 1 if it finds damage.
    Verify(verify::Args),
    /// Compare two roots: their settings, artifacts, state and logged numbers
    ///
    /// Artifacts are compared by checksum, and listed earliest step first. It exits with 1 if the
    /// roots differ, and logged numbers do not count toward that. The text shortens long lists, and
    /// --json has everything.
    Diff(diff::Args),
    /// Copy a job's results out as files, or write its model as a Hugging Face folder
    ///
    /// Each artifact becomes a file, unless --base or --safetensors is given. Everything is
    /// verified as it is copied, and no file appears until all are written.
    Export(export::Args),
    /// Make a new root that keeps a job's first steps, to redo the rest
    ///
    /// Give --at or --before, and then run the job with the new root. The old root stays as it is.
    /// Files are hard-linked where possible, so a fork takes almost no time or space. A step's name
    /// may be shortened to its end, if that fits only one step.
    Fork(fork::Args),
    /// Go back to an earlier checkpoint, and delete the later ones
    ///
    /// The earlier checkpoint is verified first. To keep the later steps, or to go back to a step
    /// whose checkpoint is no longer kept, use `fork`.
    Rewind(rewind::Args),
    /// Rebuild CURRENT, a root's list of checkpoints, when it is lost or damaged
    ///
    /// Lists the intact and the damaged checkpoints that are in the root, and asks which to resume
    /// from. Those before it are kept, and those after it are deleted.
    Repair(repair::Args),
    /// Free the disk space that killed jobs left behind
    ///
    /// Removes the files that no checkpoint needs, temporary files and old scratch space. It
    /// deletes no checkpoint, and works on a full disk.
    Gc(gc::Args),
    /// Ask a running job to save and stop once its current step ends
    ///
    /// It works from any host that shares the root. Under `stepkeep run`, the request is held while
    /// the job loads, and the job is not started again.
    Stop(stop::Args),
    /// Watch a job live: progress, logged numbers, commits, workers, memory, CPU and GPU
    ///
    /// Press q to quit. To a pipe, or with --json, it prints one frame.
    Top(top::Args),
    /// Start a job, and start it again after a crash, a kill or a stall
    ///
    /// For example: stepkeep run ckpt --stall 30m -- python quantize.py
    ///
    /// It exits with 0 when the job is done, with 75 if the job stopped and can resume, and with 1
    /// if it gives up. SIGTERM, SIGINT, SIGUSR1 and SIGUSR2 are passed on to the job, which is then
    /// not started again. For the stall limits, progress is a finished step, a tick (run.tick() in
    /// Python) or a change of phase.
    Run(run::Args),
    /// Upload a root to its mirror, a copy in a bucket or another folder
    ///
    /// Verifies the root, and uploads what the mirror lacks. It refuses a mirror that is ahead of
    /// the root. If it uploads anything, a job that is using that mirror loses it.
    Push(copy::Args),
    /// Download a root from its mirror, or replace its damaged files from there
    ///
    /// Creates the root if it does not exist. The mirror is only read, so read-only credentials
    /// will do.
    Pull(copy::Args),
    /// Print the tab completion script for a shell
    ///
    /// For example: source <(stepkeep completions bash)
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

/// Runs the command with these arguments, the first of which is the program's name, and returns
/// its exit code.
pub fn main(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
    let Cli { command, json } = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(usage) => return refuse(&usage, &arguments),
    };
    let tried = match command {
        Command::Verify(_) => Tried::Verify,
        Command::Repair(_) => Tried::Repair,
        _ => Tried::Other,
    };
    let mut out = Output::new(json);
    let outcome = terminal::showing_warnings(|| run(command, &mut out));
    let code = outcome.and_then(|code| out.flush().map(|()| code));
    let code = code.unwrap_or_else(|error| {
        terminal::fail(Failure::of(&error, advice::after_error(&error, tried)));
        Code::Failure
    });
    out.report_failure();
    code.number()
}

/// Shows what is wrong with the arguments, or the help that they ask for.
fn refuse(usage: &clap::Error, arguments: &[OsString]) -> u8 {
    let _ = usage.print();
    if usage.use_stderr() {
        let text = usage.to_string();
        Failure::new("usage", &text.trim().trim_start_matches("error: "), None).note_shown();
        // What follows `--` is a job's.
        let mut own = arguments.iter().take_while(|argument| *argument != "--");
        Output::new(own.any(|argument| argument == "--json")).report_failure();
    }
    usage.exit_code() as u8
}

fn run(command: Command, out: &mut Output) -> Result<Code> {
    match command {
        Command::Status(args) => status::run(&args, out),
        Command::Ls(args) => ls::run(&args, out),
        Command::Log(args) => log::run(&args, out),
        Command::Show(args) => show::run(&args, out),
        Command::Verify(args) => verify::run(&args, out),
        Command::Diff(args) => diff::run(&args, out),
        Command::Export(args) => export::run(&args, out),
        Command::Fork(args) => fork::run(args, out),
        Command::Rewind(args) => rewind::run(&args, out),
        Command::Repair(args) => repair::run(&args, out),
        Command::Gc(args) => gc::run(&args, out),
        Command::Stop(args) => stop::run(&args, out),
        Command::Top(args) => top::run(&args, out),
        Command::Run(args) => run::run(&args, out),
        Command::Push(args) => copy::push(&args, out),
        Command::Pull(args) => copy::pull(&args, out),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "stepkeep", out.raw());
            Ok(Code::Fine)
        }
    }
}
