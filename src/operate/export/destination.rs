//! Where an export's files go: never outside their folder, and never over another unasked.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::merge;
use super::report::Export;
use crate::error::IoContext;
use crate::sys::disk::optional;
use crate::{Artifacts, Digest, Error, Result, paths};

/// Starts the names of files that are still being written.
const TEMP: &str = ".stepkeep-export-";
/// The longest file name that common file systems take.
const NAME_BYTES: usize = 255;

pub(super) struct Destination<'a> {
    pub(super) root: &'a Path,
    pub(super) overwrite: bool,
}

/// A file that is written and synced, and the path that it is meant for.
pub(super) type Staged = (TempPath, PathBuf);

impl Destination<'_> {
    pub(super) fn merge(
        &self,
        artifacts: &Artifacts,
        folder: &Path,
        out: &Path,
        report: &mut Export,
    ) -> Result<Staged> {
        self.check(folder, out)?;
        let file = temp_in(folder)?;
        merge::write(artifacts, file.as_file(), out, report)?;
        seal(file, out.into())
    }

    pub(super) fn copy(
        &self,
        artifacts: &Artifacts,
        out: &Path,
        report: &mut Export,
    ) -> Result<Vec<Staged>> {
        let folders: HashSet<_> = artifacts
            .iter()
            .flat_map(|(name, _)| parents(name))
            .collect();
        let mut files = Vec::new();
        for (name, stored) in artifacts.iter() {
            let file = if is_safe(name) && !folders.contains(name) {
                name.to_owned()
            } else {
                report.renamed.push((name.into(), flatten(name)));
                flatten(name)
            };
            files.push((stored, out.join(file)));
        }
        let paths: HashSet<_> = files.iter().map(|(_, path)| path).collect();
        if paths.len() < files.len() {
            return Err(Error::invalid("two artifacts would get one file name"));
        }
        self.reserve(
            out,
            files.iter().map(|(_, path)| path.clone()).collect(),
            report,
        )?;
        let write = |(stored, path): (crate::Stored, PathBuf)| {
            let mut file = temp_in(out)?;
            stored.stream(&mut |chunk| file.write_all(chunk).at("write", &path))?;
            report.artifacts += 1;
            report.bytes += stored.len();
            seal(file, path)
        };
        files.into_iter().map(write).collect()
    }

    /// Checks that these files may be written, and notes the others that the folder has.
    pub(super) fn reserve(
        &self,
        out: &Path,
        files: Vec<PathBuf>,
        report: &mut Export,
    ) -> Result<()> {
        files.iter().try_for_each(|path| self.check(out, path))?;
        let paths: HashSet<_> = files.into_iter().collect();
        let others = files_below(out)
            .into_iter()
            .filter(|path| !paths.contains(path));
        report.other_files = others.map(|path| path.display().to_string()).collect();
        Ok(())
    }

    /// Creates the folder, and removes the temporary files of a killed export. The lock that it
    /// returns tells other exports that those now in it are in use.
    pub(super) fn open_folder(&self, folder: &Path) -> Result<File> {
        self.refuse_reserved(folder)?;
        fs::create_dir_all(folder).at("create the folder", folder)?;
        let lock = File::open(folder).at("open", folder)?;
        if lock.try_lock().is_ok() {
            let entries = fs::read_dir(folder).at("list", folder)?.flatten();
            for stale in entries.filter(|e| e.file_name().to_string_lossy().starts_with(TEMP)) {
                fs::remove_file(stale.path()).at("remove", &stale.path())?;
            }
        }
        // Where folders cannot be locked, no export ever removes another's files.
        let _ = lock.lock_shared();
        Ok(lock)
    }

    fn refuse_reserved(&self, path: &Path) -> Result<()> {
        let whole = std::path::absolute(path).at("find", path)?;
        if paths::resolve(&whole)
            .strip_prefix(self.root)
            .is_ok_and(crate::store::is_reserved)
        {
            let path = path.display();
            return Err(Error::invalid(format!(
                "{path} belongs to the root itself; export somewhere else"
            )));
        }
        Ok(())
    }

    /// Refuses a path that is taken, is the root's own, or leaves `folder` through a link.
    fn check(&self, folder: &Path, path: &Path) -> Result<()> {
        let refuse = |what: &Path, why| Err(Error::invalid(format!("{} {why}", what.display())));
        self.refuse_reserved(path)?;
        for above in path
            .ancestors()
            .skip(1)
            .take_while(|above| *above != folder)
        {
            if above.symlink_metadata().is_ok_and(|meta| !meta.is_dir()) {
                return refuse(
                    above,
                    "is a link or a file, where the export needs a folder",
                );
            }
        }
        match path.symlink_metadata() {
            Ok(meta) if meta.is_dir() => refuse(path, "is a folder, where the export needs a file"),
            Ok(_) if !self.overwrite => refuse(
                path,
                "exists; nothing was written (--overwrite replaces it)",
            ),
            _ => Ok(()),
        }
    }
}

/// As far as they can be listed. No link is followed.
fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let below = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files_below(&entry.path()),
        _ => vec![entry.path()],
    };
    entries.flat_map(below).collect()
}

/// Whether a name can be a path below the folder as it is.
fn is_safe(name: &str) -> bool {
    let is_plain = |part: &str| !matches!(part, "" | "." | "..") && part.len() <= NAME_BYTES;
    name.split('/').all(is_plain) && name.len() < 1024 && !name.contains(char::is_control)
}

fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(|(end, _)| &name[..end])
}

/// One plain file name that still resembles `name`, and that no other name gets.
fn flatten(name: &str) -> String {
    let plain = |c: char| {
        if c.is_ascii_alphanumeric() || c == '-' {
            c
        } else {
            '_'
        }
    };
    let start: String = name.chars().map(plain).take(200).collect();
    format!("{start}~{:.16}", Digest::of(name.as_bytes()))
}

pub(super) fn temp_in(folder: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // As any new file: the umask takes from this.
    builder
        .prefix(TEMP)
        .permissions(Permissions::from_mode(0o666));
    builder.tempfile_in(folder).at("create a file in", folder)
}

pub(super) fn seal(file: NamedTempFile, path: PathBuf) -> Result<Staged> {
    // The root may be removed as soon as the export has returned.
    file.as_file().sync_all().at("sync", &path)?;
    Ok((file.into_temp_path(), path))
}

pub(super) fn publish(files: Vec<Staged>, overwrite: bool) -> Result<()> {
    let mut folders = HashSet::new();
    for (temp, path) in files {
        let path = std::path::absolute(&path).at("find", &path)?;
        let parent = path.parent().unwrap_or(&path);
        if !folders.contains(parent) {
            fs::create_dir_all(parent).at("create the folder", parent)?;
            folders.extend(parent.ancestors().map(Path::to_owned));
        }
        let moved = if overwrite {
            temp.persist(&path)
        } else {
            temp.persist_noclobber(&path)
        };
        moved
            .map_err(|failure| failure.error)
            .at("put in place", &path)?;
    }
    folders.iter().try_for_each(|folder| sync_folder(folder))
}

/// Removes a file if it is there.
pub(super) fn remove_durably(path: &Path) -> Result<()> {
    optional(fs::remove_file(path)).at("remove", path)?;
    path.parent().map_or(Ok(()), sync_folder)
}

fn sync_folder(folder: &Path) -> Result<()> {
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if error.raw_os_error() == Some(libc::EIO) => Err(error).at("sync", folder),
        // Some file systems cannot sync a folder, and a parent may not be ours to open.
        _ => Ok(()),
    }
}
