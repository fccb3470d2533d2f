//! A rank's boundaries: what the ranks tell one another, and what follows from it on each.
//!
//! No rank begins a commit before it knows what became of the last one on all ranks. So the
//! generation that was last agreed is pinned everywhere before any rank can drop it.

use std::fmt;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::collective::Collective;
use super::seam::{Local, Ranks, Vote};
use crate::checkpoint::mirroring::Waited;
use crate::events::Event;
use crate::mirror::MirroredGeneration;
use crate::store::Pinned;
use crate::{Error, Result, events};

/// All of it but `newest` is the same on every rank after each exchange.
pub(super) struct Agreement {
    collective: Collective,
    /// The cursor that every rank holds durably.
    agreed: usize,
    /// Whether `CURRENT` says so, or a commit that is under way will.
    recorded: bool,
    /// That generation, if there is a mirror and it has not been offered.
    newest: Option<Pinned>,
    /// The generation that all ranks are uploading.
    uploading: Option<Pinned>,
    /// The cursor that the mirrors of all ranks hold.
    mirrored: Option<u64>,
}

/// Where a rank stands, and what it wants.
#[derive(Default, Serialize, Deserialize)]
struct Report {
    #[serde(flatten)]
    vote: Vote,
    /// The cursor that is durable in its root. `None` while a commit is in flight.
    committed: Option<usize>,
    /// Whether its mirror has the generation that was last chosen.
    uploaded: bool,
    /// Whether it never will, because the rank's own copy is damaged.
    stuck: bool,
    /// Whether its mirror has all that it should, and whether the wait for that is over.
    settled: bool,
    late: bool,
}

impl Agreement {
    /// `mirrored` are the generations in this rank's mirror.
    pub(super) fn start(
        mut collective: Collective,
        local: Local,
        mirrored: &[MirroredGeneration],
        is_own: bool,
    ) -> Result<Self> {
        let own: Vec<_> = mirrored.iter().map(MirroredGeneration::id).collect();
        let all = collective.share("the mirrors", Ok(own.clone()))?;
        let common = (own.into_iter()).find(|id| all.iter().all(|ids| ids.contains(id)));
        let cursor = local.reporter.progress.stats().committed;
        let mut agreement = Self {
            collective,
            // What was resharded is not these ranks' to agree on, nor to upload.
            agreed: if is_own { 0 } else { cursor },
            recorded: true,
            newest: None,
            uploading: None,
            mirrored: common.map(|(cursor, _)| cursor),
        };
        // Every rank has verified it, and synced it.
        agreement.agree_on(local, cursor, all.len());
        agreement.record(local);
        agreement.upload_next(local);
        Ok(agreement)
    }

    /// Adds where this rank stands to what it wants, and hears the same from all.
    fn exchange(&mut self, local: Local, place: &str, own: Result<Report>) -> Result<Vec<Report>> {
        let own = own.and_then(|own| {
            local.mirroring.check()?;
            let is_idle = !local.committer.is_in_flight();
            Ok(Report {
                committed: is_idle.then(|| local.reporter.progress.stats().committed),
                uploaded: local.mirroring.has_caught_up(),
                stuck: local.mirroring.is_stuck(),
                ..own
            })
        });
        let all = self.collective.share(place, own)?;
        let first = all.first().and_then(|report| report.committed);
        if let Some(cursor) = first.filter(|_| all.iter().all(|r| r.committed == first)) {
            self.agree_on(local, cursor, all.len());
        }
        if all.iter().all(|report| report.uploaded) {
            self.upload_next(local);
        } else if self.newest.is_some() && all.iter().any(|report| report.stuck) {
            self.uploading = None;
            self.upload_next(local);
        }
        Ok(all)
    }

