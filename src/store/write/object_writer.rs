//! Writing objects into the workspace: several at once, and past the page cache where that works.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem};

use bytes::BytesMut;

use super::draft::Blob;
use crate::error::IoContext;
use crate::limits::SMALL_BYTES;
use crate::store::format::digest::{Digest, ObjectRef};
use crate::store::hashing;
use crate::store::hashing::Subtree;
use crate::store::lease::workspace::{Temp, Workspace};
use crate::sys::buffer::{Buffer, HUGE_PAGE};
use crate::sys::disk::{Blocks, Create, DirectWriter, FileWriter, is_unsupported};
use crate::sys::pool::Pool;
use crate::sys::stream::Stream;
use crate::sys::sync::lock;
use crate::{Error, Result};

/// Enough to keep a disk's queue full while some of them hash or copy.
const THREADS: usize = 4;
/// Segments below this size are gathered, to save system calls.
const GATHER_BELOW: usize = 16 << 10;
/// How much of a stream shows that it is new, and how many such samples are remembered.
const SAMPLE_BYTES: usize = 4096;
const SAMPLES: usize = 1 << 16;

/// A file with all its bytes, not yet synced.
pub(crate) type Written = (Temp, Box<dyn FileWriter>);

pub(crate) struct ObjectWriter {
    pub(crate) threads: Pool,
    /// Whether the file system has refused direct I/O.
    refused: AtomicBool,
    /// Aligned memory for bytes that are not, at most one for each thread.
    spare: Mutex<Vec<Buffer>>,
    /// Memory for copies of small artifacts. Touching new memory would cost more than the copy.
    copies: Mutex<BytesMut>,
    /// The digests of a sample of each recent stream.
    samples: Mutex<HashSet<Digest>>,
}

impl ObjectWriter {
    /// Where the host has no cores to spare, the caller does all the work, in a fixed order.
    pub(crate) fn new(cores: usize) -> Result<Self> {
        Ok(Self {
            threads: Pool::new("stepkeep-write", if cores == 0 { 0 } else { THREADS })?,
            refused: AtomicBool::new(false),
            spare: Mutex::default(),
            copies: Mutex::default(),
            samples: Mutex::default(),
        })
    }

    /// Empty buffers with these capacities. They reuse the memory of the last call's, if those
    /// have all been dropped.
    pub(super) fn room_for_copies(&self, lens: Vec<usize>) -> Vec<BytesMut> {
        let mut free = lock(&self.copies);
        free.reserve(lens.iter().sum());
        let take = |len| {
            let rest = free.split_off(len);
            mem::replace(&mut *free, rest)
        };
        lens.into_iter().map(take).collect()
    }

    pub(crate) fn write(&self, workspace: &Workspace, blob: &Blob) -> Result<Written> {
        let direct = |file: &dyn DirectWriter, blocks: Blocks, path: &Path| {
            let whole = blob.len() / blocks.size * blocks.size;
            let (stretches, tail) = blob.split(whole, blocks.stretch);
            let stretches = stretches
                .iter()
                .zip((0..).step_by(blocks.stretch))
                .collect();
            self.threads.try_map(stretches, |(stretch, offset)| {
                self.aligned(stretch, blocks, |bytes| {
                    file.write_blocks(bytes, offset).at("write", path)
                })
            })?;
            Ok((tail.concat(), ()))
        };
        if let Some((written, ())) = self.try_direct(workspace, blob.len() as u64, direct)? {
            return Ok(written);
        }
        let (temp, mut file) = workspace.temp("object", Create::ReadOnly)?;
        write_segments(&mut *file, blob).at("write", &temp.path)?;
        Ok((temp, file))
    }

    /// Names a stream, and writes it unless `has` knows that name. One whose sample is new is read
    /// only once, so its file may turn out to be needless.
    pub(super) fn write_if_new(
        &self,
        workspace: &Workspace,
        hashers: &Pool,
        stream: &dyn Stream,
        has: impl Fn(Digest) -> bool,
    ) -> Result<(ObjectRef, Option<Written>)> {
        let len = stream.len() as u64;
        if self.has_seen_a_sample_of(stream)? {
            let digest = hashers.install(|| hashing::read(stream, Vec::new()))?;
            if has(digest) {
                return Ok((ObjectRef { digest, len }, None));
            }
        }
        let (written, digest) = self.write_stream(workspace, hashers, stream)?;
        Ok((ObjectRef { digest, len }, Some(written)))
    }

    fn has_seen_a_sample_of(&self, stream: &dyn Stream) -> Result<bool> {
        // From the middle: the rows of a batch often begin with the same token.
        let mut sample = vec![0; SAMPLE_BYTES.min(stream.len())];
        let start = (stream.len() - sample.len()) / 2;
        stream.read_at(&mut sample, start)?;
        let mut samples = lock(&self.samples);
        if samples.len() == SAMPLES {
            samples.clear();
        }
        Ok(!samples.insert(Digest::of(&sample)))
    }

