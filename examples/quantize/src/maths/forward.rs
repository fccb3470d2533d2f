//! The forward pass of one Llama decoder layer.

use anyhow::Result;
use rayon::prelude::*;

use super::matrix::{Matrix, add_product, view, view_mut};

/// The settings that are the same in every decoder layer of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerConfig {
    pub head_dim: usize,
    pub norm_eps: f32,
    /// Radians per position, for each of a head's `head_dim / 2` pairs.
    pub frequencies: Vec<f32>,
}

pub struct Linear {
    pub name: String,
    pub weight: Matrix,
}

pub struct Layer {
    pub attention_norm: Vec<f32>,
    pub mlp_norm: Vec<f32>,
    /// Query, key, value, output, gate, up and down.
    pub linears: [Linear; 7],
}

impl Layer {
    /// The layer's output for `hidden`, which holds sequences of `seq_len` tokens.
    ///
    /// `on_inputs` gets each set of linear layers with the inputs that they share, and may change
    /// their weights before they are applied. So each is fitted to the inputs that it will get
    /// from its quantized predecessors.
    pub fn forward(
        self,
        config: &LayerConfig,
        hidden: &[f32],
        seq_len: usize,
        mut on_inputs: impl FnMut(&Matrix, &mut [&mut Linear]) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let [mut q, mut k, mut v, mut o, mut gate, mut up, mut down] = self.linears;

        let mut x = rms_norm(hidden, &self.attention_norm, config.norm_eps);
        on_inputs(&x, &mut [&mut q, &mut k, &mut v])?;
        x = attention(
            [q, k, v].map(|l| x.mul_transposed(&l.weight)),
            config,
            seq_len,
        );
        on_inputs(&x, &mut [&mut o])?;
        let mut hidden = hidden.to_vec();
        x.add_mul_transposed(&o.weight, &mut hidden);

        x = rms_norm(&hidden, &self.mlp_norm, config.norm_eps);
        on_inputs(&x, &mut [&mut gate, &mut up])?;
        x = swiglu(x.mul_transposed(&gate.weight), x.mul_transposed(&up.weight));
        on_inputs(&x, &mut [&mut down])?;
        x.add_mul_transposed(&down.weight, &mut hidden);
        Ok(hidden)
    }
}

fn rms_norm(hidden: &[f32], weight: &[f32], eps: f32) -> Matrix {
    let (cols, mut data) = (weight.len(), hidden.to_vec());
    data.par_chunks_mut(cols).for_each(|row| {
        let mean_square = row.iter().map(|x| x * x).sum::<f32>() / cols as f32;
        let scale = 1.0 / (mean_square + eps).sqrt();
        (row.iter_mut().zip(weight)).for_each(|(x, w)| *x *= scale * w);
    });
    Matrix { cols, data }
}

fn swiglu(mut gate: Matrix, up: Matrix) -> Matrix {
    let pairs = gate.data.par_iter_mut().zip(&up.data);
    pairs.for_each(|(gate, up)| *gate = *gate / (1.0 + libm::expf(-*gate)) * up);
    gate
}

/// Causal attention within each sequence. Neighbouring query heads may share a key head.
fn attention([mut q, mut k, v]: [Matrix; 3], config: &LayerConfig, seq_len: usize) -> Matrix {
    let dim = config.head_dim;
    let sin_cos: Vec<(f32, f32)> = (0..seq_len)
        .flat_map(|at| (config.frequencies.iter()).map(move |f| libm::sincosf(at as f32 * f)))
        .collect();
    rotate(&mut q, &sin_cos, dim);
    rotate(&mut k, &sin_cos, dim);

    let mut out = Matrix::zeros(q.rows(), q.cols);
    let sequences = out.data.par_chunks_mut(seq_len * q.cols).enumerate();
    sequences.for_each(|(sequence, out)| {
        let mut scores = vec![0.0; seq_len * seq_len];
        for head in 0..q.cols / dim {
            let shared = head / (q.cols / k.cols);
            let [queries, keys, values] = [(&q, head), (&k, shared), (&v, shared)].map(|(m, h)| {
                view(&m.data, m.cols).submatrix(sequence * seq_len, h * dim, seq_len, dim)
            });
            scores.fill(0.0);
            add_product(view_mut(&mut scores, seq_len), queries, keys.transpose());
            for (position, row) in scores.chunks_mut(seq_len).enumerate() {
                let (past, future) = row.split_at_mut(position + 1);
                softmax(past, 1.0 / (dim as f32).sqrt());
                future.fill(0.0);
            }
            let out = view_mut(out, q.cols).subcols_mut(head * dim, dim);
            add_product(out, view(&scores, seq_len), values);
        }
    });
    out
}

/// Rotary embedding: element `i` of a head is paired with element `i + dim / 2`.
fn rotate(x: &mut Matrix, sin_cos: &[(f32, f32)], dim: usize) {
    let rows = x.data.par_chunks_mut(x.cols).enumerate();
    rows.for_each(|(token, row)| {
        let sin_cos = &sin_cos[token * (dim / 2) % sin_cos.len()..];
        for head in row.chunks_mut(dim) {
            let (low, high) = head.split_at_mut(dim / 2);
            for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(sin_cos) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    });
}

fn softmax(scores: &mut [f32], scale: f32) {
    let max = scores.iter().copied().fold(f32::MIN, f32::max);
    let mut sum = 0.0;
    for score in scores.iter_mut() {
        let exponent = (*score - max) * scale;
        // Weights this small change no sum, and as subnormals they would slow the product down.
        *score = if exponent < -60.0 {
            0.0
        } else {
            libm::expf(exponent)
        };
        sum += *score;
    }
    scores.iter_mut().for_each(|score| *score /= sum);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::config::Config;

    /// Values in -0.5..0.5 that are easy to make again in Python.
    fn pattern(len: usize, seed: usize) -> Vec<f32> {
        let value = |i: usize| ((i * i * 7 + i * 13 + seed * 29) % 101) as f32 / 101.0 - 0.5;
        (0..len).map(value).collect()
    }

    #[test]
    fn a_layer_gives_what_transformers_gives() {
        // Shared key heads, a head size of its own, and a pair in each band of llama3 scaling.
        let config = Config::parse(&json!({
            "model_type": "llama", "hidden_size": 8, "intermediate_size": 16, "vocab_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 8, "rms_norm_eps": 0.01, "rope_theta": 100.0,
            "rope_scaling": {
                "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
            },
        }))
        .unwrap();
        let mut seed = 2;
        let layer = Layer {
            attention_norm: pattern(8, 1).iter().map(|w| w + 2.0).collect(),
            mlp_norm: pattern(8, 2).iter().map(|w| w + 1.0).collect(),
            linears: config.linears(0).map(|(name, [rows, cols])| {
                seed += 1;
                let data = pattern(rows * cols, seed);
                let weight = Matrix { cols, data };
                Linear { name, weight }
            }),
        };
        let hidden = pattern(2 * 6 * 8, 0);
        let out = layer.forward(&config.layer_config, &hidden, 6, |_, _| Ok(()));

        // The last token of the second sequence, from `LlamaDecoderLayer` in transformers 5.27.
        let expected: [f32; 8] = [
            0.32343, 1.80315, 2.10071, -1.89211, -0.52727, 4.02456, -1.01277, 0.36802,
        ];
        for (ours, theirs) in out.unwrap()[88..].iter().zip(expected) {
            assert!((ours - theirs).abs() < 1e-4, "{ours} against {theirs}");
        }
    }
}
