//! The file calls that stepkeep makes. A real disk and a simulated one implement them.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// File operations. Each is one system call or close to it, and nothing is durable until it is
/// synced: a file's bytes by [`FileWriter::sync`], a directory's names by [`Disk::sync_dir`].
/// A call that fails may still have taken effect, as on NFS.
pub(crate) trait Disk: Send + Sync {
    /// Fails once the work on this disk is to be given up.
    fn check_abort(&self) -> io::Result<()> {
        Ok(())
    }
    /// Opens a file for writing at its end. The parent must exist.
    fn create(&self, path: &Path, mode: Create) -> io::Result<Box<dyn FileWriter>>;
    /// Opens a file for reading. It stays readable if it is renamed or removed.
    fn open(&self, path: &Path) -> io::Result<Box<dyn FileReader>>;
    /// Describes a path, following symbolic links.
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    /// Lists a directory in no set order, without following symbolic links.
    fn list(&self, dir: &Path) -> io::Result<Vec<(OsString, Kind)>>;
    /// The absolute form of an existing path, without symbolic links.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf>;
    /// Replaces `to` atomically. Both parents must exist: the fence rests on that.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Gives a file a second name, which must be new.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Copies a file to a new, read-only one, which shares its blocks where the file system can.
    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        let bytes = self.open(from)?.prefix(u64::MAX)?;
        let mut file = self.create(to, Create::ReadOnly)?;
        file.write(&bytes).and_then(|()| file.close())
    }
    /// Asks this host to drop what it has cached of a file's name and size, so that the next call
    /// sees what other hosts have done. It fails if the folder is gone.
    fn revalidate(&self, path: &Path) -> io::Result<()>;
    /// Whether other hosts may change this path, so that this host's view of it can lag.
    fn is_shared(&self, _: &Path) -> bool {
        false
    }
    /// Removes a file or a symbolic link.
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    /// Creates one directory. It fails if the directory exists or its parent does not.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// Removes an empty directory. Once this succeeds, no rename into or out of it can.
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    /// Makes a directory's names durable.
    fn sync_dir(&self, path: &Path) -> io::Result<()>;
    /// Tries the exclusive lock on a file, creating it if needed. It never waits.
    fn lock(&self, path: &Path) -> io::Result<Lock>;
    /// How to cut a file up for [`Disk::create_direct`], if that may work here.
    fn direct_blocks(&self) -> Option<Blocks>;
    /// Makes a [`Create::ReadOnly`] file of `len` bytes, to be written past the page cache. This
    /// call or a write fails as [unsupported](is_unsupported) if the file system cannot do that.
    fn create_direct(&self, path: &Path, len: u64) -> io::Result<Box<dyn DirectWriter>>;
    /// The bytes that this user can still write, where that is known. It only feeds a warning.
    fn free_space(&self, _: &Path) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A file that is being written.
pub(crate) trait FileWriter: Send {
    /// Appends all of `bytes`.
    fn write(&mut self, bytes: &[u8]) -> io::Result<()>;
    /// Makes the bytes durable. After a failure they may be gone even though a second call
    /// succeeds, so the file must be thrown away.
    fn sync(&mut self) -> io::Result<()>;
    /// Closes the file. Network file systems report a full disk here.
    fn close(self: Box<Self>) -> io::Result<()>;
}

/// The sizes of direct I/O, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    /// Addresses, offsets and lengths are multiples of this. It divides a page.
    pub(crate) size: usize,
    /// How much to write in one call.
    pub(crate) stretch: usize,
    /// The smallest file that gains by it.
    pub(crate) least: u64,
}

/// A file that is being written in [`Blocks`], in any order and from any threads. That makes
/// nothing durable: the disk's own cache, and the record of what is written, still need the sync.
pub(crate) trait DirectWriter: Sync {
    fn write_blocks(&self, blocks: &[u8], offset: u64) -> io::Result<()>;
    /// Writes the bytes after the last whole block. All that is left is to sync and close.
    fn finish(self: Box<Self>, tail: &[u8], offset: u64) -> io::Result<Box<dyn FileWriter>>;
}

