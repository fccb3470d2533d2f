//! Turns content into synced files in the workspace, skipping what the root already has.
//!
//! The hashers run ahead of the threads that write. Files are synced only once many are written,
//! so that the disk is never idle in between.
//!
//! Another thread may write to the caller's memory meanwhile. So a name always comes from a copy
//! of our own, which is also what goes to the disk.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::{Bytes, BytesMut};
use indexmap::IndexMap;

use super::artifact_file;
use super::draft::{Blob, Source};
use super::object_writer::{ObjectWriter, Written};
use crate::error::IoContext;
use crate::limits::SMALL_BYTES;
use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::gc::refcounts::Refcounts;
use crate::store::lease::workspace::{Temp, Workspace};
use crate::store::root::Root;
use crate::sys::disk::FileWriter;
use crate::sys::pool::Pool;
use crate::sys::stream::{FileRange, Stream};
use crate::sys::sync::lock;
use crate::{Error, Result, events};

/// Small enough that several packs are hashed and written at once.
const PACK_BYTES: usize = 4 << 20;
/// How much of the caller's small artifacts is copied before their packs are written.
const COPIED_BYTES: usize = 2 * PACK_BYTES;
/// How many written files may wait for their sync, each with a descriptor.
const UNSYNCED_FILES: usize = 32;

/// One piece of content to place.
pub(crate) struct Item<'a> {
    pub(crate) source: &'a Source,
    /// Only artifacts are packed: the parts of a continuation are named as whole objects.
    pub(crate) artifact: bool,
    /// Where the artifact of this name lies now.
    pub(crate) before: Option<Location>,
}

/// Bytes to store.
#[derive(Clone, Copy)]
struct Content<'a> {
    blob: &'a Blob,
    /// Whether they are the caller's.
    borrowed: bool,
}

impl Content<'_> {
    /// The bytes, if they can go into a pack without a copy.
    fn as_own_piece(&self) -> Option<&Bytes> {
        match &self.blob.0[..] {
            [bytes] if !self.borrowed => Some(bytes),
            _ => None,
        }
    }

    fn bytes_to_copy(&self) -> usize {
        self.as_own_piece().map_or(self.blob.len(), |_| 0)
    }
}

/// A small artifact: its position among the items, its bytes, and where its name lies now.
type Small<'a> = (usize, Content<'a>, Option<Location>);

/// Gives the writing threads an answer for each blob that was not hashed, even after a panic.
struct Answers<'a>(&'a [(Content<'a>, OnceLock<Option<Digest>>)]);

impl Drop for Answers<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, digest)| _ = digest.set(None));
    }
}

pub(crate) struct Batch<'a> {
    workspace: &'a Workspace,
    hashers: &'a Pool,
    writer: &'a ObjectWriter,
    refcounts: &'a Refcounts,
    unsynced: Vec<(Arc<Temp>, Box<dyn FileWriter>)>,
    files: Files,
}

/// The new objects of a batch, with their lengths.
pub(crate) type Files = IndexMap<Digest, (u64, Arc<Temp>)>;

impl<'a> Batch<'a> {
    pub(crate) fn new(
        workspace: &'a Workspace,
        hashers: &'a Pool,
        writer: &'a ObjectWriter,
        refcounts: &'a Refcounts,
    ) -> Self {
        Self {
            workspace,
            hashers,
            writer,
            refcounts,
            unsynced: Vec::new(),
            files: Files::new(),
        }
    }

    pub(crate) fn root(&self) -> &Root {
        &self.workspace.root
    }

    /// Whether a commit of this batch may name the object.
    pub(crate) fn has(&self, digest: Digest) -> bool {
        self.files.contains_key(&digest) || self.is_in_root(digest)
    }

    /// Whether an earlier commit has stored the object.
    pub(super) fn is_in_root(&self, digest: Digest) -> bool {
        self.refcounts.is_present(digest)
    }

