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

/// Looks at, checks and mends the checkpoints of a run.
///
/// Exit codes: 0 fine; 1 failure, damage found or roots differ; 2 wrong usage; 75 the job of `run`
/// stopped, and can resume.
#[derive(Parser)]
#[command(name = "stepkeep", bin_name = "stepkeep", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Where the run stands, and what to do next
    Status(status::Args),
    /// One line for each root below some folders, with flags for what needs a person
    Ls(ls::Args),
    /// The generations, and the events with their times and sizes
    Log(log::Args),
    /// The identity, devices, state and artifacts of a generation
    Show(show::Args),
    /// Hash everything, and name what is damaged
    Verify(verify::Args),
    /// Where two roots differ
    Diff(diff::Args),
    /// Write a tracked model as a Hugging Face folder, or copy the artifacts out
    Export(export::Args),
    /// Make a new root that goes on from any finished step, with other settings if need be
    Fork(fork::Args),
    /// Make an earlier generation the head
    Rewind(rewind::Args),
    /// Publish a whole generation when CURRENT is lost
    Repair(repair::Args),
    /// Remove what killed runs left
    Gc(gc::Args),
    /// Ask the live run to stop at its next boundary
    Stop(stop::Args),
    /// Watch a run: progress, commits, workers, memory, CPU and GPU
    Top(top::Args),
    /// Start a job, and start it again after a crash, a kill or a stall
    Run(run::Args),
    /// Upload what a mirror in S3-compatible storage lacks of a root
    Push(copy::Args),
    /// Fetch a root from its mirror, or heal it
    Pull(copy::Args),
    /// Print the completion script for a shell
    Completions {
        /// The shell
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
