//! GPTQ: rounding a linear layer so that its outputs, rather than its weights, change least.
//!
//! With inputs `X` and `H = XᵀX = LLᵀ`, weight errors `E` cost `‖EL‖²`. Column `j` of `EL` involves
//! only columns `j..` of `E`. So the columns are rounded from last to first, and each aims at its
//! weight plus `Σ eᵢ·Lᵢⱼ/Lⱼⱼ` over the columns done so far. This gives what GPTQ's usual form
//! with the inverse of `H` gives, from one factorization.

use std::cmp::Ordering;

use anyhow::{Context, Result, ensure};
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::{Mat, Par};
use half::f16;
use rayon::prelude::*;

use super::grid::Grid;
use super::matrix::{Matrix, add_product, all_finite, view, view_mut};

/// Each element of the Hessian's diagonal is raised by this share of the diagonal's mean.
pub const DAMPING: f64 = 0.05;
/// How many tokens are added to a Hessian at a time.
const BATCH_TOKENS: usize = 2048;
/// How many rows, of a Hessian or of weights, one thread takes at a time.
const CHUNK_ROWS: usize = 64;
/// How many columns are rounded between two matrix products.
const BLOCK_COLUMNS: usize = 32;

/// The damped Hessian of a linear layer's inputs, after its Cholesky factorization. Linear layers
/// with the same inputs share one.
pub struct FactoredHessian {
    /// The damped diagonal of the Hessian: how much each input's weights matter.
    diagonal: Vec<f32>,
    /// The inputs, sorted by their diagonal. Rounding starts at the end, with those that matter most.
    order: Vec<usize>,
    /// `Lᵢⱼ/Lⱼⱼ` below the diagonal, with rows and columns in `order`.
    factor: Mat<f32>,
}

/// A rounded weight matrix, with a row for each output.
pub struct Rounded {
    pub inputs: usize,
    pub codes: Vec<u8>,
    pub scales: Vec<f16>,
}

impl FactoredHessian {
    /// Factors the Hessian of the given rows of `inputs`.
    pub fn new(inputs: &Matrix, rows: &[usize]) -> Result<Self> {
        let n = inputs.cols;
        let hessian = hessian(inputs, rows);
        ensure!(all_finite(&hessian.data), "its inputs overflow f32");
        let at = |i: usize, j: usize| hessian.data[i.max(j) * n + i.min(j)];
        let mut order: Vec<usize> = (0..n).collect();
        order.sort_by(|&a, &b| at(a, a).total_cmp(&at(b, b)));
        let mean: f32 = (0..n).map(|i| at(i, i) / n as f32).sum();
        // If every input is zero, any positive damping will do: GPTQ then rounds to nearest.
        let mean = if mean.is_normal() { mean } else { 1.0 };

        // Few tokens show correlations that are only noise, of about this size. Raising the
        // diagonal by as much keeps the rounding from being fitted to them.
        let noise = (n as f32 / rows.len().max(1) as f32).sqrt();
        let damped = |i| at(i, i) * (1.0 + noise) + DAMPING as f32 * mean;
        let diagonal: Vec<f32> = (0..n).map(damped).collect();

        let mut factor = Mat::from_fn(n, n, |i, j| match i.cmp(&j) {
            Ordering::Less => 0.0,
            Ordering::Equal => diagonal[order[i]],
            Ordering::Greater => at(order[i], order[j]),
        });
        let scratch = cholesky_in_place_scratch::<f32>(n, Par::Seq, Default::default());
        let mut scratch = MemBuffer::new(scratch);
        let (stack, no_regularization) = (MemStack::new(&mut scratch), Default::default());
        cholesky_in_place(
            factor.as_mut(),
            no_regularization,
            Par::Seq,
            stack,
            Default::default(),
        )
        .context("its Hessian is not positive definite")?;
        for j in 0..n {
            let column = &mut factor.col_as_slice_mut(j)[j..];
            let pivot = column[0];
            column.iter_mut().for_each(|l| *l /= pivot);
        }
        Ok(Self {
            diagonal,
            order,
            factor,
        })
    }

    /// Rounds `weight` in place, and returns its codes.
    ///
    /// The scales come from the original weights, so the groups stay runs of neighbouring
    /// inputs although the columns are rounded in another order.
    pub fn round(&self, weight: &mut Matrix, grid: Grid) -> Result<Rounded> {
        let inputs = weight.cols;
        let groups = weight.data.par_chunks(grid.group_size).enumerate();
        let importance = |index: usize| &self.diagonal[index * grid.group_size % inputs..];
        let scales: Vec<f16> = groups
            .map(|(i, group)| grid.scale(group, importance(i)))
            .collect();
        let fit = scales.iter().all(|scale| scale.is_finite());
        ensure!(fit, "its weights are too large for f16 scales");
        let mut codes = vec![0; weight.data.len()];
        (weight.data.par_chunks_mut(CHUNK_ROWS * inputs))
            .zip(codes.par_chunks_mut(CHUNK_ROWS * inputs))
            .zip(scales.par_chunks(CHUNK_ROWS * inputs / grid.group_size))
            .for_each(|((weight, codes), scales)| self.round_rows(weight, codes, scales, grid));
        Ok(Rounded {
            inputs,
            codes,
            scales,
        })
    }