    /// Stores each item, and says where it lies.
    pub(crate) fn place(&mut self, items: &[Item]) -> Result<Vec<Location>> {
        let (mut placed, mut large, mut small) = (Vec::new(), Vec::new(), Vec::new());
        let mut streams = Vec::new();
        for (position, item) in items.iter().enumerate() {
            let borrowed = item.source.is_borrowed();
            match item.source {
                Source::Borrowed(blob) | Source::Owned(blob)
                    if item.artifact && blob.len() < SMALL_BYTES =>
                {
                    small.push((position, Content { blob, borrowed }, item.before));
                }
                Source::Borrowed(blob) | Source::Owned(blob) => {
                    large.push((position, Content { blob, borrowed }))
                }
                Source::Streamed(stream) => streams.push((position, &**stream)),
                Source::File { path, expect, .. } => {
                    placed.push((position, Location::whole(self.copy(path, *expect)?)));
                }
                Source::Placed { at, spool } => {
                    if let Some(spool) = spool {
                        self.adopt(at.object, spool)?;
                    }
                    placed.push((position, *at));
                }
                Source::Refused(why) => return Err(Error::invalid(why)),
            }
        }
        // First, since the job may be about to need their memory.
        self.write_streams(&streams, &mut placed)?;
        let (positions, blobs): (Vec<_>, Vec<_>) = large.into_iter().unzip();
        let objects = self.write_all(&blobs)?.into_iter().map(Location::whole);
        placed.extend(positions.into_iter().zip(objects));
        self.pack(&small, &mut placed)?;
        placed.sort_unstable_by_key(|(position, _)| *position);
        Ok(placed.into_iter().map(|(_, at)| at).collect())
    }

    /// Stores one blob of our own as an object.
    pub(crate) fn put(&mut self, blob: &Blob) -> Result<ObjectRef> {
        Ok(self.write_all(&[Content {
            blob,
            borrowed: false,
        }])?[0])
    }

    /// Stores as an object one blob that may hold the caller's memory.
    pub(super) fn put_borrowed(&mut self, blob: &Blob) -> Result<ObjectRef> {
        match blob.len() < SMALL_BYTES {
            true => self.put(&blob.copy(&self.workspace.root)?.into()),
            false => Ok(self.write_all(&[Content {
                blob,
                borrowed: true,
            }])?[0]),
        }
    }

    /// Makes every file durable, and returns them.
    pub(crate) fn finish(mut self) -> Result<Files> {
        self.sync()?;
        Ok(self.files)
    }

    /// Stores streams as objects, and lets go of each as soon as it is read.
    fn write_streams(
        &mut self,
        streams: &[(usize, &dyn Stream)],
        placed: &mut Vec<(usize, Location)>,
    ) -> Result<()> {
        for group in streams.chunks(UNSYNCED_FILES) {
            let Self {
                workspace,
                hashers,
                writer,
                refcounts,
                files,
                ..
            } = &*self;
            let has = |digest| files.contains_key(&digest) || refcounts.is_present(digest);
            let store = |(position, stream): (usize, &dyn Stream)| {
                let stored = writer.write_if_new(workspace, hashers, stream, has)?;
                stream.release();
                Ok((position, stored))
            };
            for (position, (object, written)) in writer.threads.try_map(group.into(), store)? {
                if let Some(written) = written.filter(|_| !self.has(object.digest)) {
                    self.keep(object, written);
                }
                placed.push((position, Location::whole(object)));
            }
            self.sync_if_many()?;
        }
        Ok(())
    }

    /// Stores blobs as objects.
    fn write_all(&mut self, contents: &[Content]) -> Result<Vec<ObjectRef>> {
        let mut objects = Vec::new();
        for group in contents.chunks(UNSYNCED_FILES) {
            for (content, (object, written)) in group.iter().zip(self.write_new(group)?) {
                objects.push(match written {
                    _ if self.has(object.digest) => object,
                    Some(written) => {
                        self.keep(object, written);
                        object
                    }
                    // It was left to another blob with the same bytes, and those have changed.
                    None => self.write_all(&[*content])?[0],
                });
            }
            self.sync_if_many()?;
        }
        Ok(objects)
    }