/// A file that is being read.
pub(crate) trait FileReader: Send + Sync {
    /// The file's length now.
    fn len(&self) -> io::Result<u64>;
    /// Fills `buffer` from `offset`, or fails with `UnexpectedEof`.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Makes the file's bytes durable, whoever wrote them.
    fn sync(&self) -> io::Result<()>;
    /// The file's bytes, or the first `limit` of them.
    fn prefix(&self, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()?.min(limit) as usize];
        self.read_at(&mut bytes, 0)?;
        Ok(bytes)
    }
    /// A reader to use in place of this one, for a file that is read once: it passes the page cache
    /// by. `None` where that would not pay, as for a file that is in the cache.
    fn direct(&self) -> Option<Box<dyn FileReader>> {
        None
    }
    /// A reader of this file that holds no descriptor, and still works after any process has removed
    /// the file. Not every file system can give one.
    fn lasting(&self) -> Option<Box<dyn FileReader>> {
        None
    }
    /// When the file last changed in any way, as time since 1970, if that is known.
    fn changed_at(&self) -> Option<Duration> {
        None
    }
}

/// How [`Disk::create`] opens a file. Modes follow the umask.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Create {
    /// A file that must not exist yet.
    New,
    /// A file that must not exist yet, and that nobody can open for writing later.
    ReadOnly,
    /// A file that may exist.
    Append,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    File,
    Dir,
    Other,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Stat {
    pub(crate) kind: Kind,
    pub(crate) len: u64,
}

/// The result of trying the file lock.
pub(crate) enum Lock {
    /// Won until this is dropped. If `local`, every possible writer uses this kernel's locks.
    Won { _guard: Guard, local: bool },
    /// Someone else holds it. Unless `local`, that may be a host that has long been dead.
    Taken { local: bool },
    /// This file system has no locks.
    Unsupported,
}

/// Something that lasts until it is dropped.
pub(crate) type Guard = Box<dyn Send + Sync>;

/// Whether an error may mean that another host removed the path. NFS says so with `ESTALE`, but
/// also says that of paths that are there, so this explains a failure and never proves absence.
pub(crate) fn may_be_removed(error: &io::Error) -> bool {
    use io::ErrorKind::{NotFound, StaleNetworkFileHandle};
    matches!(error.kind(), NotFound | StaleNetworkFileHandle)
}

/// Whether a sync failed only because this file system has no such thing.
pub(crate) fn is_unsupported(error: &io::Error) -> bool {
    let codes = [libc::EINVAL, libc::ENOTSUP, libc::EOPNOTSUPP, libc::ENOSYS];
    error.raw_os_error().is_some_and(|e| codes.contains(&e))
}

/// Turns "not there" into `None`.
pub(crate) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Turns an error that [may mean a removal](may_be_removed) into `None`. It does not prove that
/// the path is absent, so use it only where the answer is shown or is a guess.
pub(crate) fn unless_vanished<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if may_be_removed(&error) => Ok(None),
        other => other.map(Some),
    }
}

impl dyn Disk + '_ {
    /// Reads a file, or its first `limit` bytes.
    pub(crate) fn read_prefix(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        self.open(path)?.prefix(limit)
    }

    /// Writes `bytes` to a file, without syncing it.
    pub(crate) fn write(&self, path: &Path, mode: Create, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.create(path, mode)?;
        file.write(bytes)?;
        file.close()
    }

    /// Creates a directory unless it exists.
    pub(crate) fn ensure_dir(&self, path: &Path) -> io::Result<()> {
        match self.create_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            other => other,
        }
    }

    /// Removes a directory and all in it, in one pass. What is already gone is no error.
    pub(crate) fn remove_tree(&self, dir: &Path) -> io::Result<()> {
        for (name, kind) in optional(self.list(dir))?.unwrap_or_default() {
            match kind {
                Kind::Dir => self.remove_tree(&dir.join(name))?,
                _ => optional(self.remove_file(&dir.join(name))).map(drop)?,
            }
        }
        optional(self.remove_dir(dir)).map(drop)
    }
}
