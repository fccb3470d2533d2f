//! Keeping the artifacts of a failed commit for the next one.
//!
//! A job that leaves a waiting artifact out of a complete capture has either removed it, or gave it
//! away and has no handle to list it by. A second capture with no step in between tells the two
//! apart: the job has kept what it lists again.

use crate::store::{Changes, Origin, Put, Root, Source, Table, Writer, artifact_file};
use crate::sys::stream;
use crate::{Result, events};

/// Whether this is the handle that the job got for this name from the last commit.
fn is_carried(durable: &Table, name: &str, put: &Put) -> bool {
    let both = durable.get(name).zip(put.source.handle());
    both.is_some_and(|(entry, handle)| handle.content == entry.at.content)
}

/// Adds a capture's changes to those that wait. `keeps_all` says that the job is known to hold on
/// to every artifact that it has no handle to.
pub(super) fn add_capture(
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
        waiting.puts.retain_with_order(|name, put| {
            // A handle from before the waiting bytes says no more about them than silence does.
            let listed = captured.puts.get(name);
            if listed.is_some_and(|listed| !is_carried(durable, name, listed)) {
                return true;
            }
            if put.origin == Origin::Retained {
                return listed.is_some();
            }
            captured.puts.remove(name);
            in_doubt.extend((put.origin == Origin::Captured).then(|| format!("{name:?}")));
            true
        });
        if !in_doubt.is_empty() {
            events::warn(&format!(
                "a commit failed, and the job did not list its artifacts again; they are stored \
                 all the same, so remove any that you meant to drop: {}",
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
pub(super) fn add_repeat(waiting: &mut Changes, mut again: Changes, durable: &Table) {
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
pub(super) fn given_away(mut first: Changes, mut second: Changes) -> Changes {
    first.puts.retain(|name, put| {
        // New bytes that an old handle follows were given only once.
        let again = second.puts.remove(name);
        again.is_none_or(|again| again.source.handle().is_some() && put.source.handle().is_none())
    });
    first.removed.retain(|name| !second.removed.remove(name));
    first.complete &= !std::mem::take(&mut second.complete);
    first.extend(second);
    first
}

/// After a failure, makes `changes` safe from a caller that goes on. What fits the budget is
/// copied into memory. Of the rest the digest is noted, so that a later commit stores those very
/// bytes or fails.
pub(super) fn secure(changes: &mut Changes, budget: usize, may_move: bool, writer: &Writer) {
    let owned = changes.sources_mut().map(|source| match source {
        Source::Owned(blob) => blob.len(),
        _ => 0,
    });
    let (mut room, root) = (budget.saturating_sub(owned.sum()), writer.root());
    // What has a digest may have changed since, so it must not be copied now.
    for put in changes.puts_mut().filter(|put| put.expect.is_none()) {
        let copied = match &put.source {
            source if let Some(memory) = source.borrowed_memory().filter(|m| m.len() <= room) => {
                let bytes = stream::copy(memory, &|| root.check_abort());
                (bytes.map(|bytes| put.source = Source::Owned(bytes.into()))).is_ok()
            }
            Source::File {
                path,
                frozen: false,
                expect: None,
            } => {
                let bytes = artifact_file::read(writer.root(), path, room);
                bytes
                    .map(|bytes| put.source = Source::Owned(bytes.into()))
                    .is_some()
            }
            _ => false,
        };
        match &put.source {
            Source::Owned(blob) if copied => room -= blob.len(),
            Source::Borrowed(blob) if !may_move => put.expect = blob.digest(writer.root()).ok(),
            Source::Borrowed(_) | Source::Streamed(_) => {
                let why = "its commit failed, and it is above the staging budget, so no copy was kept; \
                     save the artifact again";
                put.source = Source::Refused(why.into());
            }
            _ => {}
        }
    }
    for source in changes.sources_mut() {
        // The caller may use the path again.
        if let Source::File {
            path,
            frozen: false,
            expect: expect @ None,
        } = source
        {
            match artifact_file::digest(writer.root(), writer.hashers(), path) {
                Ok(digest) => *expect = Some(digest),
                Err(error) => {
                    *source = Source::Refused(format!("{error}; save the artifact again"))
                }
            }
        }
    }
}

/// Refuses the memory that has changed since [`secure`] noted its digest.
pub(super) fn refuse_changed(changes: &mut Changes, root: &Root) -> Result<()> {
    for put in changes.puts_mut() {
        if let (Some(digest), Source::Borrowed(blob)) = (put.expect, &put.source)
            && digest != blob.digest(root)?
        {
            put.source = Source::Refused(
                "it changed after its commit failed; save the artifact again".into(),
            );
        }
        put.expect = None;
    }
    Ok(())
}
