//! Short digests of tensors, by which `run.track` finds what a step has changed.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::{LazyLock, Mutex, mpsc};

use pyo3::prelude::*;
use stepkeep::Digest;
use stepkeep::state::samples::{SAMPLES, position, runs};

use crate::runtime::blocking::lock;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// `count` elements of `size` bytes, one in each stretch of `step`: (address, size, count, step).
pub(crate) type Elements = (usize, usize, usize, usize);

/// A thread takes this many runs at a time, or fewer that hold `BATCH_BYTES`.
const BATCH: usize = 1024;
const BATCH_BYTES: usize = 2 << 20;

/// See [`runs`].
#[pyfunction]
pub(crate) fn samples(count: usize, whole: bool) -> [(usize, usize, usize); 3] {
    runs(count, whole)
}

/// Where the scattered elements lie, for a tensor that only torch can read.
#[pyfunction]
pub(crate) fn positions(step: usize) -> Vec<usize> {
    (0..SAMPLES).map(|index| position(index, step)).collect()
}

/// The first 8 bytes of the BLAKE3 of each run of elements, as a little-endian number, or 0 if
/// the run is empty.
#[pyfunction]
pub(crate) fn digests(py: Python, runs: Vec<Elements>) -> Vec<u64> {
    digests_while(py, short_blake3, |add| runs.into_iter().for_each(add))
}

fn short_blake3(bytes: &[u8]) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = *Digest::of(bytes).as_bytes();
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}

/// The digests of the runs that `name_runs` adds. The other cores hash them while it goes on.
pub(crate) fn digests_while(
    py: Python,
    hash: fn(&[u8]) -> u64,
    name_runs: impl FnOnce(&mut dyn FnMut(Elements)),
) -> Vec<u64> {
    let (sender, receiver) = mpsc::channel::<(usize, Vec<Elements>)>();
    let (receiver, hashed) = (Mutex::new(receiver), Mutex::new(BTreeMap::new()));
    let drain = || {
        let mut gathered = Vec::new();
        for (position, runs) in std::iter::from_fn(|| lock(&receiver).recv().ok()) {
            let digests = runs
                .into_iter()
                .map(|run| digest_of(run, hash, &mut gathered));
            let digests: Vec<u64> = digests.collect();
            lock(&hashed).insert(position, digests);
        }
    };
    std::thread::scope(|scope| {
        let (sender, mut batch, mut bytes, mut sent) = (sender, Vec::new(), 0, 0);
        name_runs(&mut |run| {
            if batch.len() == BATCH || bytes >= BATCH_BYTES {
                let _ = sender.send((sent, std::mem::take(&mut batch)));
                (bytes, sent) = (0, sent + 1);
                if sent < *CORES {
                    // If no thread can be had, this one does that work too.
                    let _ = std::thread::Builder::new().spawn_scoped(scope, drain);
                }
            }
            bytes += run.1 * run.2;
            batch.push(run);
        });
        let _ = sender.send((sent, batch));
        drop(sender);
        py.detach(drain);
    });
    let hashed = std::mem::take(&mut *lock(&hashed));
    hashed.into_values().flatten().collect()
}

fn digest_of(
    (address, size, count, step): Elements,
    hash: fn(&[u8]) -> u64,
    gathered: &mut Vec<u8>,
) -> u64 {
    if count == 0 {
        return 0;
    }
    let len = count * step * size;
    // SAFETY: the package names elements of a dense CPU tensor whose storage it keeps alive during
    // the call. A write by another thread can only change the digest.
    let memory: &[u8] =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) };
    hash(match (step, size) {
        (1, _) => memory,
        (_, 1) => gather::<1>(memory, step, gathered),
        (_, 2) => gather::<2>(memory, step, gathered),
        (_, 4) => gather::<4>(memory, step, gathered),
        _ => gather::<8>(memory, step, gathered),
    })
}

/// With the size a constant, the reads overlap, which hides most of their cache misses.
fn gather<'a, const SIZE: usize>(memory: &[u8], step: usize, into: &'a mut Vec<u8>) -> &'a [u8] {
    into.clear();
    let elements = memory.as_chunks::<SIZE>().0;
    for index in 0..elements.len() / step {
        into.extend_from_slice(&elements[position(index, step)]);
    }
    into
}
