//! `stepkeep stop`

use std::path::PathBuf;
use std::time::Duration;

use super::output::{Code, Output};
use crate::operate::{self, State};
use crate::{Error, Result, parse_duration};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints, or the folder of a group of ranks
    root: PathBuf,
    /// Wait until the job has ended, and then show its status
    #[arg(long)]
    wait: bool,
    /// Like --wait, but exit with 1 if the job is still running after this long, such as 10m. The
    /// job is not killed, and the request to stop stands
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let holder = match args.timeout {
        Some(timeout) => operate::stop_within(&args.root, timeout)?,
        None => operate::stop(&args.root, args.wait)?,
    };
    if args.wait || args.timeout.is_some() {
        let status = match super::status::print(&args.root, out) {
            Err(Error::NotFound { .. }) => {
                out.report(&holder, |out| {
                    out.line("stopped before the job made its root")
                })?;
                return Ok(Code::Fine);
            }
            status => status?,
        };
        return Ok(Code::fine_if(matches!(
            status.state,
            State::Stopped | State::Finished
        )));
    }
    let asked = format!(
        "asked pid {} on {} to stop once its current step ends",
        holder.pid, holder.host
    );
    out.report(&holder, |out| out.line(asked))?;
    Ok(Code::Fine)
}
