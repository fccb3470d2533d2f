//! Every name in a root.

use std::path::Path;

use super::digest::{Digest, is_hex};

pub(crate) const CURRENT: &str = "CURRENT";
pub(crate) const LOCK: &str = "LOCK";
pub(crate) const OBJECTS: &str = "objects";
pub(crate) const WORK: &str = "work";
pub(crate) const SCRATCH: &str = "scratch";
pub(crate) const JOURNAL: &str = "journal.jsonl";
/// How the lines of a run's checkpoint begin in the journal. The first release knows no others as ours.
pub(crate) const JOURNAL_OPENING: &[u8] = br#"{"event":"checkpoint_"#;

/// In `work/<token>/`: who holds the folder.
pub(crate) const LEASE: &str = "LEASE";
/// In `work/<token>/`: an operator's request to stop.
pub(crate) const STOP: &str = "STOP";
/// In `work/<token>/`: what the run is doing, and a sign that someone looks at that.
pub(crate) const PULSE: &str = "PULSE";
pub(crate) const WATCHED: &str = "WATCHED";
/// What `LEASE` is renamed to at close.
pub(crate) const RELEASED: &str = "RELEASED";
/// In `scratch/<token>/`: whose folder it is.
pub(crate) const OWNER: &str = "OWNER";
/// In `scratch/<token>/`: the caller's part, and copies of packed artifacts.
pub(crate) const FILES: &str = "files";
pub(crate) const EXTRACTED: &str = "extracted";

/// Starts every token, so that no other program's folder is taken for ours.
pub(crate) const TOKEN_PREFIX: &str = "sk-";

/// In the name of the hidden folder, beside its target, in which a fork is put together.
pub(crate) const STAGING_MARK: &str = ".unfinished-fork-";

pub(crate) fn is_token(name: &str) -> bool {
    let digits = name.strip_prefix(TOKEN_PREFIX);
    digits.is_some_and(|digits| is_hex(digits, 32))
}

/// Whether a path inside a root is, or lies under, one of our names.
pub(crate) fn is_reserved(inside: &Path) -> bool {
    [CURRENT, LOCK, OBJECTS, WORK, SCRATCH, JOURNAL]
        .iter()
        .any(|name| inside.starts_with(name))
}

/// An object's path inside the root.
pub(crate) fn object_name(digest: Digest) -> String {
    format!("{OBJECTS}/{digest}")
}
