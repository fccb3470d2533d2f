//! What the readers of an open root have found out about its objects.
//!
//! The writer, its handles and the uploader share one record, through their clones of a [`Root`].

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::format::digest::Digest;
use super::root::Root;
use crate::sys::sync::lock;

/// A file's times are coarse: a write that comes this soon after a change may leave them the same.
const TIME_GRAIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Findings {
    /// Objects that a read found damaged, until the writer has looked at them.
    suspects: BTreeSet<Digest>,
    /// Objects that were verified, with the time of their file's last change.
    whole: HashMap<Digest, Duration>,
}

impl Root {
    pub(crate) fn note_damage(&self, digest: Digest) {
        let mut findings = lock(&self.findings);
        findings.suspects.insert(digest);
        findings.whole.remove(&digest);
    }

    /// Whether a read has found damage that the writer has not yet taken up.
    pub(crate) fn has_suspects(&self) -> bool {
        !lock(&self.findings).suspects.is_empty()
    }

    pub(crate) fn suspects(&self) -> BTreeSet<Digest> {
        lock(&self.findings).suspects.clone()
    }

    pub(crate) fn forget(&self, digest: Digest) {
        let mut findings = lock(&self.findings);
        findings.suspects.remove(&digest);
        findings.whole.remove(&digest);
    }

    /// Whether any later write to a file that last changed at this time will show in its time.
    pub(crate) fn has_settled(&self, changed_at: Duration) -> bool {
        changed_at.saturating_add(TIME_GRAIN) <= Duration::from_millis(self.host.wall_ms())
    }

    pub(crate) fn note_whole(&self, digest: Digest, changed_at: Duration) {
        lock(&self.findings).whole.insert(digest, changed_at);
    }

    pub(crate) fn was_whole(&self, digest: Digest, changed_at: Duration) -> bool {
        lock(&self.findings).whole.get(&digest) == Some(&changed_at)
    }
}
