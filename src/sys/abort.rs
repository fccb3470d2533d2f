//! A disk whose reads and writes fail once a flag is set, so that long calls end early.
//!
//! A commit writes its `CURRENT` after it has used all of its data. One that gets past that
//! write is therefore whole, whatever the caller does to its memory after setting the flag.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::disk::{Blocks, Create, DirectWriter, Disk, FileReader, FileWriter, Kind, Lock, Stat};
use crate::limits::UNINTERRUPTED_BYTES as STRETCH;

/// Wraps a disk, so that its reads and writes fail once `flag` is set.
pub(super) fn abortable(inner: Arc<dyn Disk>, flag: Arc<AtomicBool>) -> Arc<dyn Disk> {
    Arc::new(Abortable { inner, flag })
}

struct Abortable<T> {
    inner: T,
    flag: Arc<AtomicBool>,
}

impl<T> Abortable<T> {
    fn wrap<F>(&self, inner: F) -> Box<Abortable<F>> {
        let flag = self.flag.clone();
        Box::new(Abortable { inner, flag })
    }

    fn check(&self) -> io::Result<()> {
        // SeqCst: a write that finds the flag clear must come before whatever its setter does next.
        match self.flag.load(Ordering::SeqCst) {
            true => Err(crate::error::interruption()),
            false => Ok(()),
        }
    }
}

impl Disk for Abortable<Arc<dyn Disk>> {
    fn check_abort(&self) -> io::Result<()> {
        self.check()
    }

    fn create(&self, path: &Path, mode: Create) -> io::Result<Box<dyn FileWriter>> {
        let file = self.inner.create(path, mode)?;
        // The journal should still say what happened.
        Ok(if mode == Create::Append {
            file
        } else {
            self.wrap(file)
        })
    }

    fn direct_blocks(&self) -> Option<Blocks> {
        self.inner.direct_blocks()
    }

    fn create_direct(&self, path: &Path, len: u64) -> io::Result<Box<dyn DirectWriter>> {
        Ok(self.wrap(self.inner.create_direct(path, len)?))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn FileReader>> {
        Ok(self.wrap(self.inner.open(path)?))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.inner.stat(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<(OsString, Kind)>> {
        self.inner.list(dir)
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.inner.resolve(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.inner.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.inner.link(from, to)
    }

    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.check_abort().and_then(|()| self.inner.copy(from, to))
    }

    fn revalidate(&self, path: &Path) -> io::Result<()> {
        self.inner.revalidate(path)
    }

    fn is_shared(&self, path: &Path) -> bool {
        self.inner.is_shared(path)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.inner.remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.inner.create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.inner.remove_dir(path)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        self.inner.sync_dir(path)
    }

    fn lock(&self, path: &Path) -> io::Result<Lock> {
        self.inner.lock(path)
    }

    fn free_space(&self, path: &Path) -> io::Result<u64> {
        self.inner.free_space(path)
    }
}

impl FileWriter for Abortable<Box<dyn FileWriter>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        for stretch in bytes.chunks(STRETCH) {
            self.check()?;
            self.inner.write(stretch)?;
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.inner.sync()
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        self.inner.close()
    }
}

impl DirectWriter for Abortable<Box<dyn DirectWriter>> {
    fn write_blocks(&self, blocks: &[u8], offset: u64) -> io::Result<()> {
        self.check()?;
        self.inner.write_blocks(blocks, offset)
    }

    fn finish(self: Box<Self>, tail: &[u8], offset: u64) -> io::Result<Box<dyn FileWriter>> {
        self.check()?;
        self.inner.finish(tail, offset)
    }
}

impl FileReader for Abortable<Box<dyn FileReader>> {
    fn len(&self) -> io::Result<u64> {
        self.inner.len()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        for (stretch, offset) in buffer.chunks_mut(STRETCH).zip((offset..).step_by(STRETCH)) {
            self.check()?;
            self.inner.read_at(stretch, offset)?;
        }
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.inner.sync()
    }

    fn direct(&self) -> Option<Box<dyn FileReader>> {
        Some(self.wrap(self.inner.direct()?))
    }

    fn changed_at(&self) -> Option<Duration> {
        self.inner.changed_at()
    }
}
