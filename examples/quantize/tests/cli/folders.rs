//! The ways in which one model and one text can be saved.

use std::fs;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::tiny::{TINY, Tiny};

/// The digest of the quantized layers, which does not depend on the type of the other tensors.
fn packed(tiny: &Tiny) -> blake3::Hash {
    let dir = tiny.workdir();
    dir.finish(TINY);
    let bytes = fs::read(dir.path("quantize-out/model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| name.contains("_proj."));
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    assert_eq!(tensors.len(), 3 * 7 * 4);
    blake3::hash(
        &tensors
            .iter()
            .flat_map(|(_, t)| t.data())
            .copied()
            .collect::<Vec<_>>(),
    )
}

#[test]
fn shards_give_the_same_bytes_as_one_file() {
    let sharded = Tiny {
        shards: 3,
        ..Tiny::new()
    };
    assert_eq!(
        sharded.workdir().finish(TINY),
        Tiny::new().workdir().finish(TINY)
    );
}

#[test]
fn the_float_type_of_the_source_does_not_change_the_packed_layers() {
    let expected = packed(&Tiny::new());
    for dtype in [Dtype::BF16, Dtype::F16] {
        assert_eq!(
            packed(&Tiny {
                dtype,
                ..Tiny::new()
            }),
            expected,
            "{dtype}"
        );
    }
}

#[test]
fn a_tied_model_needs_no_output_table() {
    let mut tiny = Tiny::new();
    tiny.tensors.remove("lm_head.weight");
    tiny.workdir().run(TINY).refused("no tensor lm_head.weight");
    tiny.config["tie_word_embeddings"] = json!(true);
    assert_eq!(packed(&tiny), packed(&Tiny::new()));
}

#[test]
fn both_spellings_of_the_rope_settings_give_the_same_bytes() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    for scaling in [llama3, json!({ "rope_type": "linear", "factor": 4.0 })] {
        let (mut old, mut new) = (Tiny::new(), Tiny::new());
        old.config["rope_scaling"] = scaling.clone();
        new.config["rope_parameters"] = scaling;
        new.config["rope_parameters"]["rope_theta"] = Value::take(&mut new.config["rope_theta"]);
        assert_eq!(packed(&old), packed(&new));
        assert_ne!(packed(&old), packed(&Tiny::new()));
    }
}

#[test]
fn a_run_resumes_with_its_files_moved_and_its_text_saved_another_way() {
    let (dir, text) = (
        Tiny::new().workdir(),
        "One line of text.\nAnd a café.\n".repeat(9),
    );
    fs::write(dir.path("unix.txt"), &text).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let windows: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(dir.path("windows.txt"), windows).unwrap();

    dir.finish(&format!("{TINY} --calibration unix.txt"));
    fs::rename(dir.path("tiny"), dir.path("moved")).unwrap();
    let flags = format!(
        "{} --calibration windows.txt",
        TINY.replace("tiny", "moved")
    );
    assert!(dir.run(&flags).succeeded().quantized().is_empty());
}
