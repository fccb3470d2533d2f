//! One status for a group, from those of its ranks.

use super::report::{Flag, Mirrored, RankStatus, RetainedGeneration, State, Status};
use crate::operate::group::{Shared, shared_while};
use crate::store::Root;
use crate::{Result, StopReason};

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
