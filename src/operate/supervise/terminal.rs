//! Carrying on after the terminal has gone, as when an SSH connection drops.

use std::fs::OpenOptions;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

/// In the current folder.
const OUTPUT: &str = "stepkeep.out";

/// Whether standard output and standard error are a terminal.
pub(super) struct Terminal([bool; 2]);

impl Terminal {
    pub(super) fn now() -> Self {
        Self([io::stdout().is_terminal(), io::stderr().is_terminal()])
    }

    /// A write to a terminal that has hung up fails, so every later attempt would at its first print.
    pub(super) fn replace_if_hung_up(&self, command: &mut Command) {
        let file = || {
            let file = OpenOptions::new().create(true).append(true).open(OUTPUT);
            file.map_or(Stdio::null(), Stdio::from)
        };
        let now = Self::now();
        let [out, err] = [0, 1].map(|stream| self.0[stream] && !now.0[stream]);
        if out {
            command.stdout(file());
        }
        if err {
            command.stderr(file());
        }
    }
}
