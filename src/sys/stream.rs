//! Bytes that are read a piece at a time, from any thread: a file, or memory that is not ours.

use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::buffer::{Buffer, HUGE_PAGE, Sink};
use super::disk::FileReader;
use crate::Result;
use crate::error::{AbortCheck, IoContext};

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

/// The data of one value.
#[derive(Clone)]
pub(crate) enum Part {
    Memory(Bytes),
    Streamed(Arc<dyn Stream>),
}

impl Part {
    pub(crate) fn in_memory(self) -> Option<Bytes> {
        match self {
            Self::Memory(bytes) => Some(bytes),
            Self::Streamed(_) => None,
        }
    }
}

impl Stream for Part {
    fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::Streamed(stream) => stream.len(),
        }
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        match self {
            Self::Memory(bytes) => bytes.read_at(buffer, offset),
            Self::Streamed(stream) => stream.read_at(buffer, offset),
        }
    }
}

impl Stream for Bytes {
    fn len(&self) -> usize {
        Bytes::len(self)
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        buffer.copy_from_slice(&self[offset..offset + buffer.len()]);
        Ok(())
    }
}

/// Streams laid end to end.
pub(crate) struct Joined<S>(pub(crate) Vec<S>);

impl<S: Stream> Stream for Joined<S> {
    fn len(&self) -> usize {
        self.0.iter().map(S::len).sum()
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        read_across(&self.0, buffer, offset)
    }
}

/// Fills `buffer` from `offset` of segments that are laid end to end.
pub(crate) fn read_across(
    segments: &[impl Stream],
    mut buffer: &mut [u8],
    mut offset: usize,
) -> Result<()> {
    for segment in segments {
        let left = segment.len().saturating_sub(offset);
        let (now, later) = buffer.split_at_mut(left.min(buffer.len()));
        if !now.is_empty() {
            segment.read_at(now, offset)?;
        }
        if later.is_empty() {
            break;
        }
        (buffer, offset) = (later, offset.saturating_sub(segment.len()));
    }
    Ok(())
}

/// A copy in one piece, which no one else can change.
pub(crate) fn copy(stream: &dyn Stream, abort: AbortCheck) -> Result<Bytes> {
    let mut copy = Buffer::zeroed(stream.len())?;
    for (piece, offset) in copy.chunks_mut(HUGE_PAGE).zip((0..).step_by(HUGE_PAGE)) {
        abort()?;
        stream.read_at(piece, offset)?;
    }
    Ok(Bytes::from_owner(copy))
}

/// Gives all that is read from a stream to a sink too.
pub(crate) struct Tee<'a>(pub(crate) &'a dyn Stream, pub(crate) &'a Sink);

impl Stream for Tee<'_> {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        self.0.read_at(buffer, offset)?;
        self.1(buffer, offset)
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
