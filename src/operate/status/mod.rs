//! Where a run stands.

mod flags;
mod ranks;
mod recent;
mod report;

use std::path::Path;
use std::time::Duration;

use self::flags::Evidence;
use self::ranks::of_group;
use self::recent::Recent;
pub use self::report::{
    Ending, FailedCommits, Flag, Holder, Mirrored, RankStatus, RetainedGeneration, State, Status,
};
use super::log::JOURNAL_BYTES;
use super::supervisor_records::Restarter;
use super::{read_manifests, root_at};
use crate::checkpoint::job::Notes;
use crate::monitor::Pulse;
use crate::store::{History, Journal, Manifest, Root, Sighting, SignOfLife, Writers, size_on_disk};
use crate::{Error, Result, StopReason};

/// Describes a root from `CURRENT`, one manifest and the end of the journal.
///
/// # Errors
///
/// [`Error::Corrupt`] if `CURRENT` is damaged, and [those of any root](crate::operate#errors). A
/// damaged manifest only sets [`Status::damaged`].
pub fn status(root: impl AsRef<Path>) -> Result<Status> {
    WriterCheck::settled(root.as_ref())?.status(Detail {
        size: true,
        stall_after: None,
    })
}

type OnJournal<'a> = &'a mut dyn FnMut(&Root, &[u8]);

/// How much a status tells, and by which limit.
#[derive(Clone, Copy, Default)]
pub(super) struct Detail {
    /// Whether to measure the root, which lists its objects.
    pub(super) size: bool,
    /// Takes the place of the job's own limit.
    pub(super) stall_after: Option<Duration>,
}

/// The writers of a root, or of its ranks. They are looked at before all else: a run that ends in
/// between has then published all that it ever will.
pub(super) struct WriterCheck {
    is_group: bool,
    roots: Vec<(usize, Root)>,
    sightings: Vec<Sighting>,
}

impl WriterCheck {
    pub(super) fn at(root: Root) -> Result<Self> {
        let ranks = super::group::ranks_in_use(&root)?;
        let is_group = !ranks.is_empty();
        let roots = if is_group { ranks } else { vec![(0, root)] };
        let sightings = roots.iter().map(|(_, root)| Sighting::of(root));
        Ok(Self {
            is_group,
            sightings: sightings.collect::<Result<_>>()?,
            roots,
        })
    }

    /// Looks at the writers, and waits until none is in doubt.
    pub(super) fn settled(root: &Path) -> Result<Self> {
        let mut check = Self::at(root_at(root)?)?;
        check.confirm(SignOfLife::Lease)?;
        Ok(check)
    }

    /// Waits for the writers that may or may not be dead, and returns whether any was not.
    pub(super) fn confirm(&mut self, patience: SignOfLife) -> Result<bool> {
        let mut changed = false;
        for ((_, root), sighting) in self.roots.iter().zip(&mut self.sightings) {
            changed |= sighting.confirm(root, patience)?;
        }
        Ok(changed)
    }

    pub(super) fn status(&self, detail: Detail) -> Result<Status> {
        self.status_and_journals(detail, &mut |_, _| {})
    }

    /// Gives the status, and shows `on_journal` the end of each journal that it is made from.
    pub(super) fn status_and_journals(
        &self,
        detail: Detail,
        on_journal: OnJournal,
    ) -> Result<Status> {
        let mut ranks = Vec::new();
        for ((rank, root), sighting) in self.roots.iter().zip(&self.sightings) {
            let (rank, status) = (
                *rank,
                of_root(root, &sighting.writers(), detail, on_journal)?,
            );
            if !self.is_group {
                return Ok(status);
            }
            ranks.push(RankStatus { rank, status });
        }
        of_group(&self.roots, ranks)
    }
}

