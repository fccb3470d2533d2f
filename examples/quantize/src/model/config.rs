//! `config.json`: the architecture, checked against what the forward pass implements.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::maths::forward::LayerConfig;
use crate::maths::grid::Grid;

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

pub fn layer_name(layer: usize) -> String {
    format!("model.layers.{layer}")
}

pub struct Config {
    pub layers: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    pub layer_config: LayerConfig,
    pub start_token: Option<u64>,
    pub tied: bool,
    intermediate: usize,
    heads: usize,
    key_heads: usize,
    positions: Option<usize>,
    window: Option<usize>,
}

/// A field's value. `null` counts as absent.
fn optional<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone()).with_context(|| format!("`{key}` is wrong"))
}

fn required<T: DeserializeOwned>(json: &Value, key: &str) -> Result<T> {
    optional(json, key)?.with_context(|| format!("`{key}` is missing"))
}

/// Reads a dimension, which must be small enough that a product of three cannot overflow.
fn size(json: &Value, key: &str, default: Option<usize>) -> Result<usize> {
    let size = optional(json, key)?.or(default);
    let size = size.with_context(|| format!("`{key}` is missing"))?;
    ensure!(
        (1..1 << 20).contains(&size),
        "`{key}` is {size}, which is out of range"
    );
    Ok(size)
}

fn positive(json: &Value, key: &str, default: Option<f64>) -> Result<f64> {
    let value = optional(json, key)?.or(default);
    let value = value.with_context(|| format!("`{key}` is missing"))?;
    ensure!(value > 0.0, "`{key}` is {value}, and must be above 0");
    Ok(value)
}

/// Refuses a field that is present and has another value than the one implemented.
fn only(json: &Value, key: &str, implemented: impl Into<Value>) -> Result<()> {
    let (value, implemented) = (&json[key], implemented.into());
    let same = *value == implemented || value.is_number() && value.as_f64() == implemented.as_f64();
    ensure!(
        value.is_null() || same,
        "`{key}` is {value}, and only {implemented} is supported"
    );
    Ok(())
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        let kind: String = required(json, "model_type")?;
        ensure!(
            kind == "llama" || kind == "mistral",
            "unsupported architecture: `model_type` is {kind:?}, and only \"llama\" and \"mistral\" are supported"
        );
        ensure!(
            json["quantization_config"].is_null(),
            "the model is already quantized; start from its original weights"
        );
        only(json, "hidden_act", "silu")?;
        only(json, "attention_bias", false)?;
        only(json, "mlp_bias", false)?;
        only(json, "rope_interleaved", false)?;

        // The defaults are those of transformers, where Mistral's differ from Llama's.
        let mistral_omits = |key| kind == "mistral" && json.get(key).is_none();
        let hidden = size(json, "hidden_size", None)?;
        let heads = size(json, "num_attention_heads", None)?;
        let key_heads = if mistral_omits("num_key_value_heads") {
            8
        } else {
            heads
        };
        let key_heads = size(json, "num_key_value_heads", Some(key_heads))?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "`num_key_value_heads` ({key_heads}) does not divide `num_attention_heads` ({heads})"
        );
        let head_dim = size(json, "head_dim", Some(hidden / heads))?;
        ensure!(
            head_dim.is_multiple_of(2),
            "`head_dim` is {head_dim}, and must be even"
        );
        Ok(Self {
            layers: size(json, "num_hidden_layers", None)?,
            hidden,
            vocabulary: size(json, "vocab_size", None)?,
            layer_config: LayerConfig {
                head_dim,
                norm_eps: positive(json, "rms_norm_eps", Some(1e-6))? as f32,
                frequencies: frequencies(json, head_dim)?,
            },
            start_token: json["bos_token_id"].as_u64(),
            tied: optional(json, "tie_word_embeddings")?.unwrap_or(false),
            intermediate: size(json, "intermediate_size", None)?,
            heads,
            key_heads,
            positions: optional(json, "max_position_embeddings")?,
            window: optional(json, "sliding_window")?
                .or(mistral_omits("sliding_window").then_some(4096)),
        })
    }

    /// The names of a layer's two norm weights: before attention, and before the MLP.
    pub fn norms(layer: usize) -> [String; 2] {
        ["input", "post_attention"]
            .map(|norm| format!("{}.{norm}_layernorm.weight", layer_name(layer)))
    }

    /// A layer's linear modules in the order of the forward pass, with `[outputs, inputs]`.
    pub fn linears(&self, layer: usize) -> [(String, [usize; 2]); 7] {
        let [queries, keys] = [self.heads, self.key_heads].map(|n| n * self.layer_config.head_dim);
        [
            ("self_attn.q_proj", [queries, self.hidden]),
            ("self_attn.k_proj", [keys, self.hidden]),
            ("self_attn.v_proj", [keys, self.hidden]),
            ("self_attn.o_proj", [self.hidden, queries]),
            ("mlp.gate_proj", [self.intermediate, self.hidden]),
            ("mlp.up_proj", [self.intermediate, self.hidden]),
            ("mlp.down_proj", [self.hidden, self.intermediate]),
        ]
        .map(|(name, shape)| (format!("{}.{name}", layer_name(layer)), shape))
    }

    /// The tensors that are exported as they are, with their shapes.
    pub fn unquantized(&self, with_head: bool) -> Vec<(String, Vec<usize>)> {
        let tables = [EMBEDDING].into_iter().chain(with_head.then_some(HEAD));
        let tables = tables.map(|name| (name.into(), vec![self.vocabulary, self.hidden]));
        let norms = (0..self.layers)
            .flat_map(Self::norms)
            .chain(["model.norm.weight".into()]);
        tables
            .chain(norms.map(|name| (name, vec![self.hidden])))
            .collect()
    }

    /// Every tensor of the model, with its shape.
    pub fn tensors(&self, with_head: bool) -> impl Iterator<Item = (String, Vec<usize>)> {
        let linears = (0..self.layers).flat_map(|layer| self.linears(layer));
        let linears = linears.map(|(name, shape)| (name + ".weight", shape.to_vec()));
        self.unquantized(with_head).into_iter().chain(linears)
    }

    /// Refuses settings that do not suit this model.
    pub fn check(&self, grid: Grid, seq_len: usize) -> Result<()> {
        let linears = self.linears(0);
        let divides = |size: usize| linears.iter().all(|(_, [_, n])| n.is_multiple_of(size));
        for (name, [outputs, inputs]) in &linears {
            let (bits, per_word, size) = (grid.bits, grid.per_word(), grid.group_size);
            ensure!(
                outputs.is_multiple_of(per_word) && inputs.is_multiple_of(per_word),
                "{name} is {outputs} by {inputs}, and packing {bits} bits needs multiples of {per_word}"
            );
            if !inputs.is_multiple_of(size) {
                let fits = (1..=128).rev().find(|&size| divides(size)).unwrap_or(1);
                let fits = [128, 64, 32, 16]
                    .into_iter()
                    .find(|&s| divides(s))
                    .unwrap_or(fits);
                bail!(
                    "--group-size {size} does not divide the {inputs} inputs of {name}; try --group-size {fits}"
                );
            }
        }
        if let Some(window) = self.window.filter(|&window| seq_len > window) {
            bail!(
                "sliding windows are not supported: --seq-len {seq_len} must not exceed the model's `sliding_window` of {window}"
            );
        }
        if let Some(positions) = self.positions.filter(|&positions| seq_len > positions) {
            bail!(
                "--seq-len {seq_len} exceeds the model's `max_position_embeddings` of {positions}"
            );
        }
        Ok(())
    }
}

