//! The values that a quantized weight can take.

use half::f16;
use serde::Serialize;

/// A symmetric grid: code `c` stands for `(c - zero) · scale`, and each run of `group_size`
/// weights in a row has its own scale.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Grid {
    pub bits: u8,
    pub group_size: usize,
}

impl Grid {
    /// The code that stands for 0.
    pub fn zero(self) -> u8 {
        1 << (self.bits - 1)
    }

    fn largest_code(self) -> f32 {
        f32::from((1u16 << self.bits) - 1)
    }

    /// How many codes fit in 32 bits.
    pub fn per_word(self) -> usize {
        32 / usize::from(self.bits)
    }

    /// The scale with which a group rounds best, where each weight's error counts by its
    /// `importance`. A finer grid that clips the largest weight often wins.
    ///
    /// It is an `f16` from the start, so that the errors that GPTQ compensates are those of the
    /// exported model.
    pub fn scale(self, group: &[f32], importance: &[f32]) -> f16 {
        let largest = group.iter().fold(0.0f32, |max, w| max.max(w.abs()));
        let spanning = 2.0 * largest / self.largest_code();
        // Each candidate moves the ends of the grid in by another quarter of a step.
        let candidates: [f16; 12] = std::array::from_fn(|i| {
            let stretch = 1.0 + (2.0 - i as f32) / (2.0 * self.largest_code());
            f16::from_f32(spanning * stretch).max(f16::MIN_POSITIVE_SUBNORMAL)
        });
        let (scales, mut costs) = (candidates.map(f16::to_f32), [0.0f32; 12]);
        for (&weight, importance) in group.iter().zip(importance) {
            for (cost, scale) in costs.iter_mut().zip(scales) {
                let error = weight - self.steps(weight, scale) * scale;
                *cost += error * error * importance;
            }
        }
        let cheaper =
            |best: (f32, f16), next: (f32, f16)| if next.0 < best.0 { next } else { best };
        let priced = costs.into_iter().zip(candidates);
        priced.fold((f32::INFINITY, f16::INFINITY), cheaper).1
    }

    /// `weight / scale`, rounded to a whole number and clipped to the grid.
    fn steps(self, weight: f32, scale: f32) -> f32 {
        // Adding this and taking it away rounds to a whole number, as the sum has no bits left for
        // a fraction. Unlike `round`, that vectorizes on any CPU.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let zero = f32::from(self.zero());
        (weight / scale).max(-zero).min(zero - 1.0) + ROUNDER - ROUNDER
    }

    /// The nearest code, and the value that it stands for.
    pub fn round(self, weight: f32, scale: f32) -> (u8, f32) {
        let steps = self.steps(weight, scale);
        ((steps + f32::from(self.zero())) as u8, steps * scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRID: Grid = Grid {
        bits: 4,
        group_size: 8,
    };

    #[test]
    fn weights_go_to_the_nearest_code_and_clip_at_the_ends() {
        let codes = [-9.0, -0.26, -0.24, 0.24, 0.26, 9.0].map(|w| GRID.round(w, 0.5));
        let expected = [
            (0, -4.0),
            (7, -0.5),
            (8, 0.0),
            (8, 0.0),
            (9, 0.5),
            (15, 3.5),
        ];
        assert_eq!(codes, expected);
    }

    #[test]
    fn the_scale_suits_the_weights_that_matter() {
        let group = [-7.5, 0.8];
        let errors = |importance| {
            let scale = GRID.scale(&group, importance).to_f32();
            group.map(|weight| (weight - GRID.round(weight, scale).1).abs())
        };
        let (large_matters, small_matters) = (errors(&[1.0, 0.0]), errors(&[0.0, 1.0]));
        assert!(large_matters[0] < 0.1 * small_matters[0]);
        assert!(small_matters[1] < 0.1 * large_matters[1]);
    }

    #[test]
    fn a_group_of_zeros_stays_zero() {
        let scale = GRID.scale(&[0.0; 8], &[1.0; 8]).to_f32();
        assert_eq!(GRID.round(0.0, scale), (8, 0.0));
    }
}
