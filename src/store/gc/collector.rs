//! Removing objects that no retained generation reaches.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::error::IoContext;
use crate::store::format::digest::Digest;
use crate::store::root::Root;
use crate::store::write::leased_root::{Standing, Writer};
use crate::sys::disk::optional;
use crate::sys::host::Task;
use crate::{Result, events};

#[derive(Default)]
pub(crate) struct Collector {
    /// Objects that may be unreachable. The ledger has the last word.
    suspects: BTreeSet<Digest>,
    /// Whether `objects/` was searched for what earlier writers left.
    swept: bool,
    unlinking: Task,
}

impl Collector {
    pub(crate) fn suspect(&mut self, digests: impl IntoIterator<Item = Digest>) {
        self.suspects.extend(digests);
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

impl Writer {
    /// Retires what is unreachable. Call it only straight after `CURRENT` was made durable:
    /// then no other `CURRENT` can come back. A failure is a warning, and is tried again.
    pub(crate) fn collect(&mut self) {
        if self.retained.iter().any(|(_, s)| *s != Standing::Counted) {
            return;
        }
        let mut outcome = match self.collector.swept {
            true => Ok(()),
            false => self.collector.sweep(&self.root),
        };
        let mut retired = Vec::new();
        for digest in std::mem::take(&mut self.collector.suspects) {
            if self.ledger.reaches(digest) {
                continue;
            }
            self.root.forget(digest);
            // A rename, not an unlink: it fails once this writer is fenced, and the late unlink
            // cannot hit the same object if the next commit writes it again.
            let (from, to) = (
                self.root.object(digest),
                self.workspace().new_path("retired"),
            );
            if let Err(error) = optional(self.root.disk.rename(&from, &to)).at("retire", &from) {
                self.collector.suspect([digest]);
                outcome = Err(error);
            }
            // Also after a failure, which may have moved it all the same.
            retired.push(to);
        }
        if let Err(error) = outcome.and(self.collector.unlink(&self.root, retired)) {
            events::warn(&format!("{error}; it is tried again after the next commit"));
        }
    }
}
