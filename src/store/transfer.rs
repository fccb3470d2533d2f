//! Objects on their way out of a root and into it.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::format::digest::{Digest, ObjectRef};
use super::lease::workspace::{Temp, Workspace};
use super::read::objects;
use super::read::objects::WRONG_DIGEST;
use super::root::Root;
use crate::Result;
use crate::error::IoContext;
use crate::sys::buffer::Buffer;
use crate::sys::disk::{Create, FileReader, FileWriter};

/// Gives an object a name outside its root, or else copies it there. Returns the bytes copied.
pub(crate) fn share(root: &Root, object: ObjectRef, to: &Path) -> Result<u64> {
    objects::check_present(root, object)?;
    let from = root.object(object.digest);
    match root.disk.link(&from, to) {
        Ok(()) => Ok(0),
        Err(_) => (root.disk.copy(&from, to).map(|()| object.len)).at("copy", &from),
    }
}

/// Reads an object piece by piece. The last piece is given only if all of them were right.
pub(crate) struct Outgoing<'a> {
    root: &'a Root,
    object: ObjectRef,
    file: Box<dyn FileReader>,
    hasher: blake3::Hasher,
}

impl<'a> Outgoing<'a> {
    pub(crate) fn open(root: &'a Root, object: ObjectRef) -> Result<Self> {
        Ok(Self {
            root,
            object,
            file: objects::open(root, object)?,
            hasher: blake3::Hasher::new(),
        })
    }

    pub(crate) fn read(&mut self, len: u64) -> Result<Bytes> {
        let ObjectRef { digest, len: all } = self.object;
        let mut piece = Buffer::zeroed(len as usize)?;
        let read = self.file.read_at(&mut piece, self.hasher.count());
        read.at("read", &self.root.object(digest))?;
        self.hasher.update(&piece);
        if self.hasher.count() == all && Digest::finish(&self.hasher) != digest {
            return Err(self.root.damaged(digest, WRONG_DIGEST));
        }
        Ok(Bytes::from_owner(piece))
    }
}

/// Writes an object that is missing or damaged. It is for a leased root, before its first commit.
pub(crate) struct Incoming {
    digest: Digest,
    target: PathBuf,
    file: Box<dyn FileWriter>,
    temp: Temp,
    hasher: blake3::Hasher,
}

impl Incoming {
    pub(crate) fn create(workspace: &Workspace, digest: Digest) -> Result<Self> {
        let (temp, file) = workspace.temp("incoming", Create::ReadOnly)?;
        Ok(Self {
            digest,
            target: workspace.root.object(digest),
            file,
            temp,
            hasher: blake3::Hasher::new(),
        })
    }

    pub(crate) fn write(&mut self, piece: &[u8]) -> Result<()> {
        self.hasher.update(piece);
        self.file.write(piece).at("write", &self.temp.path)
    }

    /// Puts the object in place, unless these were not its bytes. Returns whether they were.
    pub(crate) fn finish(self) -> Result<bool> {
        if Digest::finish(&self.hasher) != self.digest {
            return Ok(false);
        }
        // Its name is synced when the catalog is published, or when a late check has passed.
        self.temp.seal(self.file)?;
        self.temp.move_to(&self.target).map(|()| true)
    }
}