    /// Writes content that may be changing, such as the caller's memory or file. Each stretch is
    /// copied, and that copy is both hashed and written, so the digest is that of the new file.
    pub(super) fn write_stream(
        &self,
        workspace: &Workspace,
        hashers: &Pool,
        stream: &dyn Stream,
    ) -> Result<(Written, Digest)> {
        let len = stream.len();
        let direct = |file: &dyn DirectWriter, blocks: Blocks, path: &Path| {
            let size = blocks.stretch.max(blake3::CHUNK_LEN).next_power_of_two();
            let starts = (0..len).step_by(size).collect();
            let done = self.threads.try_map(starts, |start: usize| {
                self.with_buffer(size.min(len - start), size, |bytes| {
                    stream.read_at(bytes, start)?;
                    let subtree = Subtree::of(bytes, start as u64, len);
                    let (whole, tail) = bytes.split_at(bytes.len() / blocks.size * blocks.size);
                    let offsets = (start as u64..).step_by(blocks.stretch);
                    for (bytes, offset) in whole.chunks(blocks.stretch).zip(offsets) {
                        file.write_blocks(bytes, offset).at("write", path)?;
                    }
                    Ok((subtree, tail.to_vec()))
                })
            })?;
            // Only the last stretch can end in the middle of a block.
            let (subtrees, tails): (_, Vec<_>) = done.into_iter().unzip();
            Ok((tails.concat(), Subtree::join(subtrees)))
        };
        if let Some(written) = self.try_direct(workspace, len as u64, direct)? {
            return Ok(written);
        }
        let (temp, mut file) = workspace.temp("object", Create::ReadOnly)?;
        let mut hasher = blake3::Hasher::new();
        for start in (0..len).step_by(HUGE_PAGE) {
            self.with_buffer(HUGE_PAGE.min(len - start), 0, |bytes| {
                stream.read_at(bytes, start)?;
                let write = || file.write(bytes).at("write", &temp.path);
                hashers.beside(|| hashing::update(&mut hasher, bytes), write)
            })?;
        }
        Ok(((temp, file), Digest::finish(&hasher)))
    }

