//! Removes files when this process exits.

#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};

use super::process_local::ProcessLocal;
use super::sync::lock;

static FILES: Mutex<Vec<ProcessLocal<PathBuf>>> = Mutex::new(Vec::new());

pub(super) fn remove(path: &Path) {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: the handler cannot unwind, and uses only a static that is never dropped.
        unsafe { libc::atexit(remove_all) };
    });
    lock(&FILES).push(ProcessLocal::new(path.into()));
}

extern "C" fn remove_all() {
    // In a forked child, the thread that holds the mutex may not exist.
    if let Ok(files) = FILES.try_lock() {
        for path in files.iter().filter_map(|path| path.get().ok()) {
            let _ = std::fs::remove_file(path);
        }
    }
}
