//! Direct I/O on Linux.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_getfl, fcntl_setfl};

use super::disk::{DirectWriter, FileWriter, is_unsupported};
use super::fs_type;
use super::os_writer::OsWriter;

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
