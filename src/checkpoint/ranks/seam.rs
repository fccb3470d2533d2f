//! What a session asks of the other ranks, and the answers for a run that has none.

use std::fmt;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::checkpoint::commit::committer::Committer;
use crate::checkpoint::mirroring::{Mirroring, Waited};
use crate::checkpoint::reporter::Reporter;
use crate::looper::StopReason;
use crate::{Error, Result};

/// What a rank wants at a boundary or, merged, what all of them want.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// Whether a commit is due.
    pub(crate) due: bool,
    pub(crate) stop: Option<StopReason>,
    /// Whether a commit has failed, and needs another capture.
    pub(crate) in_doubt: bool,
    /// Whether a commit is still in flight. Only a merged vote says so.
    #[serde(skip)]
    pub(crate) in_flight: bool,
}

/// This rank's parts, as the ranks' protocol sees them.
#[derive(Clone, Copy)]
pub(crate) struct Local<'a> {
    pub(crate) committer: &'a Committer,
    pub(crate) mirroring: &'a Mirroring,
    pub(crate) reporter: &'a Reporter,
}

pub(crate) trait Ranks: Send {
    /// Merges the votes of all ranks at this place. In a group a failed `outcome` ends the run on
    /// all of them, here. A run alone may go on after one, and gets it back.
    fn agree(
        &mut self,
        local: Local,
        place: fmt::Arguments,
        vote: Vote,
        outcome: Result<()>,
    ) -> Result<(Vote, Result<()>)>;

    /// Comes before the boundary's capture, and is told whether a commit follows.
    fn before_saving(&mut self, _: Local, _commits: bool) {}

    /// The last call of a boundary.
    fn after_saving(&mut self, local: Local) -> Result<()>;

    /// Ends a run once its last commit is durable everywhere, and waits until `end` for the mirror.
    /// Returns whether that has caught up.
    fn finish(&mut self, local: Local, durable: Result<()>, end: Option<Instant>) -> Result<bool>;

    /// Tells the others of an error, in place of the next vote.
    fn fail(&mut self, _: &Error) {}

    /// Tells the others that this rank has left the run between two boundaries.
    fn leave(&mut self, _reason: &str) {}
}

/// A run with no group.
pub(super) struct Alone;

impl Alone {
    pub(super) fn start(local: Local) -> Self {
        // Also if it is there: that uploads what the mirror has lost, and deletes leftovers.
        if let Some(head) = local.committer.pin_head() {
            local.mirroring.offer(head, None);
        }
        Self
    }
}

impl Ranks for Alone {
    fn agree(
        &mut self,
        _: Local,
        _: fmt::Arguments,
        vote: Vote,
        outcome: Result<()>,
    ) -> Result<(Vote, Result<()>)> {
        Ok((vote, outcome))
    }

    fn after_saving(&mut self, local: Local) -> Result<()> {
        local.mirroring.check()
    }

    fn finish(&mut self, local: Local, durable: Result<()>, end: Option<Instant>) -> Result<bool> {
        durable?;
        loop {
            let Waited { caught_up, late } = local.mirroring.wait(end)?;
            // The uploader reads every object, and may have found damage.
            local.committer.check_head(false)?;
            if caught_up || late {
                return Ok(caught_up);
            }
        }
    }
}
