//! Carrying on after the terminal has gone, as when an SSH connection drops, or a pipe's reader.

use std::fs::OpenOptions;
use std::io;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// In the current folder.
const OUTPUT: &str = "stepkeep.out";

/// A write to an output that is lost fails, so every later attempt would at its first print.
pub(super) fn replace_if_lost(command: &mut Command) {
    let file = || {
        let file = OpenOptions::new().create(true).append(true).open(OUTPUT);
        file.map_or(Stdio::null(), Stdio::from)
    };
    if is_lost(io::stdout()) {
        command.stdout(file());
    }
    if is_lost(io::stderr()) {
        command.stderr(file());
    }
}

fn is_lost(stream: impl AsFd) -> bool {
    let mut polled = [PollFd::new(&stream, PollFlags::empty())];
    let _ = poll(&mut polled, Some(&Timespec::default()));
    (polled[0].revents()).intersects(PollFlags::ERR | PollFlags::HUP)
}
