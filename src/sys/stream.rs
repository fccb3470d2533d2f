//! Bytes that are read a piece at a time, from any thread: a file, or memory that is not ours.

use std::io;
use std::path::Path;

use super::disk::FileReader;
use crate::Result;
use crate::error::IoContext;

/// Content of a known length that is copied out as it is needed.
#[allow(clippy::len_without_is_empty)]
pub trait Stream: Send + Sync {
    /// The number of bytes.
    fn len(&self) -> usize;

    /// Fills `buffer` from `offset`. The range lies within the content.
    ///
    /// # Errors
    ///
    /// Any error fails the call that wanted the bytes.
    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()>;

    /// Whether a commit may read it after the boundary has returned.
    fn is_lent(&self) -> bool {
        false
    }

    /// Says that nothing more will be read, so that its memory can go.
    fn release(&self) {}

    /// Is called after the last read, and before anything that was read is published.
    ///
    /// # Errors
    ///
    /// Any error means that the content has changed, and fails the commit.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }
}

/// A range of an open file.
pub(crate) struct FileRange<'a> {
    pub(crate) file: &'a dyn FileReader,
    pub(crate) path: &'a Path,
    pub(crate) start: u64,
    pub(crate) len: u64,
}

impl<'a> FileRange<'a> {
    pub(crate) fn whole(file: &'a dyn FileReader, path: &'a Path) -> Result<Self> {
        let len = file.len().at("read", path)?;
        Ok(Self {
            file,
            path,
            start: 0,
            len,
        })
    }

    /// Fails if the file goes on after the range. That also catches files whose length says
    /// nothing, as in `/proc`.
    pub(crate) fn check_end(&self) -> Result<()> {
        match self.file.read_at(&mut [0], self.start + self.len) {
            Ok(()) => Err(io::Error::other("it grew while it was read")).at("read", self.path),
            Err(_) => Ok(()),
        }
    }
}

impl Stream for FileRange<'_> {
    fn len(&self) -> usize {
        self.len as usize
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        (self.file.read_at(buffer, self.start + offset as u64)).at("read", self.path)
    }
}
