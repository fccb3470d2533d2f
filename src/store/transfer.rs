//! Objects on their way out of a root and into it, and generations that came from elsewhere.

use std::path::PathBuf;

use bytes::Bytes;

use super::format::current::{Current, Listed};
use super::format::digest::{Digest, ObjectRef};
use super::hashing;
use super::lease::workspace::{Temp, Workspace};
use super::read::loader::{Generation, Loader};
use super::read::objects::{Settle, WRONG_DIGEST};
use super::root::Root;
use super::write::leased_root::{Standing, Writer};
use crate::Result;
use crate::error::IoContext;
use crate::sys::buffer::Buffer;
use crate::sys::disk::{Create, FileReader, FileWriter};

/// Reads an object piece by piece. The last piece is given only if all of them were right.
pub(crate) struct Outgoing<'a> {
    root: &'a Root,
    object: ObjectRef,
    file: Box<dyn FileReader>,
    hasher: blake3::Hasher,
}

impl Root {
    pub(crate) fn send(&self, object: ObjectRef) -> Result<Outgoing<'_>> {
        Ok(Outgoing {
            root: self,
            object,
            file: self.open_object(object)?,
            hasher: blake3::Hasher::new(),
        })
    }

    /// What a listed generation consists of.
    pub(crate) fn outline(&self, listed: Listed) -> Result<Generation> {
        Loader::new(self, &hashing::pool(0)?, Settle::No).outline(listed)
    }
}

impl Outgoing<'_> {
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

/// Writes an object that is missing or damaged. Only the writer's own thread may, before it begins.
pub(crate) struct Incoming {
    digest: Digest,
    target: PathBuf,
    file: Box<dyn FileWriter>,
    temp: Temp,
    hasher: blake3::Hasher,
}

impl Workspace {
    pub(crate) fn receive(&self, digest: Digest) -> Result<Incoming> {
        let (temp, file) = self.temp("incoming", Create::ReadOnly)?;
        Ok(Incoming {
            digest,
            target: self.root.object(digest),
            file,
            temp,
            hasher: blake3::Hasher::new(),
        })
    }
}

impl Incoming {
    pub(crate) fn write(&mut self, piece: &[u8]) -> Result<()> {
        self.hasher.update(piece);
        self.file.write(piece).at("write", &self.temp.path)
    }

    /// Puts the object in place, unless these were not its bytes. Returns whether they were.
    pub(crate) fn finish(self) -> Result<bool> {
        if Digest::finish(&self.hasher) != self.digest {
            return Ok(false);
        }
        // Its name is synced by `begin`, before a `CURRENT` that needs it.
        self.temp.seal(self.file)?;
        self.temp.move_to(&self.target).map(|()| true)
    }
}

impl Writer {
    /// What the root lists.
    pub(crate) fn listing(&self) -> Current {
        self.current(&self.retained)
    }

    /// For a caller that picks the generation itself, in place of [`Writer::resume`].
    pub(crate) fn loader(&self) -> Loader<'_> {
        Loader::new(&self.root, &self.hashers, Settle::Yes)
    }

    /// Makes `begin` publish `listing`, and go on from `head`, which is in it and was verified by
    /// [`Writer::loader`]. The next commit drops the generations that are newer.
    pub(crate) fn adopt(&mut self, listing: Current, head: Option<Generation>) {
        self.format = listing.version;
        (self.timeline, self.rewinds) = (listing.timeline, listing.rewinds);
        self.pins.agreed = listing.agreed;
        let newer = |listed: &&Listed| head.as_ref().is_none_or(|head| head.listed != **listed);
        let position = listing.generations.iter().take_while(newer).count();
        let passed_over = |listed| (listed, Standing::PassedOver);
        self.retained = listing.generations.into_iter().map(passed_over).collect();
        if let Some(head) = head {
            self.count_generations(position, head);
        }
    }
}
