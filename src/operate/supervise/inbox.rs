//! Reading what one attempt's processes report.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

use crate::monitor::notice::{Notice, VARIABLE};
use crate::operate::job_roots;
use crate::store::Root;
use crate::{events, paths};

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
    /// By root: the tokens of the job's writers.
    writers: BTreeMap<PathBuf, Vec<String>>,
    /// By pid: why its last try at beginning a run was blocked, if it was, and the busy root.
    blocked: BTreeMap<u32, (String, Option<PathBuf>)>,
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
            root: paths::resolve(&root.path),
            ..Self::default()
        }
    }

    pub(super) fn read(&mut self) {
        let _ = (self.file.as_mut()).map(|file| file.read_to_end(&mut self.partial));
        let whole = self.partial.iter().rposition(|byte| *byte == b'\n');
        let lines = Vec::from_iter(self.partial.drain(..whole.unwrap_or(0)));
        for (pid, report) in Notice::parse(&lines) {
            self.count += 1;
            match report {
                Notice::Opened(path, token) => {
                    self.writers.entry(path.clone()).or_default().push(token);
                    self.blocked.remove(&pid);
                    self.errors.remove(&pid);
                    self.opened(path);
                }
                Notice::Blocked(reason, busy) => _ = self.blocked.insert(pid, (reason, busy)),
                Notice::Refused(reason) => {
                    self.blocked.remove(&pid);
                    self.errors.insert(pid, (self.count, reason));
                }
                Notice::Failed(reason) => _ = self.errors.insert(pid, (self.count, reason)),
            }
        }
    }

    fn opened(&mut self, path: PathBuf) {
        // A plug-in opens a root for its generators first, which is no job's.
        let is_generators = path.parent().is_some_and(|it| it.ends_with("generators"));
        if self.is_watched(&path) {
            self.has_opened = true;
        } else if self.other_root.is_none() && !is_generators {
            if !self.has_opened {
                events::warn(&format!(
                    "the job has opened {}, and not {}; `stepkeep run` sees progress and stalls \
                     only in the latter, so give it the job's own root",
                    path.display(),
                    self.root.display()
                ));
            }
            self.other_root = Some(path);
        }
    }

    fn is_watched(&self, path: &Path) -> bool {
        (path.strip_prefix(&self.root)).is_ok_and(|below| below.iter().all(job_roots::is_member))
    }

    /// The tokens with which the job has opened this root, if it has.
    pub(super) fn writers(&self, root: &Root) -> Option<&Vec<String>> {
        self.writers.get(&paths::resolve(&root.path))
    }

    /// Whether any report has come.
    pub(super) fn has_any(&self) -> bool {
        self.count > 0
    }

    /// No wait helps a job that has found a root busy which it had opened itself.
    fn blocks(&self) -> impl Iterator<Item = &(String, Option<PathBuf>)> {
        let is_own = |root: &PathBuf| self.writers.contains_key(root);
        (self.blocked.values()).filter(move |(_, busy)| !busy.as_ref().is_some_and(is_own))
    }

    pub(super) fn blocked(&self) -> Option<&str> {
        self.blocks().next().map(|(reason, _)| &**reason)
    }

    /// Whether it has found another job in a root that the supervisor watches.
    pub(super) fn met_rival(&self) -> bool {
        (self.blocks().flat_map(|(_, busy)| busy)).any(|root| self.is_watched(root))
    }

    /// That of the first process to fail, since the other ranks fail because of it.
    pub(super) fn error(&self) -> Option<&str> {
        self.errors.values().min().map(|(_, reason)| &**reason)
    }
}
