//! Several processes that commit together. Only this folder asks whether there is a group.

mod agreement;
pub(super) mod candidates;
pub(super) mod collective;
pub(super) mod group;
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
pub(super) fn start(
    collective: Collective,
    local: Local,
    mirrored: &[MirroredGeneration],
) -> Result<Box<dyn Ranks>> {
    Ok(match collective.rank() {
        None => Box::new(Alone::start(local)),
        Some(_) => Box::new(Agreement::start(collective, local, mirrored)?),
    })
}

/// What the uploader does with each cursor that reaches the mirror. In a group that counts only
/// once the ranks have compared theirs.
pub(super) fn on_upload(collective: &Collective, reporter: &Reporter) -> impl Fn(u64) + use<> {
    let progress = collective
        .rank()
        .is_none()
        .then(|| reporter.progress.clone());
    move |cursor| {
        if let Some(progress) = &progress {
            progress.update(|stats| stats.mirrored = cursor as usize);
        }
    }
}

/// What follows each commit, on its thread. For a run alone it counts at once, and is uploaded.
pub(super) fn on_commit(
    collective: &Collective,
    reporter: &Reporter,
    mirroring: Arc<Mirroring>,
) -> OnCommit {
    let (progress, journal) = (reporter.progress.clone(), reporter.journal.clone());
    let is_alone = collective.rank().is_none();
    Box::new(move |event, head| {
        if is_alone {
            progress.update(|stats| stats.durable = event.cursor as usize);
        }
        journal.record(&mirroring.stamp(event));
        if let Some(head) = head.filter(|_| is_alone) {
            mirroring.follow(head);
        }
    })
}
