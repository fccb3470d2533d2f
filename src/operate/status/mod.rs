//! Where a run stands.

mod flags;
mod recent;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use self::flags::Signs;
pub use self::flags::{Ending, FailedCommits, Flag};
use self::recent::Recent;
use super::group::of_group;
use super::supervise::Restarter;
use super::{read_manifests, root_at};
use crate::checkpoint::job::Notes;
use crate::monitor::{LastSeen, Pulse};
use crate::store::{History, Manifest, Patience, Root, Sighting, Writers};
use crate::{Error, Result, StopReason};

/// Enough of the journal for the last few hundred commits.
pub(super) const JOURNAL_BYTES: u64 = 256 << 10;

/// What became of a root's last run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Nothing is committed, and nothing is running.
    Empty,
    /// A live process holds the root.
    Running,
    /// It stopped on request, perhaps after its last step and before its export.
    Stopped,
    /// It was killed, failed or was rewound, and steps are left.
    Interrupted,
    /// Every step is durable.
    Finished,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The process that holds a root.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// Its pid on its own host.
    pub pid: u32,
    /// That host's name.
    pub host: String,
}

/// A generation that `CURRENT` lists.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RetainedGeneration {
    /// How many steps it has finished.
    pub cursor: usize,
}

/// How far a root's mirror is, as the last run, push or pull saw it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Mirrored {
    /// Where it is.
    pub url: String,
    /// How many steps it holds.
    pub cursor: usize,
}

/// One rank of a group.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its number.
    pub rank: usize,
    /// Its own root.
    #[serde(flatten)]
    pub status: Status,
}

/// What [`status`] found. For a group, the cursor and the generations are those that all the ranks
/// which are there hold from one attempt.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// What became of the last run.
    pub state: State,
    /// Why it stopped. It is `Operator` whenever one had asked, however the run then ended.
    pub stop_reason: Option<StopReason>,
    /// How many steps are durable.
    pub cursor: usize,
    /// The length of the plan, if it is known yet.
    pub steps: Option<usize>,
    /// Newest first.
    pub generations: Vec<RetainedGeneration>,
    /// Who is running.
    pub holder: Option<Holder>,
    /// The seconds since the newest generation was written.
    pub last_commit_age_s: Option<f64>,
    /// The seconds that the steps after the cursor take, at the pace of the latest ones.
    pub time_left_s: Option<f64>,
    /// What the root takes on the disk.
    pub size_bytes: u64,
    /// Whether that comes from a sample, because the root has very many files.
    pub size_is_estimate: bool,
    /// Whether the newest manifest is damaged, or the ranks have lost what they agreed on. Only
    /// [`verify`](super::verify) looks further.
    pub damaged: bool,
    /// Why the last attempt failed, if it said.
    pub last_error: Option<String>,
    /// Why the last attempt ended, if that was badly and is on record. While the job runs, it is
    /// the latest attempt before this one that did.
    pub last_ending: Option<Ending>,
    /// Why the supervisor gave the job up, if nothing has been started since.
    pub gave_up: Option<String>,
    /// The commits that the last attempt has failed to make since it last made one.
    pub failed_commits: Option<FailedCommits>,
    /// The seconds since a running job advanced, while it is inside a step.
    pub quiet_s: Option<f64>,
    /// What needs a person.
    pub flags: Vec<Flag>,
    /// How many attempts have begun since the last commit.
    #[serde(skip)]
    pub(crate) attempts_since_commit: usize,
    /// Whether an operator has asked the last attempt to stop.
    #[serde(skip)]
    pub(crate) asked_to_stop: bool,
    /// What will go on with a job that has ended before it was done.
    #[serde(skip)]
    pub(crate) restarter: Option<Restarter>,
    /// What the run is doing, or was when it was killed or failed.
    pub last_seen: Option<LastSeen>,
    /// The mirror, if one was used lately. For a group, the cursor is the lowest of its ranks'.
    pub mirror: Option<Mirrored>,
    /// How many ranks the job has, if it is a group that has committed.
    pub world_size: Option<usize>,
    /// The ranks that are in this folder, if it is a group's.
    pub ranks: Vec<RankStatus>,
}