    /// Hashes each blob, and writes those that the root lacks, each distinct content once.
    fn write_new(&self, group: &[Content]) -> Result<Vec<(ObjectRef, Option<Written>)>> {
        let Self {
            workspace,
            hashers,
            writer,
            refcounts,
            files,
            ..
        } = self;
        let hashed: Vec<_> = group.iter().map(|c| (*c, OnceLock::new())).collect();
        let hash = || {
            let answers = Answers(&hashed);
            for (content, digest) in answers.0 {
                digest.get_or_init(|| content.blob.digest(&workspace.root).ok());
            }
        };
        let claimed = Mutex::new(HashSet::new());
        let store = |(content, digest): &(Content, OnceLock<Option<Digest>>)| {
            let Content { blob, borrowed } = *content;
            let digest = digest
                .wait()
                .ok_or_else(|| Error::aborted("hash an object"))?;
            let is_new = !files.contains_key(&digest)
                && !refcounts.is_present(digest)
                && lock(&claimed).insert(digest);
            let (written, digest) = match (is_new, borrowed) {
                (false, _) => (None, digest),
                (true, false) => (Some(writer.write(workspace, blob)?), digest),
                (true, true) => {
                    let (written, digest) = writer.write_stream(workspace, hashers, blob)?;
                    (Some(written), digest)
                }
            };
            let len = blob.len() as u64;
            Ok((ObjectRef { digest, len }, written))
        };
        let store = || writer.threads.try_map(hashed.iter().collect(), store);
        let stored = match group {
            [Content { blob, .. }] if blob.len() < SMALL_BYTES => {
                hash();
                store()
            }
            _ => hashers.beside(hash, store),
        }?;
        for ((object, _), (_, first)) in stored.iter().zip(&hashed) {
            if *first.wait() != Some(object.digest) {
                events::warn(&format!(
                    "another thread changed a value of {} bytes while it was saved, so what is \
                     stored may be partly old and partly new; make the commit wait for that work",
                    object.len
                ));
            }
        }
        Ok(stored)
    }

    /// Stores small artifacts back to back, each distinct content once.
    fn pack(&mut self, mut small: &[Small], placed: &mut Vec<(usize, Location)>) -> Result<()> {
        let mut packed = HashMap::new();
        while !small.is_empty() {
            let mut copied = 0;
            let fits = |(_, content, _): &&Small| {
                copied += content.bytes_to_copy();
                copied <= COPIED_BYTES
            };
            let (now, later) = small.split_at(small.iter().take_while(fits).count());
            placed.extend(self.pack_at_once(now, &mut packed)?);
            small = later;
        }
        Ok(())
    }

