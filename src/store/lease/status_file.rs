//! `PULSE` and `WATCHED` in a writer's folder: what it is doing, and whether anyone looks.
//!
//! Neither is synced or read for recovery, so a failure to write one is passed over.

use super::workspace::Workspace;
use crate::store::format::layout::{PULSE, WATCHED, WORK};
use crate::store::read::uncached::read_latest;
use crate::store::root::Root;
use crate::sys::disk::Create;

const MAX_BYTES: u64 = 4 << 20;

pub(crate) fn write_pulse(workspace: &Workspace, bytes: &[u8]) {
    let _ = workspace.replace(&workspace.path.join(PULSE), bytes);
}

/// Whether someone has looked since the last call.
pub(crate) fn take_watched(workspace: &Workspace) -> bool {
    workspace
        .root
        .disk
        .remove_file(&workspace.path.join(WATCHED))
        .is_ok()
}

pub(crate) fn read_pulse(root: &Root, attempt: &str) -> Option<Vec<u8>> {
    let path = root.join(WORK).join(attempt).join(PULSE);
    read_latest(root, &path, |file| file.prefix(MAX_BYTES)).ok()?
}

pub(crate) fn say_watched(root: &Root, attempt: &str) {
    let path = root.join(WORK).join(attempt).join(WATCHED);
    let _ = root.disk.write(&path, Create::New, b"");
}
