//! Reading objects. Bytes leave here only once they match their digest.
//!
//! An object that is missing, of the wrong length or of the wrong digest is [`Error::Corrupt`].
//! Any other failure may pass, and is [`Error::Storage`].

use crate::error::IoContext;
use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::format::layout::object_name;
use crate::store::hashing;
use crate::store::root::Root;
use crate::store::uncached::{STALE_PAUSE, STALE_TRIES};
use crate::sys::buffer::Buffer;
use crate::sys::disk::{FileReader, is_unsupported, may_be_removed, optional};
use crate::{Damage, Error, Result};

const MISSING: &str = "is missing";
pub(crate) const WRONG_DIGEST: &str = "does not match its digest";

/// Whether a read also makes the object durable. A writer that resumes needs that: a root that
/// was just copied may not be on the disk yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Settle {
    No,
    Yes,
}

impl Root {
    pub(crate) fn damaged(&self, digest: Digest, problem: impl Into<String>) -> Error {
        self.note_damage(digest);
        self.corrupt(vec![Damage::new(object_name(digest), problem)])
    }

    /// Reads a whole object, or an artifact in a pack.
    pub(crate) fn read(&self, at: Location, settle: Settle) -> Result<Buffer> {
        self.with_object(at.object, |file| self.read_from(file, at, settle))
    }

    fn read_from(&self, file: &dyn FileReader, at: Location, settle: Settle) -> Result<Buffer> {
        // The file's real length has vouched for this one.
        let mut bytes = Buffer::zeroed(at.content.len as usize)?;
        let path = self.object(at.object.digest);
        file.read_at(&mut bytes, at.offset).at("read", &path)?;
        if hashing::digest(&[&bytes], &|| self.check_abort())? != at.content.digest {
            return Err(self.damaged(at.object.digest, WRONG_DIGEST));
        }
        self.settle(file, at.object, settle)?;
        Ok(bytes)
    }

    /// Hashes an object without keeping it.
    pub(crate) fn verify(&self, object: ObjectRef, settle: Settle) -> Result<()> {
        self.with_object(object, |file| self.verify_file(file, object, settle))
    }

    fn verify_file(&self, file: &dyn FileReader, object: ObjectRef, settle: Settle) -> Result<()> {
        let changed_at = file.changed_at().filter(|time| self.has_settled(*time));
        let mut hasher = blake3::Hasher::new();
        hashing::read_chunks(
            file,
            &self.object(object.digest),
            object.len,
            hashing::CHUNK_BYTES,
            |chunk| {
                hashing::update(&mut hasher, chunk);
                Ok(())
            },
        )?;
        if Digest::finish(&hasher) != object.digest {
            return Err(self.damaged(object.digest, WRONG_DIGEST));
        }
        if let Some(time) = changed_at {
            self.note_whole(object.digest, time);
        }
        self.settle(file, object, settle)
    }

    /// Verifies an object, unless that was done before and its file has not been touched since.
    pub(crate) fn verify_if_changed(&self, object: ObjectRef) -> Result<()> {
        match self.with_object(object, |file| Ok(file.changed_at()))? {
            Some(time) if self.was_whole(object.digest, time) => Ok(()),
            _ => self.verify(object, Settle::No),
        }
    }

    /// Checks that an object is there and has its length, without reading it.
    pub(crate) fn check_present(&self, object: ObjectRef) -> Result<()> {
        let path = self.object(object.digest);
        match optional(self.disk.stat(&path)).at("look at", &path)? {
            Some(stat) => self.check_len(object, stat.len),
            None => Err(self.damaged(object.digest, MISSING)),
        }
    }

    /// Makes an object durable without reading it. Damage is left for a read to report.
    pub(crate) fn sync_unread(&self, object: ObjectRef) -> Result<()> {
        let sync = |file: &dyn FileReader| self.settle(file, object, Settle::Yes);
        split_damage(self.with_object(object, sync)).map(drop)
    }

    /// Gives an object to `read`, and again if another host replaced its file meanwhile.
    fn with_object<T>(
        &self,
        object: ObjectRef,
        read: impl Fn(&dyn FileReader) -> Result<T>,
    ) -> Result<T> {
        let once = || read(&*self.open_object(object)?);
        for _ in 1..STALE_TRIES {
            match once() {
                Err(Error::Storage { cause, .. }) if may_be_removed(&cause) => {}
                done => return done,
            }
            // That error does not prove that the object is gone. A listing does.
            if !self.objects()?.contains(&object.digest) {
                return Err(self.damaged(object.digest, MISSING));
            }
            let path = self.object(object.digest);
            self.host.sleep(STALE_PAUSE);
            self.disk.revalidate(&path).at("look at", &path)?;
        }
        once()
    }

    pub(crate) fn open_object(&self, object: ObjectRef) -> Result<Box<dyn FileReader>> {
        let path = self.object(object.digest);
        let file = self.look_twice(&path, |path| self.disk.open(path));
        let file = file.at("open", &path)?;
        let file = file.ok_or_else(|| self.damaged(object.digest, MISSING))?;
        self.check_len(object, file.len().at("look at", &path)?)?;
        Ok(file)
    }

    fn check_len(&self, object: ObjectRef, found: u64) -> Result<()> {
        if found == object.len {
            return Ok(());
        }
        let problem = format!("has {found} bytes instead of {}", object.len);
        Err(self.damaged(object.digest, problem))
    }

    fn settle(&self, file: &dyn FileReader, object: ObjectRef, settle: Settle) -> Result<()> {
        if settle == Settle::No {
            return Ok(());
        }
        match file.sync() {
            // Some network file systems cannot sync through a read-only descriptor. There a
            // closed file is already on the server.
            Err(error) if is_unsupported(&error) => Ok(()),
            other => other.at("sync", &self.object(object.digest)),
        }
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
