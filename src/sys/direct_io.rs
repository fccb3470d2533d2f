//! Direct I/O on Linux.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_getfl, fcntl_setfl};
use rustix::io::{pread, retry_on_intr};

use super::buffer::{Buffer, HUGE_PAGE};
use super::disk::{DirectWriter, FileReader, FileWriter, is_unsupported};
use super::fs_type;
use super::mapped_file::is_cached;
use super::os_writer::OsWriter;

/// Addresses, offsets and lengths are multiples of this.
pub(super) const BLOCK: usize = 4096;
/// The smallest file that gains by it.
pub(super) const LEAST_BYTES: u64 = 1 << 20;

pub(super) struct OsDirect(File);

impl OsDirect {
    pub(super) fn new(file: File, len: u64) -> io::Result<Self> {
        if !fs_type::is_on_local_disk(&file)? {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        set_direct(&file, true)?;
        // Writes that extend a file wait for one another, and for the journal.
        match fallocate(&file, FallocateFlags::empty(), 0, len).map_err(io::Error::from) {
            // Sandboxes that filter the call answer EPERM.
            Err(error) if is_unsupported(&error) || error.raw_os_error() == Some(libc::EPERM) => {}
            other => other?,
        }
        Ok(Self(file))
    }
}

fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    let mut flags = fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, direct);
    Ok(fcntl_setfl(file, flags)?)
}

impl DirectWriter for OsDirect {
    fn write_blocks(&self, blocks: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(blocks, offset)
    }

    fn finish(self: Box<Self>, tail: &[u8], offset: u64) -> io::Result<Box<dyn FileWriter>> {
        if !tail.is_empty() {
            set_direct(&self.0, false)?;
            self.0.write_all_at(tail, offset)?;
        }
        Ok(Box::new(OsWriter::new(self.0)))
    }
}

/// Reads through aligned memory, since the caller's seldom is.
pub(super) struct DirectReader(File);

impl DirectReader {
    /// `None` where the page cache does better, or direct I/O does not work. Otherwise `file` is
    /// good only for its length and its sync from now on.
    pub(super) fn new(file: &File) -> Option<Self> {
        let is_large = file.metadata().ok()?.len() >= LEAST_BYTES;
        (is_large && fs_type::is_on_local_disk(file).ok()? && !is_cached(file)).then_some(())?;
        let reader = Self(file.try_clone().ok()?);
        set_direct(file, true).ok()?;
        // Only a real read shows whether it works.
        if reader.read_at(&mut [0], 0).is_err() {
            set_direct(file, false).ok()?;
            return None;
        }
        Some(reader)
    }
}

impl FileReader for DirectReader {
    fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        thread_local!(static ALIGNED: RefCell<Option<Buffer>> = const { RefCell::new(None) });
        ALIGNED.with_borrow_mut(|aligned| {
            let aligned = match aligned {
                Some(aligned) => aligned,
                None => aligned.insert(Buffer::paged(HUGE_PAGE).map_err(io::Error::other)?),
            };
            while !buffer.is_empty() {
                let skip = offset as usize % BLOCK;
                let blocks = (skip + buffer.len()).next_multiple_of(BLOCK).min(HUGE_PAGE);
                let from = offset - skip as u64;
                let read = retry_on_intr(|| pread(&self.0, &mut aligned[..blocks], from))?;
                let len = read.saturating_sub(skip).min(buffer.len());
                let filled = buffer.split_off_mut(..len).filter(|_| len > 0);
                let filled = filled.ok_or(io::ErrorKind::UnexpectedEof)?;
                filled.copy_from_slice(&aligned[skip..skip + len]);
                offset += len as u64;
            }
            Ok(())
        })
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{Advice, fadvise};

    use super::*;

    #[test]
    fn any_range_of_a_file_that_is_not_cached_is_read_directly() {
        let bytes = crate::test_support::noise(0, 2 * HUGE_PAGE + 4097);
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&bytes, 0).unwrap();
        file.sync_all().unwrap();
        assert!(DirectReader::new(&file).is_none());
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        let Some(reader) = DirectReader::new(&file) else {
            const EXT4: u32 = 0xef53;
            return assert_ne!(rustix::fs::fstatfs(&file).unwrap().f_type as u32, EXT4);
        };
        for range in [
            0..bytes.len(),
            1..HUGE_PAGE + 1,
            4095..4097,
            4096..bytes.len() - 1,
        ] {
            let mut read = vec![0; range.len()];
            reader.read_at(&mut read, range.start as u64).unwrap();
            assert!(read == bytes[range]);
        }
        let beyond = reader.read_at(&mut [0; 2], bytes.len() as u64 - 1);
        assert_eq!(beyond.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        assert!(!is_cached(&file));
    }
}
