//! Waiting for another program, but not for ever.

use std::io::{self, Read};
use std::process::{Child, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::sync;

/// How a program ended, and what it printed to those of its outputs that were piped.
pub(crate) struct Output {
    /// A process that ignores `SIGCHLD` is not told how its children end.
    pub(crate) status: io::Result<ExitStatus>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Output {
    /// With no status, a program that complained of nothing has succeeded.
    pub(crate) fn is_success(&self) -> bool {
        (self.status.as_ref()).map_or(self.stderr.is_empty(), ExitStatus::success)
    }
}

/// Returns `None` if `limit` has passed. The child is then killed, with its process group if it
/// leads one.
pub(crate) fn wait_within(mut child: Child, limit: Duration) -> io::Result<Option<Output>> {
    let (pid, out, err) = (
        Pid::from_child(&child),
        child.stdout.take(),
        child.stderr.take(),
    );
    let (sender, ended) = mpsc::channel();
    let waiter = sync::spawn("stepkeep-wait", move || {
        let printed = (read_all(out), read_all(err));
        // It is not reaped here, so that the kill below cannot hit a pid that was reused.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = retry_on_intr(|| waitid(WaitId::Pid(pid), options));
        let _ = sender.send(printed);
    });
    let printed = ended.recv_timeout(limit).ok();
    if printed.is_none() {
        let _ = kill_process_group(pid, Signal::KILL);
        let _ = child.kill();
    }
    let status = child.wait();
    waiter.map(|_| {
        printed.map(|(stdout, stderr)| Output {
            status,
            stdout,
            stderr,
        })
    })
}

fn read_all(pipe: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    let _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    fn shell(script: &str, stdout: impl Into<Stdio>) -> Child {
        let mut command = Command::new("sh");
        command.args(["-c", script]).process_group(0);
        command
            .stdout(stdout)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    #[test]
    fn output_larger_than_a_pipe_and_a_later_exit_are_both_awaited() {
        let script = "head -c 200000 /dev/zero; echo no >&2; exec >&- 2>&-; sleep 0.1; exit 3";
        let output = wait_within(shell(script, Stdio::piped()), Duration::MAX);
        let output = output.unwrap().unwrap();
        assert_eq!((output.stdout.len(), &*output.stderr), (200_000, "no\n"));
        assert_eq!(output.status.unwrap().code(), Some(3));
    }

    #[test]
    fn child_that_outlasts_the_limit_is_killed_with_its_group() {
        let (mut reader, writer) = io::pipe().unwrap();
        let child = shell("(echo; sleep 20; echo survived) & wait", writer);
        reader.read_exact(&mut [0]).unwrap();
        assert!(wait_within(child, Duration::ZERO).unwrap().is_none());
        assert_eq!(read_all(Some(reader)), "");
    }
}
