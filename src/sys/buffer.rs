//! Owned, zeroed memory that is aligned for every tensor element type.

use std::ops::{Deref, DerefMut};
use std::panic::AssertUnwindSafe;

use memmap2::MmapMut;

use crate::{Error, Result};

/// From this size on, memory is mapped so that it can lie on huge pages, which makes the first
/// write to it several times faster.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A fixed-size run of bytes, aligned to at least 8.
pub(crate) struct Buffer(Memory);

enum Memory {
    Heap { words: Vec<u64>, len: usize },
    Mapped(MmapMut),
    Foreign(AssertUnwindSafe<Box<dyn ForeignMemory>>),
}

/// Memory that a binding has allocated, aligned to at least 8, and that nothing else uses yet.
pub trait ForeignMemory: AsRef<[u8]> + AsMut<[u8]> + Send + Sync {
    /// Where the data of a state goes instead, such as an accelerator. The memory then only stands
    /// for it, and is never touched.
    fn sink(&self) -> Option<&Sink> {
        None
    }
}

/// Takes a piece of some data and its offset. The pieces come in any order, and from any thread.
pub type Sink = dyn Fn(&[u8], usize) -> Result<()> + Send + Sync;

impl Buffer {
    /// Allocates `len` zero bytes. Running out of memory is an error, not an abort.
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        if len >= HUGE_PAGE {
            return Self::paged(len);
        }
        let words = bytemuck::try_zeroed_vec(len.div_ceil(8)).map_err(|()| exhausted(len))?;
        Ok(Self(Memory::Heap { words, len }))
    }

    /// Allocates `len` zero bytes that begin on a page.
    pub(crate) fn paged(len: usize) -> Result<Self> {
        let map = MmapMut::map_anon(len).map_err(|_| exhausted(len))?;
        // Only a hint: without huge pages the memory works all the same.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(Memory::Mapped(map)))
    }

    pub(crate) fn foreign(memory: Box<dyn ForeignMemory>) -> Self {
        Self(Memory::Foreign(AssertUnwindSafe(memory)))
    }

    /// See [`ForeignMemory::sink`].
    pub(crate) fn sink(&self) -> Option<&Sink> {
        match &self.0 {
            Memory::Foreign(memory) => memory.sink(),
            _ => None,
        }
    }

    /// Allocates a copy of `bytes`.
    pub(crate) fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

fn exhausted(len: usize) -> Error {
    let cause = std::io::ErrorKind::OutOfMemory.into();
    Error::system(format!("allocate {len} bytes"), cause)
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Memory::Heap { words, len } => &bytemuck::cast_slice(words)[..*len],
            Memory::Foreign(memory) => (*memory.0).as_ref(),
            Memory::Mapped(map) => map,
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Memory::Heap { words, len } => &mut bytemuck::cast_slice_mut(words)[..*len],
            Memory::Foreign(memory) => (*memory.0).as_mut(),
            Memory::Mapped(map) => map,
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