/// Describes a root from `CURRENT`, one manifest and the end of the journal.
pub fn status(root: impl AsRef<Path>) -> Result<Status> {
    let mut look = Look::at(root_at(root.as_ref())?)?;
    look.confirm(Patience::Lease)?;
    look.status(Reading {
        size: true,
        stall_after: None,
    })
}

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// Whether to measure the root, which lists its objects.
    pub(super) size: bool,
    /// Takes the place of the job's own limit.
    pub(super) stall_after: Option<Duration>,
}

/// The writers of a root, or of its ranks. They are looked at before all else: a run that ends in
/// between has then published all that it ever will.
pub(super) struct Look {
    is_group: bool,
    roots: Vec<(usize, Root)>,
    sightings: Vec<Sighting>,
}

impl Look {
    pub(super) fn at(root: Root) -> Result<Self> {
        let ranks = root.ranks()?;
        let is_group = !ranks.is_empty();
        let roots = if is_group { ranks } else { vec![(0, root)] };
        let sightings = roots.iter().map(|(_, root)| root.sight_writers());
        Ok(Self {
            is_group,
            sightings: sightings.collect::<Result<_>>()?,
            roots,
        })
    }

    /// Waits for the writers that may or may not be dead, and returns whether any was not.
    pub(super) fn confirm(&mut self, patience: Patience) -> Result<bool> {
        let mut changed = false;
        for ((_, root), sighting) in self.roots.iter().zip(&mut self.sightings) {
            changed |= sighting.confirm(root, patience)?;
        }
        Ok(changed)
    }

    pub(super) fn status(&self, reading: Reading) -> Result<Status> {
        let mut ranks = Vec::new();
        for ((rank, root), sighting) in self.roots.iter().zip(&self.sightings) {
            let (rank, status) = (*rank, of_root(root, &sighting.writers(), reading)?);
            if !self.is_group {
                return Ok(status);
            }
            ranks.push(RankStatus { rank, status });
        }
        of_group(&self.roots, ranks)
    }
}

fn of_root(root: &Root, writers: &Writers, reading: Reading) -> Result<Status> {
    let Writers { live, died } = writers;
    let (cursors, head, damaged) = read_manifests(root, newest_manifest)?;
    let notes = head.as_ref().and_then(Notes::of);
    let recent = Recent::read(root)?;
    let pulse = pulse(root)?;

    let cursor = head.as_ref().map_or(0, |manifest| manifest.cursor as usize);
    let steps = notes.as_ref().map(|notes| notes.steps).or(recent.steps());
    // The manifest knows nothing of the attempts after it, which committed nothing.
    let stop = match recent.last() {
        Some(event) => event.stop_reason(),
        None => notes.as_ref().and_then(|notes| notes.stop),
    };
    let stop = stop.filter(|_| !died && live.is_none() && !recent.has_false_start());
    let (size_bytes, size_is_estimate) = match reading.size {
        true => root.size()?,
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
    let signs = Signs {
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
        last_commit_age_s: head.map(|m| signs.now_ms.saturating_sub(m.time_ms) as f64 / 1000.0),
        time_left_s: left.zip(recent.pace()).map(|(steps, pace)| steps * pace),
        size_bytes,
        size_is_estimate,
        damaged,
        last_error: recent.last_error(),
        gave_up: recent.gave_up().filter(|_| live.is_none()),
        failed_commits: recent.failed_commits(),
        quiet_s: signs.quiet_s(),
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
    status.flags = signs.flags(&status, reading.stall_after);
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

impl Holder {
    pub(super) fn of(holder: &crate::store::Holder) -> Self {
        Self {
            pid: holder.process.pid,
            host: holder.process.host.clone(),
        }
    }
}
