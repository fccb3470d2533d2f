//! Reading the roots of a group's ranks as one.

use super::status::{Flag, Mirrored, RankStatus, RetainedGeneration, State, Status};
use super::{TRIES, read_manifests};
use crate::checkpoint::job::Notes;
use crate::store::{History, Root};
use crate::{Error, Result, StopReason};

/// What the ranks that are there have in common, by their manifests.
pub(super) struct Shared {
    /// The cursors that all of them hold from one attempt, newest first.
    pub(super) cursors: Vec<usize>,
    /// Whether any records a generation that all ranks held.
    pub(super) agreed: bool,
    /// How many ranks the job has, once one has committed.
    pub(super) world_size: Option<usize>,
}

/// One rank's generations with their attempts, newest first.
struct Listing {
    ids: Vec<(u64, String)>,
    agreed: bool,
    world_size: Option<usize>,
}

pub(super) fn shared(ranks: &[(usize, Root)]) -> Result<Shared> {
    let is_live = |(_, root): &(_, Root)| root.writers().is_ok_and(|w| w.live.is_some());
    shared_while(ranks, || ranks.iter().any(is_live))
}

fn shared_while(ranks: &[(usize, Root)], is_live: impl Fn() -> bool) -> Result<Shared> {
    // The ranks are read in turn, so live ones may have moved on in between.
    for _ in 0..TRIES {
        let shared = read_once(ranks)?;
        if !shared.agreed || !shared.cursors.is_empty() || !is_live() {
            return Ok(shared);
        }
    }
    read_once(ranks)
}

fn read_once(ranks: &[(usize, Root)]) -> Result<Shared> {
    let mut listings = Vec::new();
    for (_, root) in ranks {
        listings.push(match read_manifests(root, listing) {
            // With no `CURRENT`, a resume is refused whatever the others record.
            Err(Error::Corrupt { .. }) => Listing {
                ids: Vec::new(),
                agreed: true,
                world_size: None,
            },
            other => other?,
        });
    }
    let first = listings.iter().take(1).flat_map(|listing| &listing.ids);
    let common = first.filter(|id| listings.iter().all(|listing| listing.ids.contains(id)));
    Ok(Shared {
        cursors: common.map(|(cursor, _)| *cursor as usize).collect(),
        agreed: listings.iter().any(|listing| listing.agreed),
        world_size: listings.iter().find_map(|listing| listing.world_size),
    })
}

fn listing(history: &History) -> Result<Listing> {
    let (mut ids, mut world_size) = (Vec::new(), None);
    for cursor in history.cursors().into_iter().rev() {
        match history.manifest(cursor) {
            Ok(manifest) => {
                world_size = world_size.or_else(|| Notes::of(&manifest)?.world_size);
                ids.push((cursor, manifest.attempt));
            }
            Err(Error::Corrupt { .. }) if !history.is_stale()? => {}
            Err(error) => return Err(error),
        }
    }
    let agreed = history.has_agreed();
    Ok(Listing {
        ids,
        agreed,
        world_size,
    })
}

pub(super) fn of_group(roots: &[(usize, Root)], ranks: Vec<RankStatus>) -> Result<Status> {
    let each = || ranks.iter().map(|rank| &rank.status);
    let is_running = each().any(|rank| rank.state == State::Running);
    let Shared {
        cursors,
        agreed,
        world_size,
    } = shared_while(roots, || is_running)?;
    let cursor = cursors.first().copied().unwrap_or(0);
    let all_are = |state| each().all(|rank| rank.state == state && rank.cursor == cursor);
    let state = match () {
        () if is_running => State::Running,
        () if cursors.is_empty() && !agreed => State::Empty,
        () if all_are(State::Finished) => State::Finished,
        // A launcher may kill the other ranks as soon as one has exited, and then all were durable.
        () if each().any(|rank| rank.state == State::Stopped && rank.cursor == cursor) => {
            State::Stopped
        }
        () => State::Interrupted,
    };
    let longest = |time: fn(&Status) -> Option<f64>| each().filter_map(time).reduce(f64::max);
    let mirror = each()
        .find_map(|rank| rank.mirror.as_ref())
        .map(|first| Mirrored {
            url: first
                .url
                .rsplit_once('/')
                .map_or(&*first.url, |(url, _)| url)
                .into(),
            cursor: each()
                .map(|rank| rank.mirror.as_ref().map_or(0, |m| m.cursor))
                .min()
                .unwrap_or(0),
        });
    let is_asked = |reason: &StopReason| state == State::Stopped || *reason == StopReason::Operator;
    let stop_reason = match state {
        State::Running | State::Finished => None,
        _ => each().filter_map(|rank| rank.stop_reason).find(is_asked),
    };
    // The ranks of a live run are read at different moments.
    let damaged = each().any(|rank| rank.damaged) || (agreed && cursors.is_empty() && !is_running);
    let is_raised = |flag: &Flag| match flag {
        Flag::Damaged => damaged,
        Flag::Dead if stop_reason.is_some() => false,
        flag => each().any(|rank| rank.flags.contains(flag)),
    };
    // One rank's failure ends the others, so the first tells the cause.
    let endings = each().filter_map(|rank| rank.last_ending.clone());
    Ok(Status {
        state,
        stop_reason,
        cursor,
        steps: each().find_map(|rank| rank.steps),
        generations: cursors
            .iter()
            .map(|&cursor| RetainedGeneration { cursor })
            .collect(),
        holder: each().find_map(|rank| rank.holder.clone()),
        last_commit_age_s: longest(|rank| rank.last_commit_age_s),
        time_left_s: longest(|rank| rank.time_left_s),
        size_bytes: each().map(|rank| rank.size_bytes).sum(),
        size_is_estimate: each().any(|rank| rank.size_is_estimate),
        damaged,
        last_error: each().find_map(|rank| rank.last_error.clone()),
        last_ending: endings.min_by_key(|ending| ending.time_ms),
        gave_up: each().find_map(|rank| rank.gave_up.clone().filter(|_| !is_running)),
        failed_commits: each().find_map(|rank| rank.failed_commits.clone()),
        quiet_s: longest(|rank| rank.quiet_s),
        flags: Flag::ALL.into_iter().filter(is_raised).collect(),
        attempts_since_commit: each().map(|r| r.attempts_since_commit).min().unwrap_or(0),
        asked_to_stop: each().any(|rank| rank.asked_to_stop),
        restarter: each().find_map(|rank| rank.restarter),
        last_seen: each().find_map(|rank| rank.last_seen.clone()),
        mirror,
        world_size,
        ranks,
    })
}
