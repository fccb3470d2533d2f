//! A small Llama with seeded random weights, which needs no download. It is untrained.

use std::ops::Range;

use anyhow::Result;
use half::bf16;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::config::Config;
use super::{Model, TOKENIZER, Weight};

pub fn model() -> Result<Model> {
    let json = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 256,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": true,
    });
    let config = Config::parse(&json)?;
    let weights = config.tensors(false).zip(0..);
    let weights = weights
        .map(|((name, shape), seed)| (name, random_weight(shape, seed)))
        .collect();
    let tokenizer_config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
    let files = [
        (TOKENIZER, tokenizer()),
        ("tokenizer_config.json", tokenizer_config),
    ];
    Ok(Model {
        config,
        json,
        shards: Vec::new(),
        files: files
            .map(|(name, json)| (name, json.to_string().into_bytes()))
            .into(),
        weights,
    })
}

/// A random tensor. Each element depends only on its position, so any range can be made alone.
fn random_weight(shape: Vec<usize>, seed: u64) -> Weight {
    let (centre, spread) = match shape[..] {
        [_, inputs] => (0.0, 1.0 / (inputs as f32).sqrt()),
        _ => (1.0, 0.25),
    };
    let read = Box::new(move |bytes: Range<usize>| {
        let elements = (bytes.start / 2..bytes.end / 2).map(|i| {
            let mut rng = fastrand::Rng::with_seed(seed << 32 | i as u64).fork();
            let [a, b, ..] = rng.u64(..).to_le_bytes().map(f32::from);
            bf16::from_f32(centre + spread * (a - b) / 255.0).to_le_bytes()
        });
        Ok(elements.collect::<Vec<_>>().into_flattened())
    });
    let dtype = Dtype::BF16;
    Weight { dtype, shape, read }
}

/// A `tokenizer.json` with one token for each byte.
fn tokenizer() -> Value {
    let vocab: Map<_, _> = (0..=255)
        .map(|byte: u8| (format!("<0x{byte:02X}>"), byte.into()))
        .collect();
    json!({
        "version": "1.0",
        "added_tokens": [],
        "decoder": { "type": "ByteFallback" },
        "model": { "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [] },
    })
}
