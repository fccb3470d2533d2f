//! Mappings of a file. One keeps the file after its removal, and takes no descriptor.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Advice, Mmap, UncheckedAdvice};

use super::disk::FileReader;
use super::fs_type::is_on_local_disk;

/// Whether the page in the middle of a file is in the page cache, or that is unknown.
pub(super) fn is_cached(file: &File) -> bool {
    // SAFETY: the mapping is never read.
    let Ok(map) = (unsafe { Mmap::map(file) }) else {
        return true;
    };
    let page = rustix::param::page_size();
    let (middle, mut flags) = (map.as_ptr().wrapping_add(map.len() / 2 / page * page), 1);
    // SAFETY: the call writes one byte for the one page.
    unsafe { libc::mincore(middle.cast_mut().cast(), 1, &mut flags) };
    flags & 1 == 1
}

pub(super) struct MappedFile(Mmap);

impl MappedFile {
    /// `None` on a shared file system, where a file that another host removes is gone at once, and
    /// where the kernel is too old to report a page that cannot be read.
    pub(super) fn new(file: &File) -> Option<Self> {
        is_on_local_disk(file).ok()?.then_some(())?;
        // SAFETY: objects are never written to, and whoever reads one hashes its own copy.
        let mapped = Self(unsafe { Mmap::map(file) }.ok()?);
        mapped.read_at(&mut [0], 0).ok().map(|()| mapped)
    }
}

impl FileReader for MappedFile {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (start, len) = (offset as usize, buffer.len());
        let bytes = self.0.get(start..start + len);
        let bytes = bytes.ok_or(io::ErrorKind::UnexpectedEof)?;
        // A page that cannot be read is then an error here, and not a signal in the copy.
        self.0.advise_range(Advice::PopulateRead, start, len)?;
        buffer.copy_from_slice(bytes);
        // SAFETY: the pages of a shared, read-only mapping come back unchanged.
        unsafe { (self.0).unchecked_advise_range(UncheckedAdvice::DontNeed, start, len) }
    }

    fn sync(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
