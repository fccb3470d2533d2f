//! Reading files that another host may just have replaced or removed.
//!
//! A client of a shared file system caches names, sizes and contents. So it can answer with a
//! file that is no longer there, or fail halfway through one.

use std::io;
use std::path::Path;
use std::time::Duration;

use crate::store::root::Root;
use crate::sys::disk::{FileReader, may_be_removed, optional};

/// How often a read starts again because its file went away under it, and the pause before that.
pub(super) const STALE_TRIES: u32 = 40;
pub(super) const STALE_PAUSE: Duration = Duration::from_millis(50);

/// Looks at a path, and looks again past the cache if it seems to be missing.
pub(super) fn look_twice<T>(
    root: &Root,
    path: &Path,
    look: impl Fn(&Path) -> io::Result<T>,
) -> io::Result<Option<T>> {
    match optional(look(path))? {
        None => optional(root.disk.revalidate(path).and_then(|()| look(path))),
        found => Ok(found),
    }
}

/// Reads the file that is at `path` now, if there is one.
pub(crate) fn read_latest<T>(
    root: &Root,
    path: &Path,
    read: impl Fn(&dyn FileReader) -> io::Result<T>,
) -> io::Result<Option<T>> {
    let once = || {
        let file = (root.disk.revalidate(path)).and_then(|()| root.disk.open(path));
        optional(file)?.map(|file| read(&*file)).transpose()
    };
    for _ in 1..STALE_TRIES {
        match once() {
            // A short read had the size of the file before.
            Err(e) if may_be_removed(&e) || e.kind() == io::ErrorKind::UnexpectedEof => {
                root.host.sleep(STALE_PAUSE);
            }
            done => return done,
        }
    }
    once()
}
