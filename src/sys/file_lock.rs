//! The file lock, kept out of forked children.
//!
//! A child shares its parent's lock for as long as it has the descriptor, so a data loader that
//! outlived a killed parent would keep the root busy. A fork handler closes the child's copy.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, Once};

use super::disk::{Lock, is_unsupported};
use super::fs_type::is_local;
use super::process_local::ProcessLocal;
use super::sync::lock;

/// Every lock file that this process has open.
static OPEN: Mutex<Vec<File>> = Mutex::new(Vec::new());

thread_local! {
    /// Holds [`OPEN`] across a fork, so that no file is opened but not yet listed.
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<File>>>> = const { RefCell::new(None) };
}

pub(super) fn try_lock(path: &Path) -> io::Result<Lock> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers cannot unwind, and the child's only closes descriptors and
        // unlocks a mutex that its own thread holds.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });

    let mut open = lock(&OPEN);
    // NFS grants an exclusive lock only on a file that is open for writing.
    let mut options = OpenOptions::new();
    let file = options.write(true).create(true).open(path)?;
    match fs2::FileExt::try_lock_exclusive(&file) {
        Ok(()) => {
            // A file that was replaced since we opened it keeps no one out.
            let local = is_local(path) && std::fs::metadata(path)?.ino() == file.metadata()?.ino();
            let _guard = Box::new(ProcessLocal::new(LockedFile(file.as_raw_fd())));
            open.push(file);
            Ok(Lock::Won { _guard, local })
        }
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Lock::Taken {
            local: is_local(path),
        }),
        Err(error) if is_unsupported(&error) || error.raw_os_error() == Some(libc::ENOLCK) => {
            Ok(Lock::Unsupported)
        }
        Err(error) => Err(error),
    }
}

/// Names one of the files in [`OPEN`].
struct LockedFile(i32);

impl Drop for LockedFile {
    fn drop(&mut self) {
        for file in lock(&OPEN).extract_if(.., |file| file.as_raw_fd() == self.0) {
            // Closing is not enough: `posix_spawn` runs no fork handler, so a child that has
            // yet to reach its `exec` still has the descriptor.
            let _ = fs2::FileExt::unlock(&file);
        }
    }
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|slot| slot.replace(Some(lock(&OPEN))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut open)) = FORKING.try_with(RefCell::take) {
        // Closed, not unlocked: unlocking would release the parent's lock too.
        open.clear();
    }
}
