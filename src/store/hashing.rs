//! Hashing memory and files, on as many threads as there are.

use std::path::Path;

use blake3::hazmat::{
    ChainingValue, HasherExt, Mode, merge_subtrees_non_root, merge_subtrees_root,
};
use rayon::prelude::*;

use super::format::digest::{Digest, ObjectRef};
use crate::Result;
use crate::error::AbortCheck;
use crate::limits::UNINTERRUPTED_BYTES;
use crate::sys::buffer::{Buffer, HUGE_PAGE};
use crate::sys::disk::FileReader;
use crate::sys::pool::Pool;
use crate::sys::stream::{FileRange, Stream};

/// Below this, handing bytes to other threads costs more than it saves.
const PARALLEL_BYTES: usize = 128 << 10;

/// How much is read at once only to be hashed: little enough to stay in the cache.
const CHUNK_BYTES: usize = 256 << 10;
/// How much one thread reads and hashes in a row. Two threads then never fill one huge page.
const PIECE_BYTES: usize = HUGE_PAGE;

/// BLAKE3 is several times faster on pieces that begin and end at multiples of this.
const ALIGNED_BYTES: usize = 64 << 10;

/// The threads that hash. With none, the caller does all the work.
pub(crate) fn pool(threads: usize) -> Result<Pool> {
    Pool::new("stepkeep-hash", threads)
}

/// Hashes a whole file.
pub(crate) fn hash_file(pool: &Pool, file: &dyn FileReader, path: &Path) -> Result<ObjectRef> {
    let whole = FileRange::whole(file, path)?;
    let (digest, len) = (pool.install(|| read(&whole, Vec::new()))?, whole.len);
    whole.check_end().map(|()| ObjectRef { digest, len })
}

/// Reads all of a stream and returns its digest, on all threads of the pool that the caller is on.
/// The bytes go into `targets`, end to end, which either hold them all or are none.
pub(crate) fn read(stream: &dyn Stream, targets: Vec<&mut [u8]>) -> Result<Digest> {
    let len = stream.len();
    let mut pieces: Vec<Vec<&mut [u8]>> = Vec::new();
    pieces.resize_with(len.div_ceil(PIECE_BYTES), Vec::new);
    let mut offset = 0;
    for mut target in targets {
        while let Some(chunk @ [_, ..]) =
            target.split_off_mut(..target.len().min(PIECE_BYTES - offset % PIECE_BYTES))
        {
            let piece = &mut pieces[offset / PIECE_BYTES];
            offset += chunk.len();
            piece.push(chunk);
        }
    }
    let each = |(number, chunks)| read_piece(stream, number * PIECE_BYTES, chunks);
    let subtrees: Result<_> = match pieces.len() > 1 && rayon::current_thread_index().is_some() {
        true => pieces.into_par_iter().enumerate().map(each).collect(),
        false => pieces.into_iter().enumerate().map(each).collect(),
    };
    subtrees.map(Subtree::join)
}

/// Reads the piece at `start` into `chunks`, or through a buffer if there are none.
fn read_piece(stream: &dyn Stream, start: usize, chunks: Vec<&mut [u8]>) -> Result<Subtree> {
    let (all, mut hasher) = (stream.len(), blake3::Hasher::new());
    let len = PIECE_BYTES.min(all - start);
    hasher.set_input_offset(start as u64);
    let mut take = |chunk: &mut [u8]| {
        stream.read_at(chunk, start + hasher.count() as usize)?;
        hasher.update(chunk);
        Result::<()>::Ok(())
    };
    if chunks.is_empty() {
        let mut buffer = Buffer::zeroed(len.min(CHUNK_BYTES))?;
        for done in (0..len).step_by(CHUNK_BYTES) {
            take(&mut buffer[..CHUNK_BYTES.min(len - done)])?;
        }
    }
    chunks.into_iter().try_for_each(take)?;
    Ok(Subtree::finish(&hasher, all))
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
        let mut hasher = blake3::Hasher::new();
        Self::finish(hasher.set_input_offset(offset).update(piece), object_len)
    }

    fn finish(hasher: &blake3::Hasher, object_len: usize) -> Self {
        match hasher.count() == object_len as u64 {
            true => Self(hasher.finalize().into()),
            false => Self(hasher.finalize_non_root()),
        }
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
    fn read_fills_targets_of_any_cuts_and_gives_the_digest_on_any_pool() {
        let mut rng = fastrand::Rng::with_seed(0);
        for len in [0, 1, CHUNK_BYTES, PIECE_BYTES, 2 * PIECE_BYTES + 7] {
            let bytes = crate::test_support::noise(0, len);
            let blob = crate::store::Blob::from(bytes.clone());
            for pool in [0, 3].map(|threads| pool(threads).unwrap()) {
                let mut copy = vec![0; len];
                let (mut rest, mut targets) = (&mut copy[..], vec![&mut [][..]]);
                while !rest.is_empty() {
                    let cut = rng.usize(..2 * CHUNK_BYTES).min(rest.len());
                    targets.extend(rest.split_off_mut(..cut));
                }
                for targets in [targets, Vec::new()] {
                    let digest = pool.install(|| read(&blob, targets)).unwrap();
                    assert_eq!(digest, Digest::of(&bytes), "{len}");
                }
                assert!(copy == bytes);
            }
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
