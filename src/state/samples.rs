//! Which elements of a tensor the fingerprints of a tracked model are taken of. It is part of the format.

/// How many elements the window has, and how many are scattered.
pub const SAMPLES: usize = 256;

/// The three runs of a tensor's fingerprint as (first element, step, count): a window in the middle,
/// scattered elements, and all. A run that is not taken is empty.
pub fn runs(count: usize, whole: bool) -> [(usize, usize, usize); 3] {
    let (none, all) = ((0, 1, 0), (0, 1, count));
    if count <= 2 * SAMPLES {
        return [none, none, all];
    }
    let scattered = (0, count / SAMPLES, SAMPLES);
    let window = ((count - SAMPLES) / 2, 1, SAMPLES);
    [window, scattered, if whole { all } else { none }]
}

/// The position of a scattered element. Equal distances could meet only a few columns of a matrix.
#[inline]
pub fn position(index: usize, step: usize) -> usize {
    let fraction = (index as u64).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    index * step + ((u128::from(fraction) * step as u128) >> 64) as usize
}
