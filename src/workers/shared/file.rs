//! A board's file: making it, finding it, and removing it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use super::layout::{MAGIC, SharedMemory};
use super::slot::Slot;
use crate::error::IoContext;
use crate::workers::process::Member;
use crate::{Error, Result};

fn folder() -> PathBuf {
    let shared = Path::new("/dev/shm");
    match shared.is_dir() {
        true => shared.into(),
        false => std::env::temp_dir(),
    }
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Each user has names of their own.
fn prefix() -> String {
    format!("stepkeep-board-{}-", user())
}

pub(crate) fn path_of(name: &str) -> Result<PathBuf> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if !(1..=100).contains(&name.len()) || !name.chars().all(allowed) {
        return Err(Error::invalid(format!(
            "{name:?} cannot name a board: use 1 to 100 letters, digits, dots, dashes and underscores"
        )));
    }
    Ok(folder().join(prefix() + name))
}

/// The file appears under its name only once it is a whole board.
pub(crate) fn create(path: &Path, slots: usize, id: u64) -> Result<SharedMemory> {
    reclaim_abandoned();
    let failed = |cause| Error::system(format!("create the board {}", path.display()), cause);
    // It starts as 0600.
    let mut temp = tempfile::NamedTempFile::with_prefix_in(prefix(), folder()).map_err(failed)?;
    // Written out, so that a full file system is an error now and not SIGBUS later.
    let zeros = vec![0; SharedMemory::size(slots)];
    temp.write_all(&zeros).map_err(failed)?;
    let memory = SharedMemory::map(temp.as_file()).map_err(failed)?;
    let memory = memory.ok_or_else(|| failed(io::ErrorKind::UnexpectedEof.into()))?;
    let header = memory.header();
    Member::current().store(&header.owner);
    header.id.store(id, Ordering::Relaxed);
    header.generation.store(1, Ordering::Relaxed);
    // Release: whoever looks for abandoned boards may have this one mapped already.
    header.magic.store(MAGIC, Ordering::Release);
    match temp.persist_noclobber(path) {
        Ok(_) => Ok(memory),
        Err(refusal) if refusal.error.kind() == io::ErrorKind::AlreadyExists => {
            let pid = Member::load(&open(path)?.1.header().owner).pid;
            Err(Error::invalid(format!(
                "the board {} belongs to pid {pid}; attach to it, or use another name",
                path.display()
            )))
        }
        Err(refusal) => Err(failed(refusal.error)),
    }
}

pub(crate) fn open(path: &Path) -> Result<(File, SharedMemory)> {
    let mut options = OpenOptions::new();
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = match options
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(path)
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(Error::not_found(format!(
                "there is no board {}: its owner has closed it, or is on another machine",
                path.display()
            )));
        }
        opened => opened.at("open the board", path)?,
    };
    let meta = file.metadata().at("look at", path)?;
    let memory = match meta.is_file() && meta.uid() == user() {
        true => SharedMemory::map(&file).at("map", path)?,
        false => None,
    };
    match memory.filter(|memory| memory.header().magic.load(Ordering::Acquire) == MAGIC) {
        Some(memory) => Ok((file, memory)),
        None => Err(Error::invalid(format!(
            "{} is not a board that this user made with this version of stepkeep",
            path.display()
        ))),
    }
}

/// Removes this user's boards whose owners were killed. What fails is tried at the next creation.
pub(crate) fn reclaim_abandoned() {
    let (entries, prefix) = (fs::read_dir(folder()).into_iter().flatten(), prefix());
    for entry in entries.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix) {
            reclaim(&entry.path());
        }
    }
}

fn reclaim(path: &Path) -> Option<()> {
    let (file, memory) = open(path).ok()?;
    Member::load(&memory.header().owner)
        .is_gone()
        .then_some(())?;
    // Of two that reclaim it at once, the second must not remove what the first made in its place.
    fs2::FileExt::try_lock_exclusive(&file).ok()?;
    (fs::metadata(path).ok()?.ino() == file.metadata().ok()?.ino()).then_some(())?;
    close(path, &memory);
    Some(())
}

/// Ends every tenancy, and removes the file.
pub(crate) fn close(path: &Path, memory: &SharedMemory) {
    memory.header().generation.store(0, Ordering::SeqCst);
    memory.all_slots().iter().for_each(Slot::evict_anyone);
    // What is left is reclaimed once its owner has ended.
    let _ = fs::remove_file(path);
}