    /// No commit may be in flight, and `cursor` must be the head.
    fn agree_on(&mut self, local: Local, cursor: usize, ranks: usize) {
        if cursor <= self.agreed {
            return;
        }
        (self.agreed, self.recorded) = (cursor, false);
        local.committer.agree_on_head();
        self.newest = (local.committer.pin_head()).filter(|_| local.mirroring.is_on());
        if let Some(newest) = &self.newest {
            local.mirroring.note(newest.listed);
        }
        (local.reporter.progress).update(|stats| stats.durable = cursor);
        let message = format!("all {ranks} ranks have saved {cursor} steps");
        let event = Event::new("checkpoint_agreed", cursor as u64, message);
        local.reporter.journal.record(&event);
    }

    /// Puts the agreement into `CURRENT`, unless it is there. No commit may be in flight.
    fn record(&mut self, local: Local) {
        if !std::mem::replace(&mut self.recorded, true)
            && let Err(error) = local.committer.record_agreed()
        {
            // The generation is durable all the same, and the next commit records it.
            events::warn(&format!(
                "{error}; nothing is lost, as this write only noted that all ranks have saved {} \
                 steps",
                self.agreed
            ));
        }
    }

    /// Every rank has uploaded the generation that was chosen, if one was.
    fn upload_next(&mut self, local: Local) {
        let (before, done) = (self.mirrored, self.uploading.take());
        self.mirrored = done.as_ref().map(|done| done.listed.cursor).or(before);
        let mirrored = self.mirrored.unwrap_or(0) as usize;
        (local.reporter.progress).update(|stats| stats.mirrored = mirrored);
        // The first that all mirrors hold is offered again, only so that their heads say so.
        self.uploading = self.newest.take().or(done.filter(|_| before.is_none()));
        if let Some(next) = &self.uploading {
            local.mirroring.offer(next.clone(), self.mirrored);
        }
    }
}

impl Ranks for Agreement {
    fn agree(
        &mut self,
        local: Local,
        place: fmt::Arguments,
        vote: Vote,
        outcome: Result<()>,
    ) -> Result<(Vote, Result<()>)> {
        let own = outcome.map(|()| Report {
            vote,
            ..Report::default()
        });
        let all = self.exchange(local, &place.to_string(), own)?;
        let merged = Vote {
            due: all.iter().any(|report| report.vote.due),
            // That of the lowest rank that has one, so that all report the same.
            stop: all.iter().find_map(|report| report.vote.stop),
            in_doubt: all.iter().any(|report| report.vote.in_doubt),
            in_flight: all.iter().any(|report| report.committed.is_none()),
        };
        Ok((merged, Ok(())))
    }

    fn before_saving(&mut self, local: Local, commits: bool) {
        self.recorded |= commits;
        self.record(local);
    }

    fn after_saving(&mut self, local: Local) -> Result<()> {
        self.record(local);
        Ok(())
    }

    fn finish(&mut self, local: Local, durable: Result<()>, end: Option<Instant>) -> Result<bool> {
        let cursor = local.reporter.progress.stats().committed;
        let place = format!("the end after {cursor} steps");
        self.exchange(local, &place, durable.map(|()| Report::default()))?;
        self.record(local);
        let mut settled = true;
        while local.mirroring.is_on() {
            let waited = local.mirroring.wait(end);
            settled = waited.as_ref().is_ok_and(|waited| waited.caught_up)
                && local.mirroring.mirrored() == cursor as u64;
            let waited = local.committer.check_head(false).and(waited);
            let own = waited.map(|Waited { caught_up, late }| Report {
                settled: caught_up,
                late,
                ..Report::default()
            });
            let all = self.exchange(local, &place, own)?;
            let is_done = self.uploading.is_none() && all.iter().all(|report| report.settled);
            if is_done || all.iter().any(|report| report.late) {
                break;
            }
        }
        self.collective.end();
        Ok(settled)
    }

    fn fail(&mut self, error: &Error) {
        self.collective.fail(error);
    }

    fn leave(&mut self, reason: &str) {
        self.collective.leave(reason);
    }
}
