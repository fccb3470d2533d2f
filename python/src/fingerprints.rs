//! Short digests of tensors, by which `run.track` finds what a step has changed.

#![allow(unsafe_code)]

use std::num::NonZero;
use std::sync::{LazyLock, Mutex};

use pyo3::prelude::*;
use stepkeep::Digest;

static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// `count` elements of `size` bytes, `step` elements apart: (address, size, count, step).
type Elements = (usize, usize, usize, usize);

/// The first 8 bytes of the BLAKE3 of each run of elements, as a little-endian number, or 0 if
/// the run is empty.
#[pyfunction]
pub(crate) fn digests(py: Python, runs: Vec<Elements>) -> Vec<u64> {
    let mut digests = vec![0; runs.len()];
    let each = runs.len().div_ceil(*CORES).max(1024);
    let work = |(runs, digests): (&[Elements], &mut [u64])| {
        let mut gathered = Vec::new();
        for (run, digest) in runs.iter().zip(digests) {
            *digest = digest_of(*run, &mut gathered);
        }
    };
    py.detach(|| {
        let shares = Mutex::new(runs.chunks(each).zip(digests.chunks_mut(each)));
        let next = || crate::worker::lock(&shares).next();
        let drain = || std::iter::from_fn(next).for_each(work);
        std::thread::scope(|scope| {
            for _ in 1..runs.len().div_ceil(each) {
                // If no thread can be had, this one does that share too.
                let _ = std::thread::Builder::new().spawn_scoped(scope, drain);
            }
            drain();
        });
    });
    digests
}

fn digest_of((address, size, count, step): Elements, gathered: &mut Vec<u8>) -> u64 {
    if count == 0 {
        return 0;
    }
    let len = ((count - 1) * step + 1) * size;
    // SAFETY: the package names elements of a dense CPU tensor that it keeps alive during the
    // call, and its contract is that no other thread changes a tensor at a boundary.
    let memory: &[u8] =
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) };
    let bytes = match (step, size) {
        (1, _) => memory,
        (_, 1) => gather::<1>(memory, step, gathered),
        (_, 2) => gather::<2>(memory, step, gathered),
        (_, 4) => gather::<4>(memory, step, gathered),
        _ => gather::<8>(memory, step, gathered),
    };
    let [a, b, c, d, e, f, g, h, ..] = *Digest::of(bytes).as_bytes();
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}

/// With the size a constant, the reads overlap, which hides most of their cache misses.
fn gather<'a, const SIZE: usize>(memory: &[u8], step: usize, into: &'a mut Vec<u8>) -> &'a [u8] {
    into.clear();
    for element in memory.as_chunks::<SIZE>().0.iter().step_by(step) {
        into.extend_from_slice(element);
    }
    into
}
