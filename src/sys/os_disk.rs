//! The real file system.

use std::ffi::OsString;
use std::fs::{self, File, FileType, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::disk::{Blocks, Create, DirectWriter, Disk, FileReader, FileWriter, Kind, Lock, Stat};
use super::file_lock;
use super::fs_type::is_local;
use super::os_writer::OsWriter;

pub(crate) struct OsDisk;

impl Disk for OsDisk {
    fn create(&self, path: &Path, mode: Create) -> io::Result<Box<dyn FileWriter>> {
        Ok(Box::new(OsWriter::new(create(path, mode)?)))
    }

    #[cfg(target_os = "linux")]
    fn direct_blocks(&self) -> Option<Blocks> {
        Some(Blocks {
            size: super::direct_io::BLOCK,
            // One huge page, which reaches the disk as one request.
            stretch: super::buffer::HUGE_PAGE,
            least: super::direct_io::LEAST_BYTES,
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn direct_blocks(&self) -> Option<Blocks> {
        None
    }

    #[cfg(target_os = "linux")]
    fn create_direct(&self, path: &Path, len: u64) -> io::Result<Box<dyn DirectWriter>> {
        Ok(Box::new(super::direct_io::OsDirect::new(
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

    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        // Not `fs::copy`, which would empty `from` if a link that failed has taken effect.
        let (mut from, mut to) = (open(from)?, create(to, Create::ReadOnly)?);
        io::copy(&mut from, &mut to).and_then(|_| to.sync_all())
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

    fn is_shared(&self, path: &Path) -> bool {
        !is_local(path)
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

    #[cfg(target_os = "linux")]
    fn direct(&self) -> Option<Box<dyn FileReader>> {
        Some(Box::new(super::direct_io::DirectReader::new(self)?))
    }

    #[cfg(target_os = "linux")]
    fn lasting(&self) -> Option<Box<dyn FileReader>> {
        Some(Box::new(super::mapped_file::MappedFile::new(self)?))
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
