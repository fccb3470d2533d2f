//! Writing a real file through the page cache.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;

use super::disk::FileWriter;

/// The disk is told to start on each stretch of this size as soon as it is written, so that it
/// works while the rest is copied and the final fsync finds little left.
const WRITE_BEHIND: usize = 2 << 20;

pub(super) struct OsWriter {
    file: File,
    /// Bytes that the disk was told to start on.
    started: u64,
    /// Bytes written since.
    waiting: usize,
}

impl OsWriter {
    pub(super) fn new(file: File) -> Self {
        Self {
            file,
            started: 0,
            waiting: 0,
        }
    }
}

impl FileWriter for OsWriter {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(WRITE_BEHIND - self.waiting));
            self.file.write_all(now)?;
            self.waiting += now.len();
            if self.waiting == WRITE_BEHIND {
                start_writeback(&self.file, self.started, WRITE_BEHIND)?;
                self.started += WRITE_BEHIND as u64;
                self.waiting = 0;
            }
            bytes = later;
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_all()
    }

    #[allow(unsafe_code)]
    fn close(self: Box<Self>) -> io::Result<()> {
        // SAFETY: `into_raw_fd` gave up the only handle, so the descriptor is closed just once.
        Ok(unsafe { rustix::io::try_close(self.file.into_raw_fd()) }?)
    }
}

/// Starts writing a range out, without waiting. It makes nothing durable.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn start_writeback(file: &File, offset: u64, len: usize) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    // Never add the WAIT flags: they would consume a write error that fsync has to report.
    let flags = libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, len as _, flags) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    // Sandboxes that filter the call answer EPERM.
    let missing = super::disk::is_unsupported(&error) || error.raw_os_error() == Some(libc::EPERM);
    if missing { Ok(()) } else { Err(error) }
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &File, _: u64, _: usize) -> io::Result<()> {
    Ok(())
}
