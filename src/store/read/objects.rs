//! Reading objects. Bytes leave here only once they match their digest.
//!
//! An object that is missing, of the wrong length or of the wrong digest is [`Error::Corrupt`].
//! Any other failure may pass, and is [`Error::Storage`].

use std::slice;

use super::uncached::{STALE_PAUSE, STALE_TRIES, look_twice};
use crate::error::IoContext;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::hashing;
use crate::store::object_health::has_settled;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::sys::disk::{FileReader, is_unsupported, may_be_removed, optional};
use crate::sys::stream::{FileRange, Tee};
use crate::{Damage, Error, Result};

/// A caller that is on no pool gets a thread for each so many bytes, up to one for each core.
const BYTES_PER_THREAD: u64 = 8 << 20;

pub(super) const MISSING: &str = "is missing";
pub(crate) const WRONG_DIGEST: &str = "does not match its digest";

/// Whether a read also makes the object durable. A writer that resumes needs that: a root that
/// was just copied may not be on the disk yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fsync {
    No,
    Yes,
}

/// Reads a whole object, or an artifact in a pack.
pub(crate) fn read(root: &Root, at: Location, fsync: Fsync) -> Result<Buffer> {
    with_object(root, at.object, |file| {
        // The file's real length has vouched for this one.
        let mut bytes = Buffer::zeroed(at.content.len as usize)?;
        read_file(root, file, at, slice::from_mut(&mut bytes), fsync).map(|()| bytes)
    })
}

pub(crate) fn read_whole(root: &Root, object: ObjectRef) -> Result<Buffer> {
    read(root, Location::whole(object), Fsync::No)
}

/// Reads a large part of a continuation, into `target` if there is one. It is not read again, so it
/// need not pass through the page cache, where it would take its memory a second time.
pub(super) fn read_part(
    root: &Root,
    part: ObjectRef,
    mut target: Option<Buffer>,
    fsync: Fsync,
) -> Result<Buffer> {
    with_object(root, part, |file| {
        let (direct, at) = (file.direct(), Location::whole(part));
        let mut bytes = (target.take()).map_or_else(|| Buffer::zeroed(part.len as usize), Ok)?;
        let file = direct.as_deref().unwrap_or(file);
        read_file(root, file, at, slice::from_mut(&mut bytes), fsync).map(|()| bytes)
    })
}

/// Reads content into `targets`, which together have its length. After an error they hold anything.
pub(crate) fn read_into(root: &Root, at: Location, targets: &mut [Buffer]) -> Result<()> {
    with_object(root, at.object, |file| {
        read_file(root, file, at, targets, Fsync::No)
    })
}

/// Reads and hashes content of an open object. With no targets, the bytes are not kept.
pub(super) fn read_file(
    root: &Root,
    file: &dyn FileReader,
    at: Location,
    targets: &mut [Buffer],
    fsync: Fsync,
) -> Result<()> {
    let range = FileRange {
        file,
        path: &root.object(at.object.digest),
        start: at.offset,
        len: at.content.len,
    };
    let threads = match (range.len / BYTES_PER_THREAD) as usize {
        worth @ 2.. if rayon::current_thread_index().is_none() => worth.min(root.host.cores()),
        _ => 0,
    };
    let read = || match targets {
        [only] if let Some(sink) = only.sink() => hashing::read(&Tee(&range, sink), Vec::new()),
        _ => hashing::read(&range, targets.iter_mut().map(|t| &mut t[..]).collect()),
    };
    if hashing::pool(threads)?.install(read)? != at.content.digest {
        return Err(root.damaged(at.object.digest, WRONG_DIGEST));
    }
    sync_if(root, file, at.object, fsync)
}

/// Hashes an object without keeping it.
pub(crate) fn verify(root: &Root, object: ObjectRef, fsync: Fsync) -> Result<()> {
    with_object(root, object, |file| {
        let changed_at = file.changed_at();
        let changed_at = changed_at.filter(|time| has_settled(*time, root.host.wall_ms()));
        read_file(root, file, Location::whole(object), &mut [], fsync)?;
        if let Some(time) = changed_at {
            root.health.note_whole(object.digest, time);
        }
        Ok(())
    })
}

/// Verifies an object, unless that was done before and its file has not been touched since.
pub(super) fn verify_if_changed(root: &Root, object: ObjectRef) -> Result<()> {
    match with_object(root, object, |file| Ok(file.changed_at()))? {
        Some(time) if root.health.was_whole(object.digest, time) => Ok(()),
        _ => verify(root, object, Fsync::No),
    }
}

/// Checks that an object is there and has its length, without reading it.
pub(crate) fn check_present(root: &Root, object: ObjectRef) -> Result<()> {
    let path = root.object(object.digest);
    match optional(root.disk.stat(&path)).at("look at", &path)? {
        Some(stat) => check_len(root, object, stat.len),
        None => Err(root.damaged(object.digest, MISSING)),
    }
}

/// Makes an object durable without reading it, and returns whether it is there with its length.
pub(crate) fn sync_unread(root: &Root, object: ObjectRef) -> Result<bool> {
    let sync = |file: &dyn FileReader| sync_if(root, file, object, Fsync::Yes);
    Ok(split_damage(with_object(root, object, sync))?.is_ok())
}

/// Gives an object to `read`, and again if another host replaced its file meanwhile.
pub(super) fn with_object<T>(
    root: &Root,
    object: ObjectRef,
    mut read: impl FnMut(&dyn FileReader) -> Result<T>,
) -> Result<T> {
    let mut once = || read(&*open(root, object)?);
    for _ in 1..STALE_TRIES {
        match once() {
            Err(Error::Storage { cause, .. }) if may_be_removed(&cause) => {}
            done => return done,
        }
        // That error does not prove that the object is gone. A listing does.
        if !root.objects()?.contains(&object.digest) {
            return Err(root.damaged(object.digest, MISSING));
        }
        let path = root.object(object.digest);
        root.host.sleep(STALE_PAUSE);
        root.disk.revalidate(&path).at("look at", &path)?;
    }
    once()
}

pub(crate) fn open(root: &Root, object: ObjectRef) -> Result<Box<dyn FileReader>> {
    let path = root.object(object.digest);
    let file = look_twice(root, &path, |path| root.disk.open(path));
    let file = file.at("open", &path)?;
    let file = file.ok_or_else(|| root.damaged(object.digest, MISSING))?;
    check_len(root, object, file.len().at("look at", &path)?)?;
    Ok(file)
}

fn check_len(root: &Root, object: ObjectRef, found: u64) -> Result<()> {
    if found == object.len {
        return Ok(());
    }
    let problem = format!("has {found} bytes instead of {}", object.len);
    Err(root.damaged(object.digest, problem))
}

fn sync_if(root: &Root, file: &dyn FileReader, object: ObjectRef, fsync: Fsync) -> Result<()> {
    if fsync == Fsync::No {
        return Ok(());
    }
    match file.sync() {
        // Some network file systems cannot sync through a read-only descriptor. There a
        // closed file is already on the server.
        Err(error) if is_unsupported(&error) => Ok(()),
        other => other.at("sync", &root.object(object.digest)),
    }
}

/// Separates proof of damage from an error that may pass.
pub(crate) fn split_damage<T>(result: Result<T>) -> Result<Result<T, Vec<Damage>>> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(Error::Corrupt { damage, .. }) => Ok(Err(damage)),
        Err(other) => Err(other),
    }
}