fn of_root(
    root: &Root,
    writers: &Writers,
    detail: Detail,
    on_journal: OnJournal,
) -> Result<Status> {
    let Writers { live, died } = writers;
    let (cursors, head, damaged) = read_manifests(root, newest_manifest)?;
    let notes = head.as_ref().and_then(Notes::of);
    let journal = Journal::tail(root, JOURNAL_BYTES)?;
    on_journal(root, &journal);
    let recent = Recent::of(&journal);
    let pulse = pulse(root)?;

    let cursor = head.as_ref().map_or(0, |manifest| manifest.cursor as usize);
    let steps = notes.as_ref().map(|notes| notes.steps).or(recent.steps());
    // The manifest knows nothing of the attempts after it, which committed nothing.
    let stop = match recent.last() {
        Some(event) => event.stop_reason(),
        None => notes.as_ref().and_then(|notes| notes.stop),
    };
    let stop = stop.filter(|_| !died && live.is_none() && !recent.has_false_start());
    let (size_bytes, size_is_estimate) = match detail.size {
        true => size_on_disk(root)?,
        false => (0, true),
    };
    let state = match () {
        () if live.is_some() => State::Running,
        () if cursors.is_empty() => State::Empty,
        () if stop.is_some() => State::Stopped,
        () if head.is_some() && steps == Some(cursor) => State::Finished,
        () => State::Interrupted,
    };
    let left = steps.map(|steps| steps.saturating_sub(cursor) as f64);
    let asked_to_stop = recent.is_asked_to_stop(&root.attempts()?);
    let last_ending = recent.ending(live.is_some());
    let evidence = Evidence {
        recent: &recent,
        writers,
        pulse: pulse.as_ref(),
        now_ms: root.host.wall_ms(),
    };
    let mut status = Status {
        state,
        stop_reason: match state {
            State::Running | State::Finished => None,
            _ => asked_to_stop.then_some(StopReason::Operator).or(stop),
        },
        cursor,
        steps,
        generations: cursors
            .iter()
            .rev()
            .map(|&c| RetainedGeneration { cursor: c as usize })
            .collect(),
        holder: live.as_ref().map(Holder::of),
        last_commit_age_s: head.map(|m| evidence.now_ms.saturating_sub(m.time_ms) as f64 / 1000.0),
        time_left_s: left.zip(recent.pace()).map(|(steps, pace)| steps * pace),
        size_bytes,
        size_is_estimate,
        damaged,
        last_error: recent.last_error(),
        gave_up: recent.gave_up().filter(|_| live.is_none()),
        failed_commits: recent.failed_commits(),
        quiet_s: evidence.quiet_s(),
        flags: Vec::new(),
        attempts_since_commit: recent.attempts_since_commit(),
        asked_to_stop,
        restarter: match state {
            State::Running => None,
            State::Finished if !died && last_ending.is_none() => None,
            _ => Restarter::of(root, recent.began_ms()),
        },
        last_ending,
        last_seen: (pulse.as_ref().map(|pulse| pulse.last_seen.clone())).or(recent.last_seen()),
        mirror: recent.mirror(),
        world_size: notes.and_then(|notes| notes.world_size),
        ranks: Vec::new(),
    };
    status.flags = evidence.flags(&status, detail.stall_after);
    Ok(status)
}

/// The newest pulse that a writer has, or has left.
pub(super) fn pulse(root: &Root) -> Result<Option<Pulse>> {
    let attempts = root.attempts()?;
    let pulses = attempts
        .iter()
        .filter_map(|attempt| Pulse::read(root, attempt));
    Ok(pulses.max_by_key(|pulse| pulse.last_seen.time_ms))
}

/// The listed cursors, the newest manifest that is whole, and whether a newer one is not.
fn newest_manifest(history: &History) -> Result<(Vec<u64>, Option<Manifest>, bool)> {
    let (cursors, mut damaged) = (history.cursors(), false);
    for &cursor in cursors.iter().rev() {
        match history.manifest(cursor) {
            Ok(manifest) => return Ok((cursors, Some(manifest), damaged)),
            Err(Error::Corrupt { .. }) if !history.is_stale()? => damaged = true,
            Err(error) => return Err(error),
        }
    }
    Ok((cursors, None, damaged))
}
