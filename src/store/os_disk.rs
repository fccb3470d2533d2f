//! The real file system.

use std::ffi::OsString;
use std::fs::{self, File, FileType, OpenOptions};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::disk::{Blocks, Create, DirectWriter, Disk, FileReader, FileWriter, Kind, Lock, Stat};
use super::file_lock;
use crate::buffer::HUGE_PAGE;

/// The disk is told to start on each stretch of this size as soon as it is written, so that it
/// works while the rest is copied and the final fsync finds little left.
const WRITE_BEHIND: usize = 2 << 20;

pub(crate) struct OsDisk;

impl Disk for OsDisk {
    fn create(&self, path: &Path, mode: Create) -> io::Result<Box<dyn FileWriter>> {
        Ok(Box::new(OsWriter::new(create(path, mode)?)))
    }

    fn direct_blocks(&self) -> Option<Blocks> {
        cfg!(target_os = "linux").then_some(Blocks {
            size: 4096,
            // One huge page, which reaches the disk as one request.
            stretch: HUGE_PAGE,
            least: 1 << 20,
        })
    }

    #[cfg(target_os = "linux")]
    fn create_direct(&self, path: &Path, len: u64) -> io::Result<Box<dyn DirectWriter>> {
        Ok(Box::new(super::os_direct::OsDirect::new(
            create(path, Create::ReadOnly)?,
            len,
        )?))
    }

    #[cfg(not(target_os = "linux"))]
    fn create_direct(&self, _: &Path, _: u64) -> io::Result<Box<dyn DirectWriter>> {
        Err(io::Error::from_raw_os_error(libc::ENOTSUP))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn FileReader>> {
        Ok(Box::new(open(path)?))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let meta = fs::metadata(path)?;
        Ok(Stat {
            kind: kind(meta.file_type()),
            len: meta.len(),
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<(OsString, Kind)>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            // Where listings carry no type this is a second call, and the entry may be gone.
            if let Some(file_type) = super::disk::optional(entry.file_type())? {
                entries.push((entry.file_name(), kind(file_type)));
            }
        }
        Ok(entries)
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        fs::canonicalize(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn revalidate(&self, path: &Path) -> io::Result<()> {
        /// More than a root or a writer's folder holds, and a bound on the cost in `objects/`.
        const NAMES: usize = 1000;
        let dir = path.parent().unwrap_or(path);
        if is_local(dir) {
            return Ok(());
        }
        // NFS checks a folder with the server when it is opened, and FUSE looks up again each name
        // that a listing returns.
        match fs::read_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            names => names?.take(NAMES).try_for_each(|name| name.map(drop))?,
        }
        // sshfs opens the newest file under the size of the last. The read reports any failure.
        #[cfg(target_os = "linux")]
        if let Ok(file) = open(path) {
            use rustix::fs::{AtFlags, StatxFlags};
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
            let _ = rustix::fs::statx(&file, "", flags, StatxFlags::SIZE);
        }
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn lock(&self, path: &Path) -> io::Result<Lock> {
        file_lock::try_lock(path)
    }

    fn free_space(&self, path: &Path) -> io::Result<u64> {
        fs2::available_space(path)
    }
}

/// Whether a path lies on a file system known to belong to this machine alone.
#[cfg(target_os = "linux")]
pub(super) fn is_local(path: &Path) -> bool {
    use super::os_direct::{BTRFS, EXT, F2FS, OVERLAY, XFS};
    const ZFS: u32 = 0x2fc1_2fc1;
    const TMPFS: u32 = 0x0102_1994;
    let local = [EXT, XFS, BTRFS, F2FS, ZFS, TMPFS, OVERLAY];
    rustix::fs::statfs(path).is_ok_and(|fs| local.contains(&(fs.f_type as u32)))
}

#[cfg(target_os = "macos")]
pub(super) fn is_local(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|fs| fs.f_flags & libc::MNT_LOCAL as u32 != 0)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub(super) fn is_local(_: &Path) -> bool {
    false
}

fn open(path: &Path) -> io::Result<File> {
    // Without `O_NONBLOCK`, a named pipe in a file's place would hang the open.
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

fn create(path: &Path, mode: Create) -> io::Result<File> {
    let mut options = OpenOptions::new();
    match mode {
        Create::New => options.write(true).create_new(true),
        Create::ReadOnly => options.write(true).create_new(true).mode(0o444),
        Create::Append => options.append(true).create(true),
    };
    options.open(path)
}

fn kind(file_type: FileType) -> Kind {
    if file_type.is_file() {
        Kind::File
    } else if file_type.is_dir() {
        Kind::Dir
    } else {
        Kind::Other
    }
}

impl FileReader for File {
    fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_all()
    }

    fn changed_at(&self) -> Option<Duration> {
        let metadata = self.metadata().ok()?;
        let seconds = metadata.ctime().try_into().ok()?;
        Some(Duration::new(
            seconds,
            metadata.ctime_nsec().try_into().ok()?,
        ))
    }
}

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
