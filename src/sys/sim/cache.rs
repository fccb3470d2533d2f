//! Each host's cache of names and contents, as the client of a shared file system keeps one.
//!
//! What a host has looked up, or found missing, stays as it was for longer than stepkeep ever
//! waits. Listings and changes go to the disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::machine::Machine;
use super::process::SimProcess;
use crate::sys::disk::{FileReader, Kind, Stat, optional};

const LIFETIME: Duration = Duration::from_secs(3600);

impl SimProcess {
    pub(super) fn forget(&self, path: &Path) {
        let mut state = self.machine().state();
        if state.caches.is_some() {
            state.cached.remove(&(self.host, path.into()));
        }
    }

    /// The file that this host believes to be at `path`. `None` leaves the answer to the disk.
    pub(super) fn cached(&self, path: &Path) -> io::Result<Option<CachedFile>> {
        let machine = self.machine();
        let mut state = machine.state();
        if state.caches.is_none() {
            return Ok(None);
        }
        let (key, now) = ((self.host, path.into()), state.now);
        if state.cached.get(&key).is_none_or(|(end, _)| *end <= now) {
            if optional(machine.disk().stat(path))?.is_some_and(|stat| stat.kind == Kind::Dir) {
                return Ok(None);
            }
            let entry = (now + LIFETIME, machine.read(path).map(Arc::new));
            state.cached.insert(key.clone(), entry);
        }
        let bytes = state.cached[&key].1.clone();
        Ok(Some(CachedFile {
            machine: machine.clone(),
            path: path.into(),
            bytes: bytes.ok_or(io::Error::from_raw_os_error(libc::ENOENT))?,
        }))
    }
}

pub(super) struct CachedFile {
    machine: Machine,
    path: PathBuf,
    bytes: Arc<Vec<u8>>,
}

impl CachedFile {
    pub(super) fn stat(&self) -> Stat {
        Stat {
            kind: Kind::File,
            len: self.bytes.len() as u64,
        }
    }
}

impl FileReader for CachedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.stat().len)
    }

    /// A file that was replaced or removed reads as it was, or has gone stale.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let now = self.machine.read(&self.path);
        let is_there = now.is_some_and(|now| now.starts_with(&self.bytes));
        if !is_there && self.machine.state().rng.u8(..3) == 0 {
            return Err(io::Error::from_raw_os_error(libc::ESTALE));
        }
        let mut rest = self.bytes.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut rest, buffer)
    }

    fn sync(&self) -> io::Result<()> {
        self.machine.disk().open(&self.path)?.sync()
    }
}
