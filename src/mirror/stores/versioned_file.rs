//! A small file that is replaced only if it is unchanged, with no lock and no trust in any cache.
//!
//! It is a folder. Each version's bytes are in a file of their own, `<number>-<random>`, and an empty
//! file `current-<number>-<random>` says which one counts. A replacement renames that pointer. No
//! name is used twice, so of two writers that saw one version only the first finds the pointer: the
//! file server decides that, whatever either host has cached. A stale listing can only make a
//! replacement fail.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;

use crate::mirror::bucket::Version;
use crate::sys::disk::{Disk, is_unsupported, may_be_removed};
use crate::sys::os_disk::OsDisk;

const POINTER: &str = "current-";
/// A listing that is made during a rename may show neither name.
const LISTINGS: usize = 100;
const PAUSE: Duration = Duration::from_millis(30);

/// The key of the versioned file whose pointer this is.
pub(super) fn key_of(file: &str) -> Option<&str> {
    let (key, name) = file.rsplit_once('/')?;
    number(name.strip_prefix(POINTER)?).map(|_| key)
}

fn number(version: &str) -> Option<u64> {
    version.split_once('-')?.0.parse().ok()
}

pub(super) fn read(dir: &Path, limit: usize) -> io::Result<Option<(Bytes, Version)>> {
    let contents = |path: &Path| {
        OsDisk.revalidate(path)?;
        OsDisk.open(path)?.prefix(limit as u64).map(Bytes::from)
    };
    for _ in 0..LISTINGS {
        let names = match names(dir).or_else(|_| OsDisk.revalidate(dir).and_then(|()| names(dir))) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            // Another tool's file, or a bucket's key that was downloaded.
            Err(_) if dir.is_file() => return Ok(Some((contents(dir)?, Version::new()))),
            names => names?,
        };
        let versions = names.iter().filter_map(|name| name.strip_prefix(POINTER));
        if let Some(version) = versions.max_by_key(|version| number(version)) {
            match contents(&dir.join(version)) {
                Err(e) if may_be_removed(&e) || e.kind() == ErrorKind::UnexpectedEof => {}
                bytes => return Ok(Some((bytes?, version.into()))),
            }
        }
        std::thread::sleep(PAUSE);
    }
    let why = format!("it has no file `{POINTER}…` that names its contents");
    Err(io::Error::new(ErrorKind::InvalidData, why))
}

/// `None` if it exists. A folder that was emptied, as by a purge, is replaced.
pub(super) fn create(dir: &Path, bytes: &[u8]) -> io::Result<Option<Version>> {
    if dir.exists() && !names(dir).is_ok_and(|names| names.is_empty()) {
        return Ok(None);
    }
    let parent = dir.parent().unwrap_or(dir);
    let draft = parent.join(format!(".new-{}", unique_name()?));
    create_dirs(&draft)?;
    let created = add_version(&draft, 1, bytes).and_then(|version| {
        File::create_new(draft.join(format!("{POINTER}{version}")))?.sync_all()?;
        sync_dir(&draft)?;
        // No folder can take the place of one that has files, and ours always has.
        match fs::rename(&draft, dir) {
            Err(e)
                if matches!(
                    e.kind(),
                    ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                ) =>
            {
                Ok(None)
            }
            moved => moved.map(|()| Some(version)),
        }
    });
    let _ = fs::remove_dir_all(&draft);
    sync_dir(parent)?;
    created
}

/// `None` if `old` is no longer its version.
pub(super) fn replace(dir: &Path, old: &str, bytes: &[u8]) -> io::Result<Option<Version>> {
    if dir.is_file() {
        return Err(io::Error::other(
            "it is a copy of a bucket's key; pull this mirror, and push the root to a new folder",
        ));
    }
    let Some(next) = number(old).and_then(|number| number.checked_add(1)) else {
        return Ok(None);
    };
    let pointer = |version: &str| dir.join(format!("{POINTER}{version}"));
    let moved = add_version(dir, next, bytes)
        .and_then(|new| fs::rename(pointer(old), pointer(&new)).map(|()| new));
    // Also after a failure: over NFS a rename that has succeeded can report that it has not, and
    // the caller will find that out by reading.
    sync_dir(dir)?;
    let new = match moved {
        Err(error) if may_be_removed(&error) => return Ok(None),
        new => new?,
    };
    // These can never count again. What stays goes with the next version.
    let is_past = |name: &&String| **name != new && number(name).is_some_and(|n| n <= next);
    for name in names(dir).unwrap_or_default().iter().filter(is_past) {
        let _ = fs::remove_file(dir.join(name));
    }
    Ok(Some(new))
}

/// The bytes and their name are durable before any pointer names them.
fn add_version(dir: &Path, number: u64, bytes: &[u8]) -> io::Result<Version> {
    let version = format!("{number}-{}", unique_name()?);
    let mut file = File::create_new(dir.join(&version))?;
    file.write_all(bytes)?;
    file.sync_all()?;
    sync_dir(dir).map(|()| version)
}

pub(super) fn names(dir: &Path) -> io::Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    fs::read_dir(dir)?.map(name).collect()
}

pub(super) fn unique_name() -> io::Result<String> {
    let bits = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{bits:016x}"))
}

pub(super) fn sync_dir(dir: &Path) -> io::Result<()> {
    match OsDisk.sync_dir(dir) {
        Err(error) if is_unsupported(&error) => Ok(()),
        other => other,
    }
}

/// Makes a folder and its missing parents, and makes its name durable.
fn create_dirs(dir: &Path) -> io::Result<()> {
    if let Some(parent) = dir.parent().filter(|parent| !parent.exists()) {
        create_dirs(parent)?;
    }
    create_dir(dir)
}

/// Makes a folder in a parent that exists, and makes its name durable.
pub(super) fn create_dir(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        // Whoever made it may not have synced it yet.
        _ => sync_dir(dir.parent().unwrap_or(dir)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_writers_that_saw_one_version_only_one_replaces_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("a/b/count");
        let add_one = || loop {
            let put = match read(path, 8).unwrap() {
                Some((bytes, version)) => replace(path, &version, &[bytes[0] + 1]),
                None => create(path, &[1]),
            };
            if put.unwrap().is_some() {
                break;
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..10).for_each(|_| add_one()));
            }
        });
        add_one();
        assert_eq!(read(path, 8).unwrap().unwrap().0[..], [41]);
        assert_eq!(names(path).unwrap().len(), 2);
        assert_eq!(names(path.parent().unwrap()).unwrap(), ["count"]);
    }

    #[test]
    fn version_long_past_cannot_come_back_and_a_lost_pointer_is_no_absence() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("file");
        let first = create(path, b"1").unwrap().unwrap();
        let second = replace(path, &first, b"2").unwrap().unwrap();
        let third = replace(path, &second, b"3").unwrap().unwrap();
        assert_eq!(replace(path, &first, b"stale").unwrap(), None);
        assert_eq!(read(path, 8).unwrap(), Some(("3".into(), third.clone())));
        fs::remove_file(path.join(format!("{POINTER}{third}"))).unwrap();
        assert!(read(path, 8).is_err());
    }
}
