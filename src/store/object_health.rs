//! What the readers of an open root have found out about its objects.
//!
//! The writer, its handles and the uploader share one record, through their clones of the root.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use super::format::digest::Digest;
use crate::sys::sync::lock;

/// A file's times are coarse: a write that comes this soon after a change may leave them the same.
const TIME_GRAIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct ObjectHealth(Mutex<Findings>);

#[derive(Default)]
struct Findings {
    /// Objects that a read found damaged, until the writer has looked at them.
    suspects: BTreeSet<Digest>,
    /// Objects that were verified, with the time of their file's last change.
    whole: HashMap<Digest, Duration>,
}

impl ObjectHealth {
    pub(crate) fn note_damage(&self, digest: Digest) {
        let mut findings = lock(&self.0);
        findings.suspects.insert(digest);
        findings.whole.remove(&digest);
    }

    /// Whether a read has found damage that the writer has not yet taken up.
    pub(crate) fn has_suspects(&self) -> bool {
        !lock(&self.0).suspects.is_empty()
    }

    pub(super) fn suspects(&self) -> BTreeSet<Digest> {
        lock(&self.0).suspects.clone()
    }

    pub(crate) fn forget(&self, digest: Digest) {
        let mut findings = lock(&self.0);
        findings.suspects.remove(&digest);
        findings.whole.remove(&digest);
    }

    pub(super) fn note_whole(&self, digest: Digest, changed_at: Duration) {
        lock(&self.0).whole.insert(digest, changed_at);
    }

    pub(super) fn was_whole(&self, digest: Digest, changed_at: Duration) -> bool {
        lock(&self.0).whole.get(&digest) == Some(&changed_at)
    }
}

/// Whether any later write to a file that last changed at `changed_at` will show in its time.
pub(super) fn has_settled(changed_at: Duration, wall_ms: u64) -> bool {
    changed_at.saturating_add(TIME_GRAIN) <= Duration::from_millis(wall_ms)
}
