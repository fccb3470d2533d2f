//! What a capture means for the artifacts that still wait for a commit.
//!
//! A job that leaves a waiting artifact out of a complete capture has either removed it, or gave it
//! away and has no handle to list it by. A second capture with no step in between tells the two
//! apart: the job has kept what it lists again.

use crate::events;
use crate::store::{Changes, Origin, Put, Table};

/// Whether this is the handle that the job got for this name from the last commit.
fn is_carried(durable: &Table, name: &str, put: &Put) -> bool {
    let entry = durable.get(name);
    entry.is_some_and(|entry| put.source.handle() == Some(entry.at))
}

/// Adds a capture's changes to those that wait. `keeps_all` says that the job is known to hold on
/// to every artifact that it has no handle to.
pub(crate) fn add_capture(
    waiting: &mut Changes,
    mut captured: Changes,
    durable: &Table,
    keeps_all: bool,
) {
    for (name, put) in &mut captured.puts {
        put.origin = match captured.complete && (keeps_all || is_carried(durable, name, put)) {
            true => Origin::Retained,
            false => Origin::Captured,
        };
    }
    if captured.complete {
        let mut in_doubt = Vec::new();
        waiting.puts.retain(|name, put| {
            // A handle from before the waiting bytes says no more about them than silence does.
            let listed = captured.puts.get(name);
            if listed.is_some_and(|listed| !is_carried(durable, name, listed)) {
                return true;
            }
            if put.origin == Origin::Retained {
                return listed.is_some();
            }
            captured.puts.shift_remove(name);
            in_doubt.extend((put.origin == Origin::Captured).then(|| format!("{name:?}")));
            true
        });
        if !in_doubt.is_empty() {
            events::warn(&format!(
                "these artifacts of a failed commit are stored although the next capture lacks \
                 them, since the job had no handles to them: {}",
                events::list(&in_doubt)
            ));
        }
    }
    waiting.extend(captured);
}

/// Whether it is unknown if the job has kept some of what waits.
pub(crate) fn is_in_doubt(waiting: &Changes) -> bool {
    waiting.complete
        && waiting
            .puts
            .values()
            .any(|put| put.origin == Origin::Captured)
}

/// Learns from a capture that repeats the one whose commit has just ended.
pub(crate) fn add_repeat(waiting: &mut Changes, mut again: Changes, durable: &Table) {
    again
        .puts
        .retain(|name, listed| match waiting.puts.get_mut(name) {
            Some(put) => {
                if put.origin == Origin::Captured && !is_carried(durable, name, listed) {
                    put.origin = Origin::Retained;
                }
                false
            }
            None => !(again.complete && durable.contains_key(name)),
        });
    again.complete = false;
    waiting.extend(again);
}

/// What a job gave away in two trial captures. What it gave both times it will give again.
pub(crate) fn given_away(mut first: Changes, mut second: Changes) -> Changes {
    first.puts.retain(|name, put| {
        // New bytes that an old handle follows were given only once.
        let again = second.puts.swap_remove(name);
        again.is_none_or(|again| again.source.handle().is_some() && put.source.handle().is_none())
    });
    first.removed.retain(|name| !second.removed.remove(name));
    first.complete &= !std::mem::take(&mut second.complete);
    first.extend(second);
    first
}
