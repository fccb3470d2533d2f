//! The command that is run when the supervisor gives up.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use super::attempt::POLL;
use crate::events;

/// A hook that hangs would keep the machine's allocation.
const LIMIT: Duration = Duration::from_secs(300);

/// Its failure is a warning.
pub(super) fn run(hook: &OsStr, root: &Path, reason: &str) {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(hook).env("STEPKEEP_ROOT", root);
    shell.env("STEPKEEP_REASON", reason.replace('\0', " "));
    // Standard output may be a report in JSON.
    shell.stdin(Stdio::null()).stdout(io::stderr());
    let problem = match within_limit(&mut shell) {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    events::warn(&format!("the command for giving up failed: {problem}"));
}

fn within_limit(command: &mut Command) -> io::Result<ExitStatus> {
    let (began, mut child) = (Instant::now(), command.process_group(0).spawn()?);
    while began.elapsed() < LIMIT {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(POLL);
    }
    kill_process_group(Pid::from_child(&child), Signal::KILL)?;
    child.wait()
}