    fn round_rows(&self, weight: &mut [f32], codes: &mut [u8], scales: &[f16], grid: Grid) {
        let n = self.order.len();
        let (rows, groups) = (weight.len() / n, n / grid.group_size);
        // Row `j` is for input `order[j]`: its correction before it is rounded, and its error after.
        let mut errors = vec![0.0f32; n * rows];
        for start in (0..n).step_by(BLOCK_COLUMNS).rev() {
            let end = n.min(start + BLOCK_COLUMNS);
            let (block, done) = errors[start * rows..].split_at_mut((end - start) * rows);
            let weights = self.factor.submatrix(end, start, n - end, end - start);
            add_product(view_mut(block, rows), weights.transpose(), view(done, rows));
            for j in (start..end).rev() {
                let (this, done) = block[(j - start) * rows..].split_at_mut(rows);
                let weights = &self.factor.col_as_slice(j)[j + 1..];
                for (errors, weight) in done.chunks(rows).zip(weights) {
                    (this.iter_mut().zip(errors))
                        .for_each(|(correction, e)| *correction += weight * e);
                }
                let input = self.order[j];
                let group = input / grid.group_size;
                for (row, slot) in this.iter_mut().enumerate() {
                    let at = row * n + input;
                    let scale = scales[row * groups + group].to_f32();
                    let (code, value) = grid.round(weight[at] + *slot, scale);
                    (*slot, weight[at], codes[at]) = (weight[at] - value, value, code);
                }
            }
        }
    }
}

/// The lower triangle of `XᵀX`, where `X` is the given rows of `inputs`.
fn hessian(inputs: &Matrix, rows: &[usize]) -> Matrix {
    let n = inputs.cols;
    let mut hessian = Matrix::zeros(n, n);
    let mut batch = Vec::new();
    for rows in rows.chunks(BATCH_TOKENS) {
        batch.clear();
        (rows.iter()).for_each(|&row| batch.extend_from_slice(inputs.row(row)));
        let x = view(&batch, n);
        let chunks = hessian.data.par_chunks_mut(CHUNK_ROWS * n).enumerate();
        chunks.with_max_len(1).for_each(|(index, chunk)| {
            let (start, len) = (index * CHUNK_ROWS, chunk.len() / n);
            let out = view_mut(chunk, n).subcols_mut(0, start + len);
            add_product(
                out,
                x.subcols(start, len).transpose(),
                x.subcols(0, start + len),
            );
        });
    }
    hessian
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(rows: usize, cols: usize, seed: u64) -> Matrix {
        let mut rng = fastrand::Rng::with_seed(seed);
        let data = (0..rows * cols).map(|_| rng.f32() - 0.5).collect();
        Matrix { cols, data }
    }

    /// Rounding to nearest, on the same scales.
    fn plainly_rounded(weight: &Matrix, scales: &[f16], grid: Grid) -> Matrix {
        let mut rounded = weight.clone();
        for (group, scale) in rounded.data.chunks_mut(grid.group_size).zip(scales) {
            group
                .iter_mut()
                .for_each(|w| *w = grid.round(*w, scale.to_f32()).1);
        }
        rounded
    }

    fn gptq(inputs: &Matrix, weight: &mut Matrix, grid: Grid) -> Result<Rounded> {
        let rows: Vec<usize> = (0..inputs.rows()).collect();
        FactoredHessian::new(inputs, &rows)?.round(weight, grid)
    }

    const GRID: Grid = Grid {
        bits: 4,
        group_size: 40,
    };

    #[test]
    fn gptq_beats_plain_rounding_on_inputs_that_it_has_not_seen() {
        // Mixing correlates the inputs, as in a real model. No size is a multiple of a chunk.
        let mixing = random(200, 100, 1);
        let seen = random(2500, 100, 2).mul_transposed(&mixing);
        let unseen = random(300, 100, 3).mul_transposed(&mixing);
        let weight = random(72, 200, 4);
        let exact = unseen.mul_transposed(&weight).data;
        let error = |rounded: &Matrix| -> f32 {
            let outputs = unseen.mul_transposed(rounded).data;
            let pairs = outputs.iter().zip(&exact);
            pairs.map(|(a, b)| (a - b) * (a - b)).sum()
        };
        for bits in [4, 8] {
            let grid = Grid { bits, ..GRID };
            let mut ours = weight.clone();
            let scales = gptq(&seen, &mut ours, grid).unwrap().scales;
            let (ours, plain) = (
                error(&ours),
                error(&plainly_rounded(&weight, &scales, grid)),
            );
            assert!(ours < 0.5 * plain, "{bits} bits: {ours} against {plain}");
        }
    }

    #[test]
    fn the_codes_stand_for_the_weights_that_feed_the_next_layer() {
        let mut weight = random(72, 80, 1);
        let rounded = gptq(&random(50, 80, 2), &mut weight, GRID).unwrap();
        for (i, &value) in weight.data.iter().enumerate() {
            let scale = rounded.scales[i / 40].to_f32();
            assert_eq!((f32::from(rounded.codes[i]) - 8.0) * scale, value);
        }
    }

    #[test]
    fn inputs_that_are_all_zero_leave_plain_rounding() {
        let (weight, mut ours) = (random(8, 80, 1), random(8, 80, 1));
        let rounded = gptq(&Matrix::zeros(16, 80), &mut ours, GRID).unwrap();
        assert_eq!(ours, plainly_rounded(&weight, &rounded.scales, GRID));
    }

    #[test]
    fn overflow_is_an_error() {
        let (mut huge, mut fine) = (random(8, 80, 1), random(8, 80, 2));
        huge.data[0] = 1e30;
        let error = gptq(&huge, &mut fine, GRID).err().unwrap();
        assert!(error.to_string().contains("inputs overflow"));
        let error = gptq(&fine, &mut huge, GRID).err().unwrap();
        assert!(error.to_string().contains("too large for f16"));
    }
}
