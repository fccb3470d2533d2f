//! A rank's boundaries: what the ranks tell one another, and what follows from it on each.
//!
//! No rank begins a commit before it knows what became of the last one on all ranks. So the
//! generation that was last agreed is pinned everywhere before any rank can drop it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Session;
use crate::checkpoint::adapter::Adapter;
use crate::checkpoint::commit::committer::Publisher;
use crate::checkpoint::ranks::group::Ranks;
use crate::events::{self, Event};
use crate::looper::{Boundary, StopReason};
use crate::mirror::Held;
use crate::store::Pinned;
use crate::{Error, Result};

/// All of it but `newest` is the same on every rank after each exchange.
pub(super) struct Together {
    ranks: Ranks,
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
    due: bool,
    stop: Option<StopReason>,
    /// The cursor that is durable in its root. `None` while a commit is in flight.
    committed: Option<usize>,
    /// Whether its commit has failed, and it needs another capture.
    in_doubt: bool,
    /// Whether its mirror has the generation that was last chosen.
    uploaded: bool,
    /// Whether it never will, because the rank's own copy is damaged.
    stuck: bool,
    /// Whether its mirror has all that it should, and whether the wait for that is over.
    settled: bool,
    late: bool,
}

impl Together {
    /// `mirrored` are the generations in this rank's mirror.
    pub(super) fn start(
        mut ranks: Ranks,
        publisher: &Publisher,
        mirrored: Option<Vec<Held>>,
    ) -> Result<Self> {
        let own: Vec<_> = mirrored.iter().flatten().map(Held::id).collect();
        let all = ranks.share("the mirrors", Ok(own.clone()))?;
        let common = own
            .into_iter()
            .find(|id| all.iter().all(|ids| ids.contains(id)));
        let mut together = Self {
            ranks,
            agreed: 0,
            recorded: true,
            newest: None,
            uploading: None,
            mirrored: common.map(|(cursor, _)| cursor),
        };
        // Every rank has verified it, and synced it.
        together.agree(publisher, publisher.handle.stats().committed);
        together.record(publisher);
        together.upload_next(publisher);
        Ok(together)
    }

    pub(super) fn size(&self) -> usize {
        self.ranks.size
    }

    pub(super) fn leave(&mut self, reason: &str) {
        self.ranks.leave(reason);
    }

    fn exchange(
        &mut self,
        publisher: &Publisher,
        place: &str,
        own: Result<Report>,
    ) -> Result<Vec<Report>> {
        let all = self.ranks.share(place, own)?;
        let first = all.first().and_then(|report| report.committed);
        if let Some(cursor) = first.filter(|_| all.iter().all(|r| r.committed == first)) {
            self.agree(publisher, cursor);
        }
        if all.iter().all(|report| report.uploaded) {
            self.upload_next(publisher);
        } else if self.newest.is_some() && all.iter().any(|report| report.stuck) {
            self.uploading = None;
            self.upload_next(publisher);
        }
        Ok(all)
    }

    /// No commit may be in flight, and `cursor` must be the head.
    fn agree(&mut self, publisher: &Publisher, cursor: usize) {
        if cursor <= self.agreed {
            return;
        }
        (self.agreed, self.recorded) = (cursor, false);
        let mut core = publisher.core();
        core.writer.agree_on_head();
        let mirroring = publisher.mirroring.get();
        self.newest = mirroring.and_then(|_| core.writer.pin_head());
        drop(core);
        if let Some((mirroring, newest)) = mirroring.zip(self.newest.as_ref()) {
            mirroring.note(newest.listed);
        }
        publisher.handle.note_agreed(cursor);
        let message = format!("all {} ranks hold {cursor}", self.ranks.size);
        publisher
            .journal
            .record(&Event::new("checkpoint_agreed", cursor as u64, message));
    }

    /// Puts the agreement into `CURRENT`, unless it is there. No commit may be in flight.
    fn record(&mut self, publisher: &Publisher) {
        if !std::mem::replace(&mut self.recorded, true) {
            let recorded = publisher.core().writer.record_agreed();
            if let Err(error) = recorded {
                // The generation is durable all the same, and the next commit records it.
                events::warn(&format!(
                    "{error}; it was only to note that all ranks hold {}",
                    self.agreed
                ));
            }
        }
    }