    /// `packed` says where the contents lie that were packed before, and learns of these.
    fn pack_at_once(
        &mut self,
        small: &[Small],
        packed: &mut HashMap<Digest, Location>,
    ) -> Result<Vec<(usize, Location)>> {
        let root = &self.workspace.root;
        let lens = small.iter().map(|(_, content, _)| content.bytes_to_copy());
        let rooms = self.writer.room_for_copies(lens.collect());
        let own = |((_, content, _), mut copy): (&Small, BytesMut)| {
            root.check_abort()?;
            let bytes = content.as_own_piece().cloned().unwrap_or_else(|| {
                (content.blob.0.iter()).for_each(|piece| copy.extend_from_slice(piece));
                copy.freeze()
            });
            Ok((Digest::of(&bytes), bytes))
        };
        let owned = (self.hashers).try_map(small.iter().zip(rooms).collect(), own)?;

        let mut packs: Vec<(Blob, usize)> = Vec::new();
        let (mut slots, mut placed, mut waiting) = (HashMap::new(), Vec::new(), Vec::new());
        for (&(position, _, before), (digest, bytes)) in small.iter().zip(owned) {
            let len = bytes.len() as u64;
            let content = ObjectRef { digest, len };
            let known = (before.into_iter().chain([Location::whole(content)]))
                .find(|at| at.content == content && self.has(at.object.digest));
            match known.or_else(|| packed.get(&digest).copied()) {
                Some(at) => placed.push((position, at)),
                None => {
                    let slot = slots
                        .entry(digest)
                        .or_insert_with(|| append(&mut packs, bytes));
                    waiting.push((position, content, *slot));
                }
            }
        }

        let packs: Vec<_> = packs
            .iter()
            .map(|(blob, _)| Content {
                blob,
                borrowed: false,
            })
            .collect();
        let objects = self.write_all(&packs)?;
        for (position, content, (pack, offset)) in waiting {
            let object = objects[pack];
            let at = Location {
                content,
                object,
                offset,
            };
            packed.insert(content.digest, at);
            placed.push((position, at));
        }
        Ok(placed)
    }

    /// Copies a file, hashing it on the way.
    fn copy(&mut self, path: &Path, expect: Option<Digest>) -> Result<ObjectRef> {
        let file = artifact_file::open(&self.workspace.root, path)?;
        let source = FileRange::whole(&*file, path)?;
        let (written, digest) =
            (self.writer).write_stream(self.workspace, self.hashers, &source)?;
        source.check_end()?;
        let len = source.len;
        let object = ObjectRef { digest, len };
        if expect.is_some_and(|digest| digest != object.digest) {
            return Err(Error::invalid(format!(
                "{} changed before it could be stored; save that artifact again, and leave the \
                 file unchanged until it is committed",
                path.display()
            )));
        }
        if !self.has(object.digest) {
            self.keep(object, written);
            self.sync_if_many()?;
        }
        Ok(object)
    }

    /// Takes over a file that was spooled for this commit, or for one that failed.
    fn adopt(&mut self, object: ObjectRef, spool: &Arc<Temp>) -> Result<()> {
        if self.has(object.digest) {
            return Ok(());
        }
        if spool.exists().at("look at", &spool.path)? {
            self.files
                .insert(object.digest, (object.len, spool.clone()));
            return Ok(());
        }
        // The failed commit moved it to `objects/`. If it was the sync of that folder that
        // failed, another sync would succeed without saving the name, so make the name anew.
        let moved = self.workspace.root.object(object.digest);
        self.copy(&moved, Some(object.digest)).map(drop)
    }

    fn keep(&mut self, object: ObjectRef, (temp, file): Written) {
        let temp = Arc::new(temp);
        self.files.insert(object.digest, (object.len, temp.clone()));
        self.unsynced.push((temp, file));
    }

    fn sync_if_many(&mut self) -> Result<()> {
        if self.unsynced.len() < UNSYNCED_FILES {
            Ok(())
        } else {
            self.sync()
        }
    }

    fn sync(&mut self) -> Result<()> {
        let unsynced = std::mem::take(&mut self.unsynced);
        // Before its rename, so that no name in `objects/` ever leads to unsynced bytes.
        (self
            .writer
            .threads
            .try_map(unsynced, |(temp, file)| temp.seal(file)))
        .map(drop)
    }
}

/// Adds bytes to the last pack, or to a new one if that is full. Returns the pack and offset.
fn append(packs: &mut Vec<(Blob, usize)>, bytes: Bytes) -> (usize, u64) {
    let room = packs.pop_if(|(_, len)| *len + bytes.len() <= PACK_BYTES);
    let (mut pack, offset) = room.unwrap_or_default();
    let end = offset + bytes.len();
    pack.0.push(bytes);
    packs.push((pack, end));
    (packs.len() - 1, offset as u64)
}