    /// `fill` writes the whole blocks, and returns the bytes after them. `None` means that the file
    /// has to be written the plain way: only a real write shows whether direct I/O works.
    fn try_direct<T>(
        &self,
        workspace: &Workspace,
        len: u64,
        fill: impl FnOnce(&dyn DirectWriter, Blocks, &Path) -> Result<(Vec<u8>, T)>,
    ) -> Result<Option<(Written, T)>> {
        // Relaxed, here and below: a late reader only tries once more.
        let is_worth_it =
            |blocks: &Blocks| len >= blocks.least && !self.refused.load(Ordering::Relaxed);
        let Some(blocks) = workspace.root.disk.direct_blocks().filter(is_worth_it) else {
            return Ok(None);
        };
        let write = || {
            let temp = workspace.reserve("object");
            let file = workspace
                .root
                .disk
                .create_direct(&temp.path, len)
                .at("create", &temp.path)?;
            let (tail, more) = fill(&*file, blocks, &temp.path)?;
            let file = file
                .finish(&tail, len - tail.len() as u64)
                .at("write", &temp.path)?;
            Ok(((temp, file), more))
        };
        match write() {
            // EFAULT is for memory that the disk cannot reach, such as a device's.
            Err(Error::Storage { cause, .. })
                if is_unsupported(&cause) || cause.raw_os_error() == Some(libc::EFAULT) =>
            {
                self.refused.store(true, Ordering::Relaxed);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Gives `write` the bytes in one aligned piece: where they lie, or else in a copy.
    fn aligned(
        &self,
        pieces: &[&[u8]],
        blocks: Blocks,
        write: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if let [piece] = pieces
            && piece.as_ptr().addr().is_multiple_of(blocks.size)
        {
            return write(piece);
        }
        let len = pieces.iter().map(|piece| piece.len()).sum();
        self.with_buffer(len, blocks.stretch, |buffer| {
            let mut end = 0;
            for piece in pieces {
                buffer[end..end + piece.len()].copy_from_slice(piece);
                end += piece.len();
            }
            write(buffer)
        })
    }

    /// Lends `work` aligned memory of this length. Memory that is new has room for `least`.
    fn with_buffer<T>(
        &self,
        len: usize,
        least: usize,
        work: impl FnOnce(&mut [u8]) -> Result<T>,
    ) -> Result<T> {
        let spare = lock(&self.spare).pop().filter(|spare| spare.len() >= len);
        let mut buffer = spare.map_or_else(|| Buffer::paged(len.max(least)), Ok)?;
        let outcome = work(&mut buffer[..len]);
        lock(&self.spare).push(buffer);
        outcome
    }
}

fn write_segments(file: &mut dyn FileWriter, blob: &Blob) -> io::Result<()> {
    let mut gathered = Vec::new();
    for segment in &blob.0 {
        let alone = segment.len() >= GATHER_BELOW;
        if !gathered.is_empty() && (alone || gathered.len() >= SMALL_BYTES) {
            file.write(&gathered)?;
            gathered.clear();
        }
        match alone {
            true => file.write(segment)?,
            false => gathered.extend_from_slice(segment),
        }
    }
    if gathered.is_empty() {
        Ok(())
    } else {
        file.write(&gathered)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::store::Root;
    use crate::sys::env::Env;
    use crate::sys::sim::{Direct, Locks, Machine, Op};
    use crate::sys::stream::FileRange;
    use crate::test_support::noise;

    #[test]
    fn memory_for_copies_is_reused_only_once_it_is_free() {
        let writer = ObjectWriter::new(0).unwrap();
        let start = |rooms: &[BytesMut]| rooms[0].as_ptr();
        let first = start(&writer.room_for_copies(vec![3000, 0, 5000]));
        let in_use = writer.room_for_copies(vec![4000, 4000]);
        assert_eq!((start(&in_use), in_use[1].capacity()), (first, 4000));
        assert_ne!(start(&writer.room_for_copies(vec![4000])), first);
    }

    /// Writes and copies blobs of awkward sizes and cuts. Returns whether direct I/O was refused.
    fn round_trips(path: &Path, env: Env, threads: usize) -> bool {
        let root = Root::new(path, env).unwrap();
        root.disk.ensure_dir(&root.path).unwrap();
        root.disk.ensure_dir(&root.join("work")).unwrap();
        let (workspace, writer) = (
            Workspace::create(&root).unwrap(),
            ObjectWriter::new(threads).unwrap(),
        );
        let Blocks { size, stretch, .. } = root.disk.direct_blocks().unwrap();
        for len in [1, stretch, stretch + 1, 3 * stretch - 1, 2 * stretch + size] {
            let mut aligned = Buffer::paged(len).unwrap();
            aligned.copy_from_slice(&noise(len as u64, len));
            let bytes = Bytes::from_owner(aligned);
            for cut in [0, 1, len / 3, len - 1] {
                let blob = Blob(vec![bytes.slice(..cut), Bytes::new(), bytes.slice(cut..)]);
                let (written, file) = writer.write(&workspace, &blob).unwrap();
                written.seal(file).unwrap();
                let (source, hashers) = (
                    root.disk.open(&written.path).unwrap(),
                    hashing::pool(threads).unwrap(),
                );
                let source = FileRange::whole(&*source, &written.path).unwrap();
                let ((copy, file), copied) =
                    writer.write_stream(&workspace, &hashers, &source).unwrap();
                copy.seal(file).unwrap();
                assert!(
                    root.disk.read_prefix(&copy.path, u64::MAX).unwrap() == bytes,
                    "{len} cut at {cut}"
                );
                assert_eq!(copied, Digest::of(&bytes));

                let ((borrowed, file), digest) =
                    writer.write_stream(&workspace, &hashers, &blob).unwrap();
                borrowed.seal(file).unwrap();
                assert!(root.disk.read_prefix(&borrowed.path, u64::MAX).unwrap() == bytes);
                assert_eq!(digest, copied);
            }
        }
        assert_eq!(root.disk.list(&workspace.path).unwrap(), []);
        writer.refused.into_inner()
    }

    #[test]
    fn bytes_arrive_whole_on_the_real_disk_and_on_tmpfs() {
        const EXT4: u32 = 0xef53;
        let folder = tempfile::tempdir().unwrap();
        let refused = round_trips(folder.path(), Env::real(), 2);
        assert!(!refused || rustix::fs::statfs(folder.path()).unwrap().f_type as u32 != EXT4);
        if let Ok(shared) = tempfile::tempdir_in("/dev/shm") {
            assert!(round_trips(shared.path(), Env::real(), 2));
        }
    }

    #[test]
    fn refusal_at_the_first_write_falls_back_once_and_for_all() {
        let creations = |direct| {
            let process = Machine::new(Locks::Local).with_direct(direct).process();
            let calls = process.record();
            let refused = round_trips("/root".as_ref(), process.env(), 0);
            let count = lock(&calls)
                .iter()
                .filter(|call| call.op == Op::Create)
                .count();
            (refused, count)
        };
        assert_eq!(
            [Direct::Works, Direct::Refused].map(creations),
            [(false, 60), (true, 61)]
        );
    }
}
