//! The command that is run when the supervisor gives up.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::events;
use crate::sys::subprocess::wait_within;

/// A hook that hangs would keep the machine's allocation.
const LIMIT: Duration = Duration::from_secs(300);

/// Runs the hook in a shell. If it fails, that is a warning.
pub(super) fn run(hook: &OsStr, root: &Path, reason: &str) {
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(hook).env("STEPKEEP_ROOT", root);
    shell.env("STEPKEEP_REASON", reason.replace('\0', " "));
    // Standard output may be a report in JSON.
    shell.stdin(Stdio::null()).stdout(io::stderr());
    let child = shell.process_group(0).spawn();
    let ended =
        child.and_then(|child| wait_within(child, LIMIT)?.ok_or(io::ErrorKind::TimedOut.into()));
    let problem = match ended.and_then(|output| output.status) {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    events::warn(&format!("the command for giving up failed: {problem}"));
}
