//! Writing files so that a kill or a power cut leaves each one whole or absent.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

/// A folder that no other copy of this program is writing to.
pub struct Folder {
    path: PathBuf,
    handle: File,
}

impl Folder {
    /// Creates the folder if need be, and waits for its lock.
    pub fn lock(path: &Path) -> Result<Self> {
        let handle = fs::create_dir_all(path).and_then(|()| File::open(path));
        let handle =
            handle.with_context(|| format!("cannot create the folder {}", path.display()))?;
        // Some network file systems have no locks, and a single writer needs none.
        let _ = handle.lock();
        let path = path.to_owned();
        Ok(Self { path, handle })
    }

    /// Writes and syncs a file under a temporary name. Returns that path, which removes the file
    /// when it is dropped, and what `write` returned.
    pub fn stage<T>(
        &self,
        name: &str,
        write: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<(TempPath, T)> {
        // The name is fixed, so the next attempt replaces what a killed one left.
        let path = self.path.join(format!(".{name}.quantize-partial"));
        let _ = fs::remove_file(&path);
        let attempt = || {
            let staged = TempPath::try_from_path(path)?;
            let mut out = BufWriter::with_capacity(1 << 20, File::create_new(&staged)?);
            let value = write(&mut out)?;
            out.into_inner()?.sync_all()?;
            anyhow::Ok((staged, value))
        };
        attempt().with_context(|| format!("cannot write {}", self.path.join(name).display()))
    }

    /// Gives a staged file its name, durably.
    pub fn publish(&self, staged: TempPath, name: &str) -> Result<()> {
        let path = self.path.join(name);
        let renamed = staged.persist(&path).map_err(io::Error::from);
        (renamed.and_then(|()| self.sync()))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Stages a file and publishes it.
    pub fn write(&self, name: &str, mut content: impl Read) -> Result<()> {
        let (staged, _) = self.stage(name, |out| Ok(io::copy(&mut content, out)?))?;
        self.publish(staged, name)
    }

    /// Removes a file durably, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.path.join(name);
        match fs::remove_file(&path).and_then(|()| self.sync()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    fn sync(&self) -> io::Result<()> {
        match self.handle.sync_all() {
            // Not every file system can sync a folder.
            Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                Ok(())
            }
            synced => synced,
        }
    }
}