/// The rotary frequencies. Transformers 5 writes all their settings in `rope_parameters`;
/// earlier releases wrote `rope_theta` and `rope_scaling`.
fn frequencies(json: &Value, head_dim: usize) -> Result<Vec<f32>> {
    let key = if json["rope_scaling"].is_null() {
        "rope_parameters"
    } else {
        "rope_scaling"
    };
    let rope = &json[key];
    ensure!(
        rope.is_null() || rope.is_object(),
        "`{key}` is not an object"
    );
    only(json, "partial_rotary_factor", 1.0)?;
    only(rope, "partial_rotary_factor", 1.0)?;
    let theta = positive(json, "rope_theta", Some(10_000.0))?;
    let theta = positive(rope, "rope_theta", Some(theta))?;
    let kind: Option<String> = optional(rope, "rope_type")?.or(optional(rope, "type")?);
    let field = |key| positive(rope, key, None);

    let frequency = |pair: usize| {
        let plain = libm::pow(theta, -2.0 * pair as f64 / head_dim as f64);
        let scaled = match kind.as_deref() {
            None | Some("default") => plain,
            Some("linear") => plain / field("factor")?,
            Some("llama3") => {
                let (low, high) = (field("low_freq_factor")?, field("high_freq_factor")?);
                // Pairs that turn often in the original context keep their speed, those that
                // hardly turn are slowed by the factor, and those between are blended.
                let turns = field("original_max_position_embeddings")? * plain / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                plain * (kept + (1.0 - kept) / field("factor")?)
            }
            Some(other) => bail!(
                "the rope type is {other:?}, and only \"default\", \"linear\" and \"llama3\" are supported"
            ),
        };
        Ok(scaled as f32)
    };
    let frequencies: Result<_> = (0..head_dim / 2).map(frequency).collect();
    frequencies.with_context(|| format!("in `{key}`"))
}
