//! A tiny model folder that tests can alter.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::support::Workdir;

/// The flags for a [`Tiny`] that was placed.
pub const TINY: &str = "--model tiny --group-size 16 --samples 4 --seq-len 32";

pub struct Tiny {
    pub config: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl Tiny {
    /// Three layers with shared key heads, a head size of their own and an untied output table.
    pub fn new() -> Self {
        let config = json!({
            "model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 48,
            "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 16, "rope_theta": 500.0, "max_position_embeddings": 64,
        });
        let mut tiny = Self {
            config,
            tensors: BTreeMap::new(),
            dtype: Dtype::F32,
            shards: 1,
        };
        tiny.add("model.embed_tokens.weight", &[256, 32]);
        tiny.add("lm_head.weight", &[256, 32]);
        tiny.add("model.norm.weight", &[32]);
        for layer in 0..3 {
            for (name, shape) in [
                ("input_layernorm", &[32][..]),
                ("post_attention_layernorm", &[32]),
                ("self_attn.q_proj", &[64, 32]),
                ("self_attn.k_proj", &[32, 32]),
                ("self_attn.v_proj", &[32, 32]),
                ("self_attn.o_proj", &[32, 64]),
                ("mlp.gate_proj", &[48, 32]),
                ("mlp.up_proj", &[48, 32]),
                ("mlp.down_proj", &[32, 48]),
            ] {
                tiny.add(&format!("model.layers.{layer}.{name}.weight"), shape);
            }
        }
        tiny
    }

    /// Adds random values that all three float types hold exactly.
    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let mut rng = fastrand::Rng::with_seed(self.tensors.len() as u64);
        let values = (0..shape.iter().product()).map(|_| f32::from(rng.i8(..)) / 128.0);
        self.tensors
            .insert(name.into(), (shape.into(), values.collect()));
    }

    pub fn values(&mut self, name: &str) -> &mut [f32] {
        &mut self.tensors.get_mut(name).unwrap().1
    }

    /// A new working directory with this model in `tiny`.
    pub fn workdir(&self) -> Workdir {
        let dir = Workdir::new();
        self.save(&dir.path("tiny"));
        dir
    }

    pub fn save(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let write =
            |name: &str, json: &Value| fs::write(folder.join(name), json.to_string()).unwrap();
        write("config.json", &self.config);
        let vocab: Map<_, _> = (0..256)
            .map(|byte| (format!("<0x{byte:02X}>"), byte.into()))
            .collect();
        let model = json!({ "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [] });
        // Calibration must ignore this limit.
        let truncation = json!({ "max_length": 8, "stride": 0, "strategy": "LongestFirst" });
        write(
            "tokenizer.json",
            &json!({ "model": model, "truncation": truncation }),
        );

        let mut weight_map = Map::new();
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", shard + 1),
            };
            let tensors = self.tensors.iter().skip(shard).step_by(self.shards);
            let tensors: Vec<_> = tensors
                .map(|(name, (shape, v))| (name, shape, self.encode(v)))
                .collect();
            let views = tensors.iter().map(|&(name, shape, ref bytes)| {
                weight_map.insert(name.clone(), file.clone().into());
                (
                    name,
                    TensorView::new(self.dtype, shape.clone(), bytes).unwrap(),
                )
            });
            let bytes = safetensors::serialize(views, None).unwrap();
            fs::write(folder.join(&file), bytes).unwrap();
        }
        if self.shards > 1 {
            write(
                "model.safetensors.index.json",
                &json!({ "weight_map": weight_map }),
            );
        }
    }

    fn encode(&self, values: &[f32]) -> Vec<u8> {
        let encode = |&value: &f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        values.iter().flat_map(encode).collect()
    }
}
