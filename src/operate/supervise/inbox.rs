//! Reading what one attempt's processes report.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;
use std::process::Command;

use tempfile::NamedTempFile;

use super::roots;
use crate::events;
use crate::store::Root;
use crate::watch::reports::{Report, VARIABLE};

#[derive(Default)]
pub(super) struct Inbox {
    /// The job runs all the same where none can be made.
    file: Option<NamedTempFile>,
    /// The start of a line whose end has not been read.
    partial: Vec<u8>,
    root: PathBuf,
    /// Whether the job has opened a root that the supervisor watches, and the first other one.
    pub(super) has_opened: bool,
    other_root: Option<PathBuf>,
    /// By pid: why its last try at beginning a run was blocked, if it was.
    blocked: BTreeMap<u32, String>,
    /// By pid: its last error since it opened a root, and when that came.
    errors: BTreeMap<u32, (usize, String)>,
    count: usize,
}

impl Inbox {
    pub(super) fn new(root: &Root, command: &mut Command) -> Self {
        let file = NamedTempFile::with_prefix("stepkeep-reports-").ok();
        match &file {
            Some(file) => command.env(VARIABLE, file.path()),
            None => command.env_remove(VARIABLE),
        };
        Self {
            file,
            root: roots::real_path(root),
            ..Self::default()
        }
    }

    pub(super) fn read(&mut self) {
        let _ = (self.file.as_mut()).map(|file| file.read_to_end(&mut self.partial));
        let whole = self.partial.iter().rposition(|byte| *byte == b'\n');
        let lines = Vec::from_iter(self.partial.drain(..whole.unwrap_or(0)));
        for (pid, report) in Report::parse(&lines) {
            self.count += 1;
            match report {
                Report::Opened(path) => {
                    self.blocked.remove(&pid);
                    self.errors.remove(&pid);
                    self.opened(path);
                }
                Report::Blocked(reason) => _ = self.blocked.insert(pid, reason),
                Report::Refused(reason) => {
                    self.blocked.remove(&pid);
                    self.errors.insert(pid, (self.count, reason));
                }
                Report::Failed(reason) => _ = self.errors.insert(pid, (self.count, reason)),
            }
        }
    }

    fn opened(&mut self, path: PathBuf) {
        let below = path.strip_prefix(&self.root).ok();
        if below.is_some_and(|below| below.iter().all(roots::is_member)) {
            self.has_opened = true;
        } else if self.other_root.is_none() && !below.is_some_and(|b| b.starts_with("generators")) {
            if !self.has_opened {
                events::warn(&format!(
                    "the job has opened {}, and not {}; only in that one are its progress and its \
                     stalls seen",
                    path.display(),
                    self.root.display()
                ));
            }
            self.other_root = Some(path);
        }
    }

    /// Whether any report has come.
    pub(super) fn has_any(&self) -> bool {
        self.count > 0
    }

    pub(super) fn blocked(&self) -> Option<&str> {
        self.blocked.values().next().map(String::as_str)
    }

    /// That of the first process to fail, since the other ranks fail because of it.
    pub(super) fn error(&self) -> Option<&str> {
        self.errors.values().min().map(|(_, reason)| &**reason)
    }
}
