//! Several processes that commit together. A session reaches them through [`seam::Ranks`].

mod agreement;
pub(super) mod candidates;
pub(super) mod collective;
pub(super) mod group;
pub(crate) mod layouts;
pub(super) mod placement;
pub(super) mod seam;

use std::sync::Arc;

use self::agreement::Agreement;
use self::collective::Collective;
use self::seam::{Alone, Local, Ranks};
use super::commit::committer::OnCommit;
use super::mirroring::Mirroring;
use super::reporter::Reporter;
use crate::Result;
use crate::mirror::MirroredGeneration;

/// The ranks' side of a run that has resumed. `mirrored` are the generations in its mirror.
/// `is_own` says that the run goes on from its root's head, and not from a reshard.
pub(super) fn start(
    collective: Collective,
    local: Local,
    mirrored: &[MirroredGeneration],
    is_own: bool,
) -> Result<Box<dyn Ranks>> {
    Ok(match collective.rank() {
        None => Box::new(Alone::start(local)),
        Some(_) => Box::new(Agreement::start(collective, local, mirrored, is_own)?),
    })
}

/// What follows each commit, on its thread. A run alone uploads it at once.
pub(super) fn on_commit(
    collective: &Collective,
    reporter: &Reporter,
    mirroring: Arc<Mirroring>,
) -> OnCommit {
    let journal = reporter.journal.clone();
    let is_alone = collective.rank().is_none();
    Box::new(move |event, head| {
        journal.record(&mirroring.stamp(event));
        if let Some(head) = head.filter(|_| is_alone) {
            mirroring.follow(head);
        }
    })
}
