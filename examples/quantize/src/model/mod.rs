//! The source model, read a layer at a time.

mod builtin;
pub mod config;
mod folder;
mod hub;
mod source;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::Value;
use tokenizers::Tokenizer;

use self::config::{Config, EMBEDDING, HEAD};
pub use self::folder::{CONFIG, INDEX, SINGLE};
pub use self::source::open;
use crate::maths::forward::{Layer, Linear};
use crate::maths::matrix::{Matrix, all_finite};

pub const TOKENIZER: &str = "tokenizer.json";

/// Small files that are copied to the output if the source has them, besides the tokenizer.
const EXTRAS: [&str; 6] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "chat_template.jinja",
    "generation_config.json",
];

/// How many bytes of a tensor are read at a time when it is streamed.
const CHUNK_BYTES: usize = 8 << 20;

/// One tensor of the source model.
pub struct Weight {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Reads a range of the tensor's little-endian bytes.
    read: Box<dyn Fn(Range<usize>) -> Result<Vec<u8>> + Send + Sync>,
}

impl Weight {
    /// The tensor's bytes, a few megabytes at a time.
    pub fn chunks(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let len = self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8;
        (0..len)
            .step_by(CHUNK_BYTES)
            .map(move |at| (self.read)(at..len.min(at + CHUNK_BYTES)))
    }

    fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let size = self.dtype.bitsize() / 8;
        Ok(self.decode(&(self.read)(elements.start * size..elements.end * size)?))
    }

    fn decode(&self, bytes: &[u8]) -> Vec<f32> {
        let halves = bytes.as_chunks().0.iter();
        match self.dtype {
            Dtype::BF16 => halves.map(|b| bf16::from_le_bytes(*b).to_f32()).collect(),
            Dtype::F16 => halves.map(|b| f16::from_le_bytes(*b).to_f32()).collect(),
            _ => bytes
                .as_chunks()
                .0
                .iter()
                .map(|b| f32::from_le_bytes(*b))
                .collect(),
        }
    }
}

/// A model whose tensors have the names, types and shapes that its configuration calls for.
pub struct Model {
    pub config: Config,
    /// `config.json` as it was read.
    pub json: Value,
    /// The safetensors files. The built-in model has none.
    pub shards: Vec<PathBuf>,
    /// The tokenizer and the other small files, by name.
    pub files: BTreeMap<&'static str, Vec<u8>>,
    weights: BTreeMap<String, Weight>,
}

impl Model {
    pub fn weight(&self, name: &str) -> Result<&Weight> {
        self.weights
            .get(name)
            .with_context(|| format!("the model has no tensor {name}"))
    }

    /// Whether the model stores an `lm_head` tensor, instead of reusing the embedding for it.
    pub fn has_head(&self) -> bool {
        !self.config.tied || self.weights.contains_key(HEAD)
    }

    fn check_tensors(&self) -> Result<()> {
        let mut unused: BTreeMap<_, _> = self.weights.iter().collect();
        for (name, shape) in self.config.tensors(self.has_head()) {
            let Weight {
                dtype,
                shape: found,
                ..
            } = self.weight(&name)?;
            ensure!(
                matches!(dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32),
                "{name} is {dtype}, and only BF16, F16 and F32 are supported"
            );
            ensure!(
                *found == shape,
                "{name} has shape {found:?}, but config.json calls for {shape:?}"
            );
            unused.remove(&name);
        }
        // Early conversions stored the rotary frequencies, which follow from the configuration.
        match unused.keys().find(|name| !name.ends_with(".inv_freq")) {
            Some(name) => bail!(
                "unsupported architecture: {name} is no part of the model that config.json describes"
            ),
            None => Ok(()),
        }
    }

    /// Reads every weight once, so that a NaN in the last layer does not cost a whole run.
    pub fn check_finite(&self) -> Result<()> {
        for (name, _) in self.config.tensors(self.has_head()) {
            let weight = self.weight(&name)?;
            for chunk in weight.chunks() {
                ensure!(
                    all_finite(&weight.decode(&chunk?)),
                    "{name} holds NaN or infinity; download or convert the model again"
                );
            }
        }
        Ok(())
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let json = self
            .files
            .get(TOKENIZER)
            .context("the model has no tokenizer.json")?;
        let invalid =
            |error: tokenizers::Error| anyhow!("cannot read the model's tokenizer.json: {error}");
        // `from_bytes` is generic, so it would compile the whole parser a second time, in this crate.
        let json = str::from_utf8(json).map_err(|error| invalid(error.into()))?;
        let mut tokenizer: Tokenizer = json.parse().map_err(invalid)?;
        // Some files are saved with the limits of their last use.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(invalid)?;
        Ok(tokenizer)
    }

    /// The first layer's inputs: a row for each token.
    pub fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (table, width) = (self.weight(EMBEDDING)?, self.config.hidden);
        let mut hidden = Vec::with_capacity(tokens.len() * width);
        for &token in tokens {
            let start = token as usize * width;
            hidden.extend(table.floats(start..start + width)?);
        }
        Ok(hidden)
    }

    pub fn layer(&self, index: usize) -> Result<Layer> {
        let read = |name: &str, len| self.weight(name)?.floats(0..len);
        let [attention_norm, mlp_norm] = Config::norms(index).map(|n| read(&n, self.config.hidden));
        let [q, k, v, o, gate, up, down] =
            self.config.linears(index).map(|(name, [rows, cols])| {
                let data = read(&format!("{name}.weight"), rows * cols)?;
                let weight = Matrix { cols, data };
                anyhow::Ok(Linear { name, weight })
            });
        Ok(Layer {
            attention_norm: attention_norm?,
            mlp_norm: mlp_norm?,
            linears: [q?, k?, v?, o?, gate?, up?, down?],
        })
    }
}
