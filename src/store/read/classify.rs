//! The first look at a folder, which changes nothing: is it ours, new, damaged or another tool's?

use std::path::Path;

use serde::de::IgnoredAny;

use super::uncached::{STALE_PAUSE, STALE_TRIES, look_twice, read_latest};
use crate::error::IoContext;
use crate::store::format::current::Current;
use crate::store::format::digest::Digest;
use crate::store::format::envelope;
use crate::store::format::layout::{
    CURRENT, JOURNAL, JOURNAL_OPENING, LOCK, OBJECTS, SCRATCH, WORK, is_token,
};
use crate::store::format::version::Unreadable;
use crate::store::lease::workspace::Workspace;
use crate::store::root::Root;
use crate::sys::disk::{FileReader, Kind, Stat, optional, unless_vanished};
use crate::{Damage, Result};

/// Room for every step of the longest plan to be retained.
const MAX_BYTES: u64 = 160 << 20;
/// Room for thousands of generations.
const FIRST_READ: u64 = 1 << 20;

/// Returns the root's `CURRENT`, or `None` if a new root can be made here.
pub(crate) fn inspect(root: &Root) -> Result<Option<Current>> {
    inspect_through(root, &root.join(CURRENT))
}

/// Like [`inspect`], for a writer behind the fence, which must never take an older `CURRENT` from a cache.
pub(crate) fn inspect_as_writer(workspace: &Workspace) -> Result<Option<Current>> {
    let root = &workspace.root;
    let Some(link) = workspace.link_current()? else {
        return inspect(root);
    };
    let current = inspect_through(root, &link);
    // What cannot be removed now goes with the folder.
    let _ = root.disk.remove_file(&link);
    current
}

/// Like [`inspect`], for a reader that found damage under `before`, and takes it for real if that is
/// still current. GlusterFS can show an object's removal before the `CURRENT` that dropped it, even
/// after a revalidation, so a shared file system gets time to catch up.
pub(super) fn inspect_after_damage(root: &Root, before: &Current) -> Result<Option<Current>> {
    for _ in 1..STALE_TRIES {
        let now = inspect(root)?;
        if now.as_ref() != Some(before) || !root.disk.is_shared(&root.path) {
            return Ok(now);
        }
        root.host.sleep(STALE_PAUSE);
    }
    inspect(root)
}

/// Whether the root lists a generation.
pub(crate) fn has_generations(root: &Root) -> Result<bool> {
    Ok(inspect(root)?.is_some_and(|current| !current.generations.is_empty()))
}

fn inspect_through(root: &Root, current: &Path) -> Result<Option<Current>> {
    match (look_twice(root, &root.path, |path| root.disk.stat(path)))
        .at("open the root", &root.path)?
    {
        None => return Ok(None),
        Some(stat) if stat.kind != Kind::Dir => return Err(root.foreign("it is a file")),
        Some(_) => check_kinds(root)?,
    }
    if let Some(current) = read_current(root, current)? {
        return Ok(Some(current));
    }
    let traces = traces(root)?;
    // A writer may have made the root while we looked. It publishes `CURRENT` before it leaves
    // any trace, so a second read tells that from a lost `CURRENT`.
    if let Some(current) = read_current(root, &root.join(CURRENT))? {
        return Ok(Some(current));
    }
    match traces {
        Traces {
            foreign: Some(name),
            ours: false,
        } => Err(root.foreign(format!("it holds {name}, which stepkeep did not make"))),
        Traces { ours: true, .. } => {
            let problem = "is missing, though the folder holds a run's objects or journal";
            Err(root.corrupt(vec![Damage::new(CURRENT, problem)]))
        }
        _ => Ok(None),
    }
}

fn stat(root: &Root, name: &str) -> Result<Option<Stat>> {
    let path = root.join(name);
    unless_vanished(root.disk.stat(&path)).at("look at", &path)
}

