//! The model as a run's first attempt had it, and whether a base's tensors are those.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use half::{bf16, f16};
use safetensors::Dtype;
use serde::Deserialize;

use super::base::{Base, BaseTensor};
use crate::Result;
use crate::error::IoContext;
use crate::state::samples;

/// The most JSON that an origin may unpack to: that of about a million tensors.
const BYTES: usize = 128 << 20;
/// How many elements are read at a time.
const CHUNK: u64 = 1 << 18;

#[derive(Deserialize)]
pub(super) struct Origin {
    pub(super) classes: BTreeMap<String, String>,
    pub(super) slots: BTreeMap<String, Slot>,
}

/// A layout, and the digests of the window, the scattered elements and all. 0 means not taken.
#[derive(Deserialize)]
pub(super) struct Slot(pub(super) String, u64, u64, u64);

impl Origin {
    pub(super) fn unpack(packed: &[u8]) -> Option<Self> {
        let json = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(packed, BYTES).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub(super) fn embeddings(&self) -> impl Iterator<Item = &Slot> {
        let modules = self
            .classes
            .iter()
            .filter(|(_, class)| class.ends_with("Embedding"));
        modules.filter_map(|(path, _)| self.slots.get(&format!("{path}.weight")))
    }
}

impl Slot {
    /// The dtype and the shape, if it was a plain tensor with data.
    pub(super) fn plain(&self) -> Option<(Dtype, Vec<usize>)> {
        let (dtype, shape) = self.0.split_once(' ')?;
        let dtype = serde_json::from_value(dtype.into()).ok()?;
        Some((dtype, serde_json::from_str(shape).ok()?))
    }

    pub(super) fn is_meta(&self) -> bool {
        self.0 == "a meta tensor"
    }

    pub(super) fn window(&self) -> u64 {
        self.1
    }

    /// Whether the two began with the same values, as tied tensors do.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.0 == other.0 && self.window() == other.window()
    }

    /// Whether loading `tensor` in this slot's dtype gives this slot's values.
    pub(super) fn is_from(&self, base: &Base, tensor: &BaseTensor) -> Result<bool> {
        let plain = self
            .plain()
            .filter(|(_, shape)| *shape == tensor.info.shape);
        let Some((dtype, _)) = plain else {
            return Ok(false);
        };
        let Some(elements) = Elements::open(base, tensor, dtype)? else {
            return Ok(false);
        };
        let Self(_, window, scattered, all) = *self;
        Ok((window == 0 || window == elements.window()?)
            && (scattered == 0 || scattered == elements.scattered()?)
            && (all == 0 || all == elements.all()?))
    }
}

pub(super) fn is_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64)
}

/// A tensor of the base, as a loader would cast it. It gives the digests of
/// docs/internals/format.md.
pub(super) struct Elements<'a> {
    base: &'a Base,
    tensor: &'a BaseTensor,
    file: File,
    dtype: Dtype,
    /// The bytes of one element in the file. torch counts those that share a byte as one.
    size: u64,
    count: u64,
}

impl<'a> Elements<'a> {
    /// `None` if no loader makes that dtype of it.
    pub(super) fn open(
        base: &'a Base,
        tensor: &'a BaseTensor,
        dtype: Dtype,
    ) -> Result<Option<Self>> {
        let (stored, path) = (tensor.info.dtype, &base.shards[tensor.shard]);
        if stored != dtype && !(is_float(stored) && is_float(dtype)) {
            return Ok(None);
        }
        let size = stored.bitsize().div_ceil(8) as u64;
        Ok(Some(Self {
            file: File::open(path).at("open", path)?,
            count: tensor.len() / size,
            base,
            tensor,
            dtype,
            size,
        }))
    }

    pub(super) fn window(&self) -> Result<u64> {
        match samples::runs(self.count as usize, false)[0] {
            (_, _, 0) => self.all(),
            (first, _, count) => self.digest([(first as u64, count as u64)]),
        }
    }

    fn scattered(&self) -> Result<u64> {
        match samples::runs(self.count as usize, false)[1] {
            (_, _, 0) => self.all(),
            (_, step, count) => {
                self.digest((0..count).map(|index| (samples::position(index, step) as u64, 1)))
            }
        }
    }

    fn all(&self) -> Result<u64> {
        let firsts = (0..self.count).step_by(CHUNK as usize);
        self.digest(firsts.map(|first| (first, CHUNK.min(self.count - first))))
    }

    /// The digest of runs of elements, each given as its first and its length.
    fn digest(&self, runs: impl IntoIterator<Item = (u64, u64)>) -> Result<u64> {
        let mut hasher = blake3::Hasher::new();
        for (first, len) in runs {
            let mut bytes = vec![0; (len * self.size) as usize];
            let offset = self.tensor.start + first * self.size;
            (self.file.read_exact_at(&mut bytes, offset))
                .at("read", &self.base.shards[self.tensor.shard])?;
            hasher.update(&cast(bytes, self.tensor.info.dtype, self.dtype));
        }
        let mut short = [0; 8];
        hasher.finalize_xof().fill(&mut short);
        Ok(u64::from_le_bytes(short))
    }
}

/// Converts between floats as torch does, which is by way of `f32`.
fn cast(bytes: Vec<u8>, from: Dtype, to: Dtype) -> Vec<u8> {
    fn read<const N: usize>(bytes: &[u8], each: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().map(|one| each(*one)).collect()
    }
    fn write<const N: usize>(floats: Vec<f32>, each: impl Fn(f32) -> [u8; N]) -> Vec<u8> {
        Vec::from_iter(floats.into_iter().map(each)).into_flattened()
    }
    let floats = match from {
        _ if from == to => return bytes,
        Dtype::F16 => read(&bytes, |one| f16::from_le_bytes(one).to_f32()),
        Dtype::BF16 => read(&bytes, |one| bf16::from_le_bytes(one).to_f32()),
        Dtype::F64 => read(&bytes, |one| f64::from_le_bytes(one) as f32),
        _ => read(&bytes, f32::from_le_bytes),
    };
    match to {
        Dtype::F16 => write(floats, |one| f16::from_f32(one).to_le_bytes()),
        Dtype::BF16 => write(floats, |one| bf16::from_f32(one).to_le_bytes()),
        Dtype::F64 => write(floats, |one| f64::from(one).to_le_bytes()),
        _ => write(floats, f32::to_le_bytes),
    }
}
