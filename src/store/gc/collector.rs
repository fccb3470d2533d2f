//! Removing objects that no retained generation reaches.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::refcounts::Refcounts;
use crate::error::IoContext;
use crate::store::format::digest::Digest;
use crate::store::lease::workspace::Workspace;
use crate::store::root::Root;
use crate::sys::disk::optional;
use crate::sys::host::Task;
use crate::{Result, events};

#[derive(Default)]
pub(super) struct Collector {
    /// Objects that may be unreachable. The reference counts have the last word.
    suspects: BTreeSet<Digest>,
    /// Whether `objects/` was searched for what earlier writers left.
    swept: bool,
    unlinking: Task,
}

impl Collector {
    pub(super) fn suspect(&mut self, digests: impl IntoIterator<Item = Digest>) {
        self.suspects.extend(digests);
    }

    /// Retires what is unreachable. A failure is a warning, and is tried again.
    pub(super) fn collect(&mut self, workspace: &Workspace, refcounts: &Refcounts) {
        let root = &workspace.root;
        let mut outcome = match self.swept {
            true => Ok(()),
            false => self.sweep(root),
        };
        let mut retired = Vec::new();
        for digest in std::mem::take(&mut self.suspects) {
            if refcounts.reaches(digest) {
                continue;
            }
            root.health.forget(digest);
            // A rename, not an unlink: it fails once this writer is fenced, and the late unlink
            // cannot hit the same object if the next commit writes it again.
            let (from, to) = (root.object(digest), workspace.new_path("retired"));
            if let Err(error) = optional(root.disk.rename(&from, &to)).at("retire", &from) {
                self.suspect([digest]);
                outcome = Err(error);
            }
            // Also after a failure, which may have moved it all the same.
            retired.push(to);
        }
        if let Err(error) = outcome.and(self.unlink(root, retired)) {
            events::warn(&format!("{error}; it is tried again after the next commit"));
        }
    }

    fn sweep(&mut self, root: &Root) -> Result<()> {
        self.suspect(root.objects()?);
        self.swept = true;
        Ok(())
    }

    /// Unlinks retired files off this thread. What is left goes with the workspace.
    fn unlink(&mut self, root: &Root, retired: Vec<PathBuf>) -> Result<()> {
        if retired.is_empty() {
            return Ok(());
        }
        // Waits for the batch before, so that retired files cannot pile up.
        self.unlinking = Task::default();
        let disk = root.disk.clone();
        let work = move || {
            let mut outcome = Ok(None);
            for path in &retired {
                outcome = outcome.and(optional(disk.remove_file(path)).at("remove", path));
            }
            if let Err(error) = outcome {
                events::warn(&format!("{error}; it is tried again at close"));
            }
        };
        let task = root.host.spawn("stepkeep-unlink", Box::new(work));
        self.unlinking = task.at("start the thread that cleans", &root.path)?;
        Ok(())
    }
}
