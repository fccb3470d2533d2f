//! What one rank committed, as the ranks of another number see it.

use std::fmt;
use std::sync::Arc;

use super::identity::Identity;
use super::identity::job;
use super::stored::Artifacts;
use crate::looper::Plan;
use crate::store::{History, Parts};
use crate::{Result, Value};

/// One rank's part of the generation that is [resharded](crate::Adapter::reshard). It is cheap to
/// clone.
#[derive(Clone)]
pub struct OldRank {
    pub(super) history: Arc<History>,
    pub(super) cursor: u64,
    pub(super) identity: Arc<Identity>,
    pub(super) plan: Plan,
    pub(super) artifacts: Artifacts,
}

impl OldRank {
    /// How many steps were finished.
    pub fn cursor(&self) -> usize {
        self.cursor as usize
    }

    /// That rank's identity.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// That rank's plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Reads that rank's state, at each call. Its devices are those that it had. A fork that has yet
    /// to replay its first step has no state, and gives a map with none of the job's keys.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::Error::Corrupt) if it was damaged since it was verified, and
    /// [`Storage`](crate::Error::Storage) if a read fails.
    pub fn state(&self) -> Result<Value> {
        job::state_at(&self.history, self.cursor, Parts::Read)
    }

    /// That rank's artifacts.
    pub fn artifacts(&self) -> &Artifacts {
        &self.artifacts
    }
}

impl fmt::Debug for OldRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OldRank({:?})", self.history.root().path)
    }
}
