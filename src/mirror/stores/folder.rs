//! A bucket that is a folder, perhaps on a file system that other hosts share. A key is an absolute
//! path without its first `/`.
//!
//! Reads, lists and deletes are `object_store`'s. It has no conditional update and no numbered parts
//! for a folder, and its listing hides what a killed put has left, so the writes are made here.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use object_store::local::LocalFileSystem;
use tokio::task::spawn_blocking;

use super::adapter::{Adapter, time_limit};
use super::failure::{Secrets, wrap};
use super::versioned_file::{self, create_dir, names, sync_dir, unique_name};
use crate::Result;
use crate::error::Outage;
use crate::mirror::bucket::{Bucket, Condition, Part, Version};
use crate::mirror::head::HEAD;
use crate::sys::disk::{Disk, may_be_removed};
use crate::sys::os_disk::OsDisk;

/// Marks an object that is still being written. It gets its name only once it is whole and durable.
const UNFINISHED: &str = ".unfinished-";

#[derive(Debug)]
pub(super) struct Folder(Adapter);

impl Folder {
    pub(super) fn new(abort: Option<Arc<AtomicBool>>) -> Result<Self> {
        let store = Arc::new(LocalFileSystem::new().with_automatic_cleanup(true));
        Adapter::new(store, Secrets::default(), abort).map(Self)
    }

    /// On another thread, so that a mount that hangs holds up no abort.
    fn call<T: Send + 'static>(
        &self,
        key: &str,
        bytes: usize,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = path(key);
        self.0.call(key, time_limit(bytes as u64), async |_, _| {
            spawn_blocking(move || work(&path)).await?.map_err(wrap)
        })
    }
}

fn path(key: &str) -> PathBuf {
    Path::new("/").join(key)
}

impl Bucket for Folder {
    fn get(&self, key: &str, limit: usize) -> io::Result<Option<(Bytes, Version)>> {
        self.call(key, 0, move |path| versioned_file::read(path, limit))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        let look_again =
            |path: &Path| Ok(is_listed(path)? && OsDisk.revalidate(path).map(|()| true)?);
        match self.0.get_range(key, range.clone()) {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            // This host's cache may lack the file, have it half written, or have it though it is gone.
            _ if self.call(key, 0, look_again)? => self.0.get_range(key, range),
            _ => Ok(Bytes::new()),
        }
    }

    fn put(&self, key: &str, bytes: Bytes, condition: Condition) -> io::Result<Option<Version>> {
        self.call(key, bytes.len(), move |path| match condition {
            Condition::Absent => versioned_file::create(path, &bytes),
            Condition::Unchanged(version) => versioned_file::replace(path, &version, &bytes),
            Condition::Always => {
                let unfinished = begin(path)?;
                let put = write(&unfinished, 0, &bytes).and_then(|()| finish(&unfinished, path));
                let put = put.inspect_err(|_| drop(fs::remove_file(&unfinished)));
                put.map(|()| Some(Version::new()))
            }
        })
    }

    /// A versioned file is listed as one key, and an unfinished object under its own name, as empty.
    fn list(&self, prefix: &str) -> io::Result<Vec<(String, u64)>> {
        let files = self.0.list(prefix)?.into_iter().map(|(key, len)| {
            let unfinished = key.rsplit_once(UNFINISHED).map(|(object, _)| object);
            match unfinished.or(versioned_file::key_of(&key)) {
                Some(key) => (key.to_owned(), 0),
                None => (key, len),
            }
        });
        let mut keys = Vec::from_iter(files);
        // The whole object comes before what an earlier try has left of it.
        keys.sort_unstable_by(|a, b| b.cmp(a));
        keys.dedup_by(|a, b| a.0 == b.0);
        Ok(keys)
    }

