//! A row-major `f32` matrix, and its products.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

/// How many rows of a product one thread computes at a time.
const CHUNK_ROWS: usize = 256;

/// Activations have a row for each token; weights have a row for each output.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    pub cols: usize,
    pub data: Vec<f32>,
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        let data = vec![0.0; rows * cols];
        Self { cols, data }
    }

    pub fn rows(&self) -> usize {
        self.data.len() / self.cols
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.data[index * self.cols..][..self.cols]
    }

    /// `self · weightᵀ`: the outputs of a linear layer for these inputs.
    pub fn mul_transposed(&self, weight: &Matrix) -> Matrix {
        let mut out = Matrix::zeros(self.rows(), weight.rows());
        self.add_mul_transposed(weight, &mut out.data);
        out
    }

    /// `out += self · weightᵀ`.
    pub fn add_mul_transposed(&self, weight: &Matrix, out: &mut [f32]) {
        let outputs = weight.rows();
        let weight = view(&weight.data, weight.cols).transpose();
        out.par_chunks_mut(CHUNK_ROWS * outputs)
            .zip(self.data.par_chunks(CHUNK_ROWS * self.cols))
            .for_each(|(out, x)| add_product(view_mut(out, outputs), view(x, self.cols), weight));
    }
}

pub fn view(data: &[f32], cols: usize) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(data, data.len() / cols, cols)
}

pub fn view_mut(data: &mut [f32], cols: usize) -> MatMut<'_, f32> {
    let rows = data.len() / cols;
    MatMut::from_row_major_slice_mut(data, rows, cols)
}

/// `out += a · b`, on this thread.
pub fn add_product(out: MatMut<'_, f32>, a: MatRef<'_, f32>, b: MatRef<'_, f32>) {
    // The kernels are fastest for a column-major result. Ours is row-major, so compute its transpose.
    let (out, a, b) = (out.transpose_mut(), b.transpose(), a.transpose());
    matmul(out, Accum::Add, a, b, 1.0, Par::Seq);
}

pub fn all_finite(values: &[f32]) -> bool {
    // No early exit, so that the loop is vectorized.
    values.iter().fold(true, |all, v| all & v.is_finite())
}
