//! The disk as one process sees it. A test can watch each call, fail it or turn it into a kill.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::call::{Call, Fault, Op};
use super::machine::{Caches, Direct};
use super::process::SimProcess;
use crate::sys::disk::{
    Blocks, Create, DirectWriter, Disk, FileReader, FileWriter, Kind, Lock, Stat,
};
use crate::sys::sync::lock;

impl SimProcess {
    fn call<T>(
        &self,
        (op, path, len): (Op, &Path, usize),
        skipped: Option<T>,
        act: impl FnOnce(&dyn Disk, bool) -> io::Result<T>,
    ) -> io::Result<T> {
        let disk = self.machine().disk();
        let call = Call {
            op,
            path: path.into(),
            len,
        };
        let fault = self.decide(&call);
        if call.changes() {
            self.forget(path);
        }
        let code = match fault {
            Fault::None => return act(disk, false),
            Fault::Skip => return Ok(skipped.expect("this call cannot be skipped")),
            Fault::Kill => return Err(io::Error::other("the process is dead")),
            Fault::FailAfter(code) => act(disk, false).map(|_| code)?,
            Fault::Fail(code) if op == Op::Write => act(disk, true).map(|_| code)?,
            Fault::Fail(code) => {
                if matches!(op, Op::Sync | Op::SyncDir) {
                    self.machine().drop_unsynced(path);
                }
                code
            }
        };
        Err(io::Error::from_raw_os_error(code))
    }

    fn made_in(&self, dir: &Path) -> Vec<(OsString, Kind)> {
        let made = lock(&self.made);
        let inside = made.iter().filter(|path| path.parent() == Some(dir));
        let there = inside.filter(|path| self.machine().disk().stat(path).is_ok());
        (there.map(|path| (path.file_name().unwrap().into(), Kind::Dir))).collect()
    }

    fn query<T>(
        &self,
        op: Op,
        path: &Path,
        act: impl FnOnce(&dyn Disk) -> io::Result<T>,
    ) -> io::Result<T> {
        self.call((op, path, 0), None, |disk, _| act(disk))
    }

    fn change(
        &self,
        op: Op,
        path: &Path,
        act: impl FnOnce(&dyn Disk) -> io::Result<()>,
    ) -> io::Result<()> {
        self.call((op, path, 0), Some(()), |disk, _| act(disk))
    }
}

impl Disk for SimProcess {
    fn create(&self, path: &Path, mode: Create) -> io::Result<Box<dyn FileWriter>> {
        let file = self.query(Op::Create, path, |disk| disk.create(path, mode))?;
        Ok(Box::new(Watched(self.clone(), path.into(), file)))
    }

    fn direct_blocks(&self) -> Option<Blocks> {
        let is_offered = self.machine().state().direct != Direct::Absent;
        self.machine().disk().direct_blocks().filter(|_| is_offered)
    }

    fn create_direct(&self, path: &Path, len: u64) -> io::Result<Box<dyn DirectWriter>> {
        let file = self.query(Op::Create, path, |disk| disk.create_direct(path, len))?;
        Ok(Box::new(Watched(self.clone(), path.into(), file)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn FileReader>> {
        let file = self.query(Op::Open, path, |disk| match self.cached(path)? {
            Some(file) => Ok(Box::new(file) as _),
            None => disk.open(path),
        })?;
        Ok(Box::new(Watched(self.clone(), path.into(), file)))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.query(Op::Stat, path, |disk| {
            (self.cached(path)?).map_or_else(|| disk.stat(path), |file| Ok(file.stat()))
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<(OsString, Kind)>> {
        self.call((Op::List, dir, 0), Some(self.made_in(dir)), |disk, _| {
            disk.list(dir)
        })
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.query(Op::Stat, path, |disk| disk.resolve(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(Op::Rename, to, |disk| {
            self.forget(from);
            disk.rename(from, to)
        })
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let caches = self.machine().state().caches;
        self.change(Op::Link, to, |disk| match caches {
            Some(Caches::WithoutLinks) => Err(io::Error::from_raw_os_error(libc::EPERM)),
            _ => disk.link(from, to),
        })
    }

    fn revalidate(&self, path: &Path) -> io::Result<()> {
        self.change(Op::Revalidate, path, |_| {
            self.forget(path);
            Ok(())
        })
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.change(Op::RemoveFile, path, |disk| {
            // A lock belongs to the file, not to its name.
            self.machine().state().held.remove(path);
            disk.remove_file(path)
        })
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.change(Op::CreateDir, path, |disk| disk.create_dir(path))?;
        lock(&self.made).push(path.into());
        Ok(())
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.change(Op::RemoveDir, path, |disk| disk.remove_dir(path))
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        self.change(Op::SyncDir, path, |disk| disk.sync_dir(path))
    }

    fn lock(&self, path: &Path) -> io::Result<Lock> {
        self.query(Op::Lock, path, |disk| {
            disk.create(path, Create::Append)?;
            Ok(self.try_lock(path))
        })
    }
}

struct Watched<F>(SimProcess, PathBuf, F);

impl FileWriter for Watched<Box<dyn FileWriter>> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0
            .call((Op::Write, &self.1, bytes.len()), Some(()), |_, half| {
                self.2.write(&bytes[..bytes.len() >> usize::from(half)])
            })
    }

    fn sync(&mut self) -> io::Result<()> {
        self.0.change(Op::Sync, &self.1, |_| self.2.sync())
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        let Self(process, path, file) = *self;
        process.change(Op::Close, &path, |_| file.close())
    }
}

impl DirectWriter for Watched<Box<dyn DirectWriter>> {
    fn write_blocks(&self, blocks: &[u8], offset: u64) -> io::Result<()> {
        if self.0.machine().state().direct == Direct::Refused {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let write = |_: &dyn Disk, failing: bool| {
            if failing {
                Ok(())
            } else {
                self.2.write_blocks(blocks, offset)
            }
        };
        self.0
            .call((Op::Write, &self.1, blocks.len()), Some(()), write)
    }

    fn finish(self: Box<Self>, tail: &[u8], offset: u64) -> io::Result<Box<dyn FileWriter>> {
        let Self(process, path, file) = *self;
        let file = process.call((Op::Write, &path, tail.len()), None, |_, _| {
            file.finish(tail, offset)
        })?;
        Ok(Box::new(Watched(process, path, file)))
    }
}

impl FileReader for Watched<Box<dyn FileReader>> {
    fn len(&self) -> io::Result<u64> {
        self.0.query(Op::Stat, &self.1, |_| self.2.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let call = (Op::Read, &*self.1, buffer.len());
        self.0
            .call(call, None, |_, _| self.2.read_at(buffer, offset))
    }

    fn sync(&self) -> io::Result<()> {
        self.0.change(Op::Sync, &self.1, |_| self.2.sync())
    }
}
