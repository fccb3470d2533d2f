//! `journal.jsonl`: recent events, for people. No guarantee rests on it, so it is never synced,
//! and a failure to write it fails nothing.

use std::sync::{Arc, Mutex, OnceLock};

use serde::Serialize;

use super::format::envelope::to_json;
use super::format::layout::{JOURNAL, JOURNAL_OPENING};
use super::lease::workspace::Workspace;
use super::read::classify::inspect;
use super::read::uncached::read_latest;
use super::root::Root;
use crate::Result;
use crate::error::IoContext;
use crate::events::{self, Cause, Event};
use crate::sys::disk::Create;
use crate::sys::sync::lock;

/// Past this size, the older half goes.
pub(super) const MAX_BYTES: u64 = 4 << 20;

pub(crate) struct Journal {
    workspace: Arc<Workspace>,
    state: Mutex<State>,
    /// Why the attempt is ending badly, until that is written.
    failure: OnceLock<String>,
}

#[derive(Default)]
struct State {
    /// The file's length, if the last line is known to be whole.
    len: Option<u64>,
    warned: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    event: &'a str,
    time_ms: u64,
    attempt: &'a str,
    cursor: u64,
    message: &'a str,
    #[serde(flatten)]
    fields: &'a serde_json::Map<String, serde_json::Value>,
}

impl Journal {
    pub(crate) fn new(workspace: Arc<Workspace>) -> Self {
        Self {
            workspace,
            state: Mutex::default(),
            failure: OnceLock::new(),
        }
    }

    /// Keeps the first reason for [`Journal::end`]. It never waits for the disk.
    pub(crate) fn note_failure(&self, reason: &str) {
        self.failure.get_or_init(|| events::shortened(reason));
    }

    /// Says why the attempt failed, if it did.
    pub(crate) fn end(&self, cursor: u64) {
        if let Some(reason) = self.failure.get() {
            let message = format!("the job failed: {reason}");
            self.add(&Event::attempt_ended(cursor, Cause::Error, message));
        }
    }

    /// Adds an event for a process that holds no lease, under a writer's token or else a new one.
    /// A folder that is no root is left as it is: a journal would make it look like a damaged one.
    pub(crate) fn add_from_outside(
        root: &Root,
        attempt: Option<&str>,
        event: &Event,
    ) -> Result<()> {
        if !matches!(inspect(root), Ok(Some(_))) {
            return Ok(());
        }
        let attempt = attempt.map_or_else(|| root.new_token(), |token| Ok(token.into()))?;
        let mut line = line(root, &attempt, event)?;
        // A kill may have cut the last line short.
        if Self::tail(root, 1).is_ok_and(|last| !matches!(last[..], [] | [b'\n'])) {
            line.insert(0, b'\n');
        }
        let path = root.join(JOURNAL);
        (root.disk.write(&path, Create::Append, &line)).at("write", &path)
    }

    /// The last `bytes` of a root's journal, which may begin in the middle of a line.
    pub(crate) fn tail(root: &Root, bytes: u64) -> Result<Vec<u8>> {
        let path = root.join(JOURNAL);
        let read = read_latest(root, &path, |file| {
            let len = file.len()?;
            let mut tail = vec![0; len.min(bytes).min(2 * MAX_BYTES) as usize];
            let from = len - tail.len() as u64;
            file.read_at(&mut tail, from).map(|()| tail)
        });
        Ok(read.at("read", &path)?.unwrap_or_default())
    }

    /// The newest event that `picks` is true of, if one can be read.
    pub(crate) fn last(
        root: &Root,
        picks: impl FnMut(&serde_json::Value) -> bool,
    ) -> Option<serde_json::Value> {
        let journal = Self::tail(root, u64::MAX).ok()?;
        let lines = journal.rsplit(|byte| *byte == b'\n');
        (lines.filter_map(|line| serde_json::from_slice(line).ok())).find(picks)
    }

    /// Sends an event to `tracing`, and adds it to the journal.
    pub(crate) fn record(&self, event: &Event) {
        event.trace();
        self.add(event);
    }

    /// Adds an event to the journal alone.
    pub(crate) fn add(&self, event: &Event) {
        // The journal is the new holder's now.
        if self.workspace.is_lost() {
            return;
        }
        let mut state = lock(&self.state);
        let appended = self.append(event, state.len.take());
        state.len = appended.as_ref().ok().copied();
        if let Err(error) = appended
            && !std::mem::replace(&mut state.warned, true)
        {
            drop(state);
            events::warn(&format!("{error}; the journal will lack events"));
        }
    }

    /// Returns the file's new length.
    fn append(&self, event: &Event, len: Option<u64>) -> Result<u64> {
        let root = &self.workspace.root;
        let path = root.join(JOURNAL);
        let line = line(root, &self.workspace.token, event)?;
        let len = match len {
            Some(len) if len + line.len() as u64 <= MAX_BYTES => len,
            _ => self.trim(line.len() as u64)?,
        };
        (root.disk.write(&path, Create::Append, &line)).at("write", &path)?;
        Ok(len + line.len() as u64)
    }

    /// Drops a line that a kill cut short, and the older half if `room` bytes would not fit.
    fn trim(&self, room: u64) -> Result<u64> {
        let root = &self.workspace.root;
        let path = root.join(JOURNAL);
        // What a cache has of it may lack the last lines that another host added.
        let read = read_latest(root, &path, |file| {
            let len = file.len()?;
            let from = match len + room > MAX_BYTES {
                true => len.saturating_sub(MAX_BYTES / 2),
                false => 0,
            };
            let mut tail = vec![0; (len - from) as usize];
            file.read_at(&mut tail, from).map(|()| (len, from, tail))
        });
        let Some((len, from, tail)) = read.at("read", &path)? else {
            return Ok(0);
        };
        let lines = tail.split_inclusive(|byte| *byte == b'\n');
        let whole = lines
            .skip(usize::from(from > 0))
            .skip_while(|line| from > 0 && !line.starts_with(JOURNAL_OPENING))
            .filter(|l| l.ends_with(b"\n"));
        let kept = whole.collect::<Vec<_>>().concat();
        if kept.len() as u64 != len {
            self.workspace.replace(&path, &kept)?;
        }
        Ok(kept.len() as u64)
    }
}

/// An event as a line of the journal.
fn line(root: &Root, attempt: &str, event: &Event) -> Result<Vec<u8>> {
    let mut line = to_json(&Line {
        event: event.name,
        time_ms: root.host.wall_ms(),
        attempt,
        cursor: event.cursor,
        message: &event.message,
        fields: &event.fields,
    })?;
    line.push(b'\n');
    Ok(line)
}
