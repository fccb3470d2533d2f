//! Hashing memory and files, on as many threads as there are.

use std::io;
use std::path::Path;

use blake3::hazmat::{
    ChainingValue, HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root,
};

use super::format::digest::{Digest, ObjectRef};
use crate::Result;
use crate::error::{AbortCheck, IoContext};
use crate::limits::UNINTERRUPTED_BYTES;
use crate::sys::buffer::{Buffer, HUGE_PAGE};
use crate::sys::disk::FileReader;
use crate::sys::pool::Pool;

/// Below this, handing bytes to other threads costs more than it saves.
const PARALLEL_BYTES: usize = 128 << 10;

/// How much of a file is held at once: enough to share out, and little enough to stay in cache.
pub(super) const CHUNK_BYTES: u64 = 256 << 10;
/// How much is held while a file is copied: aligned memory, for fewer and larger writes.
const COPY_BYTES: u64 = HUGE_PAGE as u64;

/// BLAKE3 is several times faster on pieces that begin and end at multiples of this.
const ALIGNED_BYTES: usize = 64 << 10;

/// The threads that hash. With none, the caller does all the work.
pub(crate) fn pool(threads: usize) -> Result<Pool> {
    Pool::new("stepkeep-hash", threads)
}

/// Hashes a whole file.
pub(crate) fn hash_file(pool: &Pool, file: &dyn FileReader, path: &Path) -> Result<ObjectRef> {
    stream(pool, file, path, file.len().at("read", path)?, |_| Ok(()))
}

/// Hashes a file that must have the length `len`, while `sink` takes each chunk on the calling thread.
pub(crate) fn stream(
    pool: &Pool,
    file: &dyn FileReader,
    path: &Path,
    len: u64,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<ObjectRef> {
    let mut hasher = blake3::Hasher::new();
    read_chunks(file, path, len, COPY_BYTES, |chunk| {
        pool.beside(|| update(&mut hasher, chunk), || sink(chunk))
    })?;
    // Also catches files whose length says nothing, as in `/proc`.
    if file.read_at(&mut [0], len).is_ok() {
        let cause = io::Error::other("it grew while it was read");
        return Err(cause).at("read", path);
    }
    let digest = Digest::finish(&hasher);
    Ok(ObjectRef { digest, len })
}

/// Passes the first `len` bytes of a file to `each`, a chunk at a time.
pub(super) fn read_chunks(
    file: &dyn FileReader,
    path: &Path,
    len: u64,
    chunk: u64,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = Buffer::zeroed(len.min(chunk) as usize)?;
    for offset in (0..len).step_by(chunk as usize) {
        let part = &mut buffer[..(len - offset).min(chunk) as usize];
        file.read_at(part, offset).at("read", path)?;
        each(part)?;
    }
    Ok(())
}

/// Hashes on all threads of the pool that the caller is on, or alone if it is on none.
pub(crate) fn update(hasher: &mut blake3::Hasher, bytes: &[u8]) {
    if bytes.len() >= PARALLEL_BYTES && rayon::current_thread_index().is_some() {
        hasher.update_rayon(bytes);
    } else {
        hasher.update(bytes);
    }
}

/// The digest of `segments` laid end to end, hashed as by [`update`].
pub(crate) fn digest(segments: &[impl AsRef<[u8]>], abort: AbortCheck) -> Result<Digest> {
    let (mut hasher, mut gathered) = (blake3::Hasher::new(), Vec::new());
    for (segment, left) in segments.iter().zip((0..segments.len()).rev()) {
        abort()?;
        let mut segment = segment.as_ref();
        if !gathered.is_empty() {
            let (first, rest) = segment.split_at(segment.len().min(ALIGNED_BYTES - gathered.len()));
            gathered.extend_from_slice(first);
            if gathered.len() < ALIGNED_BYTES {
                continue;
            }
            hasher.update(&gathered);
            gathered.clear();
            segment = rest;
        }
        let spare = if left == 0 {
            0
        } else {
            segment.len() % ALIGNED_BYTES
        };
        let (whole, rest) = segment.split_at(segment.len() - spare);
        // As much for each thread, so that a large pool is kept busy.
        let threads = rayon::current_thread_index().map_or(1, |_| rayon::current_num_threads());
        for piece in whole.chunks(UNINTERRUPTED_BYTES * threads.next_power_of_two()) {
            abort()?;
            update(&mut hasher, piece);
        }
        gathered.extend_from_slice(rest);
    }
    Ok(Digest::finish(hasher.update(&gathered)))
}

/// The hash of one piece of an object, for pieces that are hashed in any order. All but the last
/// have one length, which is a power of two and at least [`blake3::CHUNK_LEN`].
pub(crate) struct Subtree(ChainingValue);

impl Subtree {
    pub(crate) fn of(piece: &[u8], offset: u64, object_len: usize) -> Self {
        if piece.len() == object_len {
            return Self(blake3::hash(piece).into());
        }
        let mut hasher = blake3::Hasher::new();
        Self(
            hasher
                .set_input_offset(offset)
                .update(piece)
                .finalize_non_root(),
        )
    }

    /// The digest of the object that has these pieces.
    pub(crate) fn join(mut level: Vec<Self>) -> Digest {
        loop {
            let parent = |pair: &[Self]| match pair {
                [left, right] => Self(merge_subtrees_non_root(&left.0, &right.0, Mode::Hash)),
                odd => Self(odd[0].0),
            };
            level = match &level[..] {
                [] => return Digest::of(&[]),
                [only] => return Digest::from_hash(only.0),
                [left, right] => {
                    return Digest::from_hash(merge_subtrees_root(&left.0, &right.0, Mode::Hash));
                }
                more => more.chunks(2).map(parent).collect(),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtrees_join_to_the_digest_of_the_whole() {
        let size = 2 * blake3::CHUNK_LEN;
        for len in (1..20 * size).step_by(size / 2 - 1).chain([size, 4 * size]) {
            let bytes = crate::test_support::noise(0, len);
            let pieces = bytes.chunks(size).zip((0..).step_by(size));
            let subtrees = pieces.map(|(piece, offset)| Subtree::of(piece, offset, len));
            assert_eq!(
                Subtree::join(subtrees.collect()),
                Digest::of(&bytes),
                "{len}"
            );
        }
    }

    #[test]
    fn digest_gives_up_in_the_middle_of_a_large_segment() {
        let looks = std::sync::atomic::AtomicUsize::new(0);
        let abort = || match looks.fetch_add(1, std::sync::atomic::Ordering::SeqCst) {
            0..2 => Ok(()),
            _ => Err(crate::Error::aborted("hash")),
        };
        let error = digest(&[vec![0; 3 * UNINTERRUPTED_BYTES]], &abort).unwrap_err();
        assert!(error.is_interruption());
    }

    #[test]
    fn digest_does_not_depend_on_the_cuts() {
        let bytes = crate::test_support::noise(0, 5 * ALIGNED_BYTES + 7);
        for seed in 0..200 {
            let (mut rng, mut rest, mut segments) =
                (fastrand::Rng::with_seed(seed), &bytes[..], vec![]);
            while !rest.is_empty() {
                let len = [0, 1, ALIGNED_BYTES, rng.usize(..3 * ALIGNED_BYTES)][rng.usize(..4)];
                segments.extend(rest.split_off(..len.min(rest.len())));
            }
            assert_eq!(
                digest(&segments, &|| Ok(())).unwrap(),
                Digest::of(&bytes),
                "seed {seed}"
            );
        }
    }
}
