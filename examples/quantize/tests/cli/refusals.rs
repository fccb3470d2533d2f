//! What is refused before the first step.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::support::Workdir;
use crate::tiny::{TINY, Tiny};

#[test]
fn other_bits_are_refused_with_the_path_and_both_values() {
    let dir = Tiny::new().workdir();
    let digest = dir.finish(TINY);
    let run = dir.run(&format!("{TINY} --bits 8"));
    run.refused("quantization.bits: checkpoint has 4, this run has 8");
    assert_eq!(dir.digest(), digest);
}

#[test]
fn other_weights_configuration_or_text_are_refused() {
    let mut tiny = Tiny::new();
    let dir = tiny.workdir();
    dir.finish(TINY);

    fs::write(dir.path("other.txt"), "Some other words. ".repeat(20)).unwrap();
    let other_text = format!("{TINY} --calibration other.txt");
    dir.run(&other_text).refused("calibration.tokens");
    dir.run(&format!(
        "{other_text} --allow-change calibration.tokens --overwrite"
    ))
    .succeeded();

    tiny.values("model.norm.weight")[0] += 1.0;
    tiny.config["rope_theta"] = json!(600);
    tiny.save(&dir.path("tiny"));
    let run = dir.run(TINY);
    run.refused("source.weights");
    run.refused("source.config");
}

#[test]
fn the_resume_policy_is_obeyed() {
    let dir = Tiny::new().workdir();
    dir.run(&format!("{TINY} --resume required"))
        .refused("quantize-ckpt");
    dir.finish(&format!("{TINY} --resume never"));
    dir.run(&format!("{TINY} --resume never"))
        .refused("already holds a checkpoint");
}

#[test]
fn what_the_forward_pass_does_not_implement_is_refused() {
    for (key, value, message) in [
        (
            "model_type",
            json!("gpt2"),
            "unsupported architecture: `model_type` is \"gpt2\"",
        ),
        (
            "quantization_config",
            json!({ "bits": 4 }),
            "already quantized",
        ),
        ("hidden_act", json!("gelu"), "`hidden_act` is \"gelu\""),
        ("attention_bias", json!(true), "`attention_bias` is true"),
        ("mlp_bias", json!(true), "`mlp_bias` is true"),
        (
            "partial_rotary_factor",
            json!(0.5),
            "`partial_rotary_factor` is 0.5",
        ),
        (
            "rope_scaling",
            json!({ "type": "dynamic" }),
            "rope type is \"dynamic\"",
        ),
        (
            "rope_parameters",
            json!({ "rope_type": "yarn" }),
            "rope type is \"yarn\"",
        ),
        (
            "rope_scaling",
            json!({ "rope_type": "llama3" }),
            "`low_freq_factor` is missing",
        ),
        ("sliding_window", json!(16), "`sliding_window` of 16"),
        ("max_position_embeddings", json!(16), "--seq-len 32 exceeds"),
        (
            "num_attention_heads",
            json!(0),
            "`num_attention_heads` is 0",
        ),
        ("num_key_value_heads", json!(3), "(3) does not divide"),
        ("hidden_size", json!("32"), "`hidden_size` is wrong"),
        (
            "intermediate_size",
            json!(64),
            "has shape [48, 32], but config.json calls for [64, 32]",
        ),
        ("num_hidden_layers", json!(4), "no tensor model.layers.3."),
        ("num_hidden_layers", json!(2), "is no part of the model"),
    ] {
        let mut tiny = Tiny::new();
        tiny.config[key] = value;
        tiny.workdir().run(TINY).refused(message);
    }
}

#[test]
fn unusable_tensors_are_refused() {
    let mut tiny = Tiny::new();
    tiny.add("model.layers.1.self_attn.q_proj.bias", &[64]);
    tiny.workdir()
        .run(TINY)
        .refused("q_proj.bias is no part of the model");

    let mut tiny = Tiny::new();
    tiny.values("model.layers.2.mlp.down_proj.weight")[7] = f32::NAN;
    tiny.workdir()
        .run(TINY)
        .refused("model.layers.2.mlp.down_proj.weight holds NaN");

    let mut tiny = Tiny::new();
    tiny.dtype = Dtype::I32;
    tiny.workdir().run(TINY).refused("is I32");

    let mut tiny = Tiny::new();
    tiny.config["vocab_size"] = json!(64);
    tiny.add("model.embed_tokens.weight", &[64, 32]);
    tiny.add("lm_head.weight", &[64, 32]);
    tiny.workdir().run(TINY).refused("but vocab_size is 64");
}

#[test]
fn missing_or_broken_files_are_named() {
    let dir = Tiny::new().workdir();
    let weights = dir.path("tiny/model.safetensors");
    let whole = fs::read(&weights).unwrap();
    fs::remove_file(dir.path("tiny/tokenizer.json")).unwrap();
    dir.run(TINY).refused("cannot read tiny/tokenizer.json");
    fs::write(&weights, &whole[..whole.len() - 1]).unwrap();
    dir.run(TINY)
        .refused(&format!("its header calls for {}", whole.len()));
    fs::write(&weights, "version 1 of a pointer to the real file").unwrap();
    dir.run(TINY).refused("not a safetensors file");
    fs::remove_file(&weights).unwrap();
    dir.run(TINY)
        .refused("only safetensors weights are supported");
    dir.run("--model tiny/config.json")
        .refused("give the folder");
    dir.run("--model ./absent")
        .refused("neither a folder nor a Hugging Face name");
}

#[test]
fn a_group_size_that_does_not_divide_the_layers_is_refused_with_one_that_does() {
    let run = Tiny::new()
        .workdir()
        .run("--model tiny --group-size 32 --seq-len 32");
    run.refused(
        "does not divide the 48 inputs of model.layers.0.mlp.down_proj; try --group-size 16",
    );
}

#[test]
fn too_little_calibration_text_is_refused_with_both_counts() {
    let dir = Workdir::new();
    fs::write(dir.path("short.txt"), "Too short.\n").unwrap();
    let run = dir.run("--calibration short.txt");
    run.refused("short.txt has 10 tokens, and 32 samples of 256 need 8192");
}

#[test]
fn flags_out_of_range_are_usage_errors() {
    for flags in [
        "--bits 3",
        "--group-size 0",
        "--samples 0",
        "--seq-len 1",
        "--interval layer:0",
    ] {
        assert_eq!(Workdir::new().run(flags).code, Some(2), "{flags}");
    }
}