    /// Every rank has uploaded the generation that was chosen, if one was.
    fn upload_next(&mut self, publisher: &Publisher) {
        let Some(mirroring) = publisher.mirroring.get() else {
            return;
        };
        let (before, done) = (self.mirrored, self.uploading.take());
        self.mirrored = done.as_ref().map(|done| done.listed.cursor).or(before);
        publisher
            .handle
            .note_mirrored(self.mirrored.unwrap_or(0) as usize);
        // The first that all mirrors hold is offered again, only so that their heads say so.
        self.uploading = self.newest.take().or(done.filter(|_| before.is_none()));
        if let Some(next) = &self.uploading {
            mirroring
                .uploader
                .offer(next.clone(), Vec::from_iter(self.mirrored));
        }
    }
}

impl Session {
    pub(super) fn boundary_together(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
        began: Duration,
    ) -> Result<()> {
        let cursor = boundary.cursor();
        let wish = self.arrive(boundary, began).and_then(|due| {
            let landed = self.land(adapter, due);
            self.tolerate(landed)?;
            Ok(Report {
                due,
                stop: boundary.stop(),
                ..Report::default()
            })
        });
        let all = self.exchange(&format!("the boundary after {cursor} steps"), wish)?;
        stop_together(boundary, &all);
        let due = all.iter().any(|report| report.due);
        if due && all.iter().any(|report| report.committed.is_none()) {
            let landed = self.land(adapter, true);
            let landed = self.tolerate(landed).map(|()| Report::default());
            self.exchange(&format!("the commit before {cursor}"), landed)?;
        }
        if let Some(together) = &mut self.together {
            match due {
                true => together.recorded = true,
                false => together.record(&self.pipeline.publisher),
            }
        }

        let saved = self.save(adapter, boundary, due, began);
        let saved = saved.map(|()| Report {
            in_doubt: self.is_in_doubt(boundary),
            stop: boundary.stop(),
            ..Report::default()
        });
        let all = self.exchange(&format!("the commit of {cursor}"), saved)?;
        stop_together(boundary, &all);
        if all.iter().any(|report| report.in_doubt) {
            let landed = self.land(adapter, true);
            let again = self
                .tolerate(landed)
                .and_then(|()| self.capture_again(adapter));
            let again = again.map(|()| Report::default());
            self.exchange(&format!("the failed commit of {cursor}"), again)?;
        }
        self.record_agreed();
        Ok(())
    }

    /// Returns `false` if this rank has a mirror, and it is still behind when the time is up.
    pub(super) fn finish_together(&mut self, durable: Result<()>) -> Result<bool> {
        let (end, place) = (
            self.end_of_wait(),
            format!("the end after {} steps", self.cursor),
        );
        self.exchange(&place, durable.map(|()| Report::default()))?;
        self.record_agreed();
        let mut settled = true;
        while let Some(mirroring) = self.publisher().mirroring.get() {
            let waited = mirroring.wait(&self.config, end);
            settled = matches!(waited, Ok((true, _)))
                && mirroring.uploader.mirrored().unwrap_or(0) == self.cursor as u64;
            let waited = self.refuse_known_damage().and(waited);
            let own = waited.map(|(settled, late)| Report {
                settled,
                late,
                ..Report::default()
            });
            let all = self.exchange(&place, own)?;
            let is_last = self
                .together
                .as_ref()
                .is_some_and(|t| t.uploading.is_none());
            if all.iter().any(|report| report.late)
                || (is_last && all.iter().all(|report| report.settled))
            {
                break;
            }
        }
        self.together
            .iter_mut()
            .for_each(|together| together.ranks.part());
        Ok(settled)
    }

    fn record_agreed(&mut self) {
        if let Some(together) = &mut self.together {
            together.record(&self.pipeline.publisher);
        }
    }

    /// Adds where this rank stands to what it wants, and hears the same from all.
    fn exchange(&mut self, place: &str, wish: Result<Report>) -> Result<Vec<Report>> {
        let publisher = &*self.pipeline.publisher;
        let own = wish.and_then(|wish| {
            self.check_mirror()?;
            let is_idle = !self.pipeline.is_in_flight();
            Ok(Report {
                committed: is_idle.then(|| publisher.handle.stats().committed),
                uploaded: (publisher.mirroring.get()).is_some_and(|m| m.uploader.has_caught_up()),
                stuck: (publisher.mirroring.get()).is_some_and(|m| m.uploader.is_stuck()),
                ..wish
            })
        });
        let together = self
            .together
            .as_mut()
            .ok_or_else(|| Error::invalid("there is no group"))?;
        together.exchange(publisher, place, own)
    }
}

/// With the reason of the lowest rank that has one, so that all report the same.
fn stop_together(boundary: &mut Boundary, all: &[Report]) {
    if let Some(reason) = all.iter().find_map(|report| report.stop) {
        boundary.stop_with(reason);
    }
}