    fn delete(&self, keys: &[String]) -> io::Result<()> {
        let folders = keys.iter().filter_map(|key| Some(key.rsplit_once('/')?.0));
        let doomed = BTreeSet::from_iter(keys.iter().map(String::as_str));
        let is_doomed = |file: &String| {
            let unfinished = file.rsplit_once(UNFINISHED).map(|(object, _)| object);
            doomed.contains(unfinished.unwrap_or(file))
        };
        for folder in BTreeSet::from_iter(folders) {
            let files = match self.0.list(folder) {
                Err(_) if !self.call(folder, 0, is_listed)? => continue,
                files => files?.into_iter().map(|(file, _)| file),
            };
            self.0.delete(&Vec::from_iter(files.filter(is_doomed)))?;
        }
        Ok(())
    }

    fn begin_parts(&self, key: &str) -> io::Result<String> {
        self.call(key, 0, |path| Ok(begin(path)?.to_string_lossy().into()))
    }

    fn put_part(&self, key: &str, id: &str, part: Part, bytes: Bytes) -> io::Result<String> {
        let unfinished = PathBuf::from(id);
        self.call(key, bytes.len(), move |_| {
            write(&unfinished, part.offset, &bytes).map(|()| String::new())
        })
    }

    fn join_parts(&self, key: &str, id: &str, _: &[String]) -> io::Result<()> {
        let unfinished = PathBuf::from(id);
        self.call(key, 0, move |path| finish(&unfinished, path))
    }

    fn drop_parts(&self, _: &str, id: &str) {
        let unfinished = PathBuf::from(id);
        // What is left goes at the next writer's start.
        (self.0).tidy(async { Ok(spawn_blocking(|| fs::remove_file(unfinished)).await?) });
    }

    fn allow_last_calls(&self) {
        self.0.allow_last_calls();
    }

    fn hang_up(&self) {
        self.0.hang_up();
    }
}

/// Whether a path exists, by the listing of its folder. GlusterFS can go on opening a file that
/// another host has removed, and fail each read of it.
fn is_listed(path: &Path) -> io::Result<bool> {
    let Some((folder, name)) = path.parent().zip(path.file_name()) else {
        return Ok(true);
    };
    match names(folder) {
        Err(error) if may_be_removed(&error) && !is_listed(folder)? => Ok(false),
        names => Ok(names?.iter().any(|listed| name == listed.as_str())),
    }
}

/// A head is put before any object. Without one, this is the bare folder below a lost mount.
fn check_mounted(object: &Path) -> io::Result<()> {
    let mirror = object.ancestors().nth(2).unwrap_or(object);
    let why = "the mirror's folder has no HEAD any more; is its file system mounted?";
    match mirror.join(HEAD).try_exists()? {
        true => Ok(()),
        false => Err(Outage::error(io::ErrorKind::NotFound, why)),
    }
}

/// Makes an empty file beside `path`, under a name that no other try has.
fn begin(path: &Path) -> io::Result<PathBuf> {
    check_mounted(path)?;
    create_dir(path.parent().unwrap_or(path))?;
    let unfinished = format!("{}{UNFINISHED}{}", path.display(), unique_name()?);
    File::create_new(&unfinished).map(|_| unfinished.into())
}

fn write(path: &Path, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.write_all_at(bytes, offset)?;
    // Through the descriptor that wrote: a later one may never hear that the write has failed.
    file.sync_all()
}

fn finish(unfinished: &Path, path: &Path) -> io::Result<()> {
    match fs::rename(unfinished, path) {
        // An earlier try that reported a failure may have moved it.
        Err(_) if path.is_file() => {}
        moved => moved?,
    }
    sync_dir(path.parent().unwrap_or(path))?;
    check_mounted(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn object_appears_once_its_parts_are_joined() {
        let (mirror, bucket) = (tempfile::tempdir().unwrap(), Folder::new(None).unwrap());
        fs::create_dir(mirror.path().join(HEAD)).unwrap();
        let file = mirror.path().join("1-1/object");
        let key = &file.to_str().unwrap()[1..];
        let id = bucket.begin_parts(key).unwrap();
        for (number, offset, bytes) in [(1, 3, "de"), (0, 0, "abc")] {
            bucket
                .put_part(key, &id, Part { number, offset }, bytes.into())
                .unwrap();
        }
        assert!(!file.exists());
        bucket.join_parts(key, &id, &[]).unwrap();
        assert_eq!(bucket.get_range(key, 1..5).unwrap(), "bcde");
    }
}
