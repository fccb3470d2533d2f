//! `stepkeep stop`

use std::path::PathBuf;
use std::time::Duration;

use super::output::{Code, Output};
use crate::operate::{self, State};
use crate::{Error, Result, parse_duration};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The checkpoint's folder
    root: PathBuf,
    /// Return only once the run has ended, and show how
    #[arg(long)]
    wait: bool,
    /// Wait, but fail if the job is still running after this long, such as 10m. It is not killed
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
        "asked pid {} on {} to stop at its next boundary",
        holder.pid, holder.host
    );
    out.report(&holder, |out| out.line(asked))?;
    Ok(Code::Fine)
}
