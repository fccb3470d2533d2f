//! Reading files that another host may just have replaced or removed.
//!
//! A client of a shared file system caches names, sizes and contents. So it can answer with a
//! file that is no longer there, or fail halfway through one.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::format::layout::CURRENT;
use super::lease::workspace::Workspace;
use super::root::Root;
use crate::Result;
use crate::error::IoContext;
use crate::sys::disk::{FileReader, is_unsupported, may_be_removed, optional};

/// How often a read starts again because its file went away under it, and the pause before that.
pub(crate) const STALE_TRIES: u32 = 40;
pub(crate) const STALE_PAUSE: Duration = Duration::from_millis(50);

impl Root {
    /// Looks at a path, and looks again past the cache if it seems to be missing.
    pub(crate) fn look_twice<T>(
        &self,
        path: &Path,
        look: impl Fn(&Path) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        match optional(look(path))? {
            None => optional(self.disk.revalidate(path).and_then(|()| look(path))),
            found => Ok(found),
        }
    }

    /// Reads the file that is at `path` now, if there is one.
    pub(crate) fn read_latest<T>(
        &self,
        path: &Path,
        read: impl Fn(&dyn FileReader) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let once = || {
            let file = (self.disk.revalidate(path)).and_then(|()| self.disk.open(path));
            optional(file)?.map(|file| read(&*file)).transpose()
        };
        for _ in 1..STALE_TRIES {
            match once() {
                // A short read had the size of the file before.
                Err(e) if may_be_removed(&e) || e.kind() == io::ErrorKind::UnexpectedEof => {
                    self.host.sleep(STALE_PAUSE);
                }
                done => return done,
            }
        }
        once()
    }
}

impl Workspace {
    /// Gives `CURRENT` a second name that no cache has met, if it exists and can have one.
    ///
    /// Only the server can make a link, and it refuses one to a file that has been replaced. The
    /// kernel then looks the name up again. So the new name leads to the newest `CURRENT`.
    pub(crate) fn link_current(&self) -> Result<Option<PathBuf>> {
        let (current, link) = (self.root.join(CURRENT), self.new_path("found"));
        let disk = &self.root.disk;
        // First, because a replaced file that has some other name could still be linked.
        disk.revalidate(&current).at("look at", &current)?;
        match disk.link(&current, &link) {
            Ok(()) => Ok(Some(link)),
            // No hard links here, or none to the file of another user.
            Err(e) if is_unsupported(&e) || e.kind() == io::ErrorKind::PermissionDenied => Ok(None),
            Err(e) if e.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).at("link", &current),
        }
    }
}
