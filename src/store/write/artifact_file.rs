//! Files that the caller gave as artifacts.

use std::path::Path;

use bytes::Bytes;

use crate::error::IoContext;
use crate::store::format::digest::Digest;
use crate::store::hashing;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::sys::disk::{FileReader, Kind};
use crate::sys::pool::Pool;
use crate::{Error, Result};

/// The bytes of a file that was given as an artifact, if it can be read and has at most `limit`.
pub(crate) fn read(root: &Root, path: &Path, limit: usize) -> Option<Bytes> {
    let file = open(root, path).ok()?;
    let len = file.len().ok().filter(|len| *len <= limit as u64)?;
    let mut bytes = Buffer::zeroed(len as usize).ok()?;
    file.read_at(&mut bytes, 0).ok()?;
    // A file that goes on was not read whole.
    file.read_at(&mut [0], len)
        .err()
        .map(|_| Bytes::from_owner(bytes))
}

/// Refuses a path that cannot be given as an artifact.
pub(crate) fn check(root: &Root, path: &Path) -> Result<()> {
    if root.disk.stat(path).at("read the artifact", path)?.kind != Kind::File {
        let path = path.display();
        return Err(Error::invalid(format!(
            "the artifact {path} is not a plain file"
        )));
    }
    Ok(())
}

/// Opens a file that was given as an artifact.
pub(crate) fn open(root: &Root, path: &Path) -> Result<Box<dyn FileReader>> {
    check(root, path)?;
    root.disk.open(path).at("read the artifact", path)
}

/// The digest of what the file holds now.
pub(crate) fn digest(root: &Root, hashers: &Pool, path: &Path) -> Result<Digest> {
    Ok(hashing::hash_file(hashers, &*open(root, path)?, path)?.digest)
}