fn check_kinds(root: &Root) -> Result<()> {
    let files = [CURRENT, LOCK, JOURNAL].map(|name| (name, Kind::File, "a file"));
    let folders = [OBJECTS, WORK, SCRATCH].map(|name| (name, Kind::Dir, "a folder"));
    for (name, kind, wanted) in files.into_iter().chain(folders) {
        if stat(root, name)?.is_some_and(|stat| stat.kind != kind) {
            return Err(root.foreign(format!("its {name} is not {wanted}")));
        }
    }
    Ok(())
}

fn read_current(root: &Root, path: &Path) -> Result<Option<Current>> {
    let mut before = None;
    let (bytes, why) = loop {
        let Some(bytes) = read_current_bytes(root, path)? else {
            return Ok(None);
        };
        // A cache can cut a new file to the old one's size. Damage reads the same way twice.
        match (Current::decode(&bytes), Some(Digest::of(&bytes))) {
            (Ok(current), _) => return Ok(Some(current)),
            (Err(why), again) if again == before => break (bytes, why),
            (Err(_), first) => before = first,
        }
    };
    // Either way it is refused. The guess only picks the message.
    let ours = matches!(why, Unreadable::Newer(_))
        || envelope::seems_ours(&bytes)
        || journal_is_ours(root)? == Some(true);
    Err(match ours {
        true => root.unreadable(CURRENT, why),
        false => root.foreign(format!("its {CURRENT} was written by another tool")),
    })
}

/// The bytes of a root's `CURRENT` under the name `path`, if it has one.
fn read_current_bytes(root: &Root, path: &Path) -> Result<Option<Vec<u8>>> {
    let read = |file: &dyn FileReader| {
        let mut limit = FIRST_READ;
        loop {
            let bytes = file.prefix(limit)?;
            // More is read only while it is JSON so far: garbage at the end costs no memory.
            let goes_on = bytes.len() as u64 == limit
                && serde_json::from_slice::<IgnoredAny>(&bytes).is_err_and(|e| e.is_eof());
            if !goes_on || limit == MAX_BYTES {
                return Ok(bytes);
            }
            limit = MAX_BYTES.min(limit * 4);
        }
    };
    read_latest(root, path, read).at("read", &root.join(CURRENT))
}

/// What a folder without `CURRENT` holds under our names.
#[derive(Default)]
struct Traces {
    /// Something that only follows a first `CURRENT`.
    ours: bool,
    foreign: Option<String>,
}

fn traces(root: &Root) -> Result<Traces> {
    let mut traces = Traces::default();
    for folder in [OBJECTS, WORK, SCRATCH] {
        let path = root.join(folder);
        let entries = optional(root.disk.list(&path)).at("list", &path)?;
        for (name, _) in entries.into_iter().flatten() {
            let name = name.to_string_lossy();
            if folder == OBJECTS && Digest::from_name(&name).is_some() {
                traces.ours = true;
            } else if folder == OBJECTS || !is_token(&name) {
                traces.foreign = Some(format!("{folder}/{}", name.escape_debug()));
            }
        }
    }
    if stat(root, LOCK)?.is_some_and(|stat| stat.len > 0) {
        traces.foreign = Some(format!("a {LOCK} with contents"));
    }
    match journal_is_ours(root)? {
        Some(true) => traces.ours = true,
        Some(false) => traces.foreign = Some(format!("a {JOURNAL}")),
        None => {}
    }
    Ok(traces)
}

fn journal_is_ours(root: &Root) -> Result<Option<bool>> {
    let path = root.join(JOURNAL);
    let start = (read_latest(root, &path, |file| file.prefix(64))).at("read", &path)?;
    Ok(start.map(|start| is_our_journal(&start)))
}

/// Whether a file that begins like this is a journal of ours.
fn is_our_journal(start: &[u8]) -> bool {
    let attempt: &[u8] = br#"{"event":"attempt_ended","time_ms":"#;
    let supervisor: &[u8] = br#"{"event":"supervisor_gave_up","time_ms":"#;
    [JOURNAL_OPENING, attempt, supervisor]
        .iter()
        .any(|opening| start.starts_with(opening))
}
