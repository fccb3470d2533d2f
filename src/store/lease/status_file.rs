//! `PULSE` and `WATCHED` in a writer's folder: what it is doing, and whether anyone looks.
//!
//! Neither is synced or read for recovery, so a failure to write one is passed over.

use super::workspace::Workspace;
use crate::Result;
use crate::store::format::layout::{PULSE, WATCHED, WORK};
use crate::store::root::Root;
use crate::sys::disk::Create;

const MAX_BYTES: u64 = 4 << 20;

impl Workspace {
    /// The name of this attempt.
    pub(crate) fn token(&self) -> &str {
        &self.token
    }

    pub(crate) fn write_pulse(&self, bytes: &[u8]) {
        let _ = self.replace(&self.path.join(PULSE), bytes);
    }

    /// Whether someone has looked since the last call.
    pub(crate) fn take_watched(&self) -> bool {
        self.root.disk.remove_file(&self.path.join(WATCHED)).is_ok()
    }
}

impl Root {
    /// The tokens of the writers that have a folder, dead or alive.
    pub(crate) fn attempts(&self) -> Result<Vec<String>> {
        let folders = self.token_folders(WORK)?;
        let names = folders
            .iter()
            .filter_map(|folder| folder.file_name()?.to_str());
        Ok(names.map(String::from).collect())
    }

    pub(crate) fn read_pulse(&self, attempt: &str) -> Option<Vec<u8>> {
        let path = self.join(WORK).join(attempt).join(PULSE);
        self.read_latest(&path, |file| file.prefix(MAX_BYTES))
            .ok()?
    }

    pub(crate) fn say_watched(&self, attempt: &str) {
        let path = self.join(WORK).join(attempt).join(WATCHED);
        let _ = self.disk.write(&path, Create::New, b"");
    }
}
