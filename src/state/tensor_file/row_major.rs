//! Rearranges a tensor's data so that its last dimension is innermost.

use bytes::Bytes;

use crate::Result;
use crate::error::AbortCheck;
use crate::state::Tensor;
use crate::sys::buffer::Buffer;

/// The side of the square that is moved at a time, so that both its rows and its columns stay in
/// the cache.
const TILE: usize = 32;

/// One dimension: its length, and the elements between its neighbours in the source and the result.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    from: usize,
    to: usize,
}

/// The data in row-major order, shared if it already lies that way. `None` if it does not and
/// its elements share bytes.
pub(super) fn bytes(tensor: &Tensor, abort: AbortCheck) -> Result<Option<Bytes>> {
    let (shape, source) = (tensor.shape(), tensor.bytes());
    // Where a dimension of length 1 lies makes no difference.
    let mut order = tensor.order().to_vec();
    order.retain(|&dimension| shape[dimension] > 1);
    if source.is_empty() || order.is_sorted() {
        return Ok(Some(tensor.to_bytes()));
    }
    let gather = match tensor.dtype().bits() {
        8 => gather::<1>,
        16 => gather::<2>,
        32 => gather::<4>,
        64 => gather::<8>,
        _ => return Ok(None),
    };
    let mut axes: Vec<_> = (order.iter().enumerate())
        .map(|(i, &dimension)| Axis {
            len: shape[dimension],
            from: order[i + 1..].iter().map(|&inner| shape[inner]).product(),
            to: shape[dimension + 1..].iter().product(),
        })
        .collect();
    // Last come the two that are innermost on one side or the other.
    axes.sort_by_key(|axis| (axis.to == 1, axis.from == 1));
    let mut result = Buffer::zeroed(source.len())?;
    gather(source, &mut result, &axes, abort)?;
    Ok(Some(Bytes::from_owner(result)))
}

/// Moves elements of `N` bytes. There are at least two axes.
fn gather<const N: usize>(
    source: &[u8],
    result: &mut [u8],
    axes: &[Axis],
    abort: AbortCheck,
) -> Result<()> {
    match *axes {
        [rows, columns] => {
            let (source, result) = (source.as_chunks::<N>().0, result.as_chunks_mut::<N>().0);
            for top in (0..rows.len).step_by(TILE) {
                for left in (0..columns.len).step_by(TILE) {
                    abort()?;
                    for r in top..rows.len.min(top + TILE) {
                        for c in left..columns.len.min(left + TILE) {
                            result[r * rows.to + c * columns.to] =
                                source[r * rows.from + c * columns.from];
                        }
                    }
                }
            }
        }
        [outer, ref inner @ ..] => {
            for i in 0..outer.len {
                let (from, to) = (i * outer.from * N, i * outer.to * N);
                gather::<N>(&source[from..], &mut result[to..], inner, abort)?;
            }
        }
        [] => {}
    }
    Ok(())
}
