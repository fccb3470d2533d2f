//! The output folder.

use std::fs;
use std::process::Command;

use half::f16;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::support::{PROGRAM, Run};
use crate::tiny::{TINY, Tiny};

#[test]
fn the_folder_holds_a_gptq_model_that_is_close_to_its_source() {
    for (bits, tolerance) in [(4, 0.2), (8, 0.02)] {
        let mut tiny = Tiny::new();
        let dir = tiny.workdir();
        let run = dir.run(&format!("{TINY} --bits {bits}")).succeeded();
        assert!(run.out.contains("checkpoint calls took"), "{run:#?}");
        assert!(run.out.contains(&dir.digest().to_string()), "{run:#?}");
        assert_eq!(
            dir.list("quantize-out"),
            ["config.json", "model.safetensors", "tokenizer.json"]
        );

        let config = fs::read(dir.path("quantize-out/config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        let settings = config
            .as_object_mut()
            .unwrap()
            .remove("quantization_config")
            .unwrap();
        assert_eq!(config, tiny.config);
        assert_eq!(settings["quant_method"], "gptq");
        assert_eq!([&settings["bits"], &settings["group_size"]], [bits, 16]);

        let bytes = fs::read(dir.path("quantize-out/model.safetensors")).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let head: Vec<u8> = tiny
            .values("lm_head.weight")
            .iter()
            .flat_map(|v| v.to_le_bytes())
            .collect();
        assert_eq!(file.tensor("lm_head.weight").unwrap().data(), head);

        // This layer has 32 outputs and 48 inputs.
        let linear = "model.layers.2.mlp.down_proj";
        let part = |name: &str, dtype, shape: &[usize]| {
            let tensor = file.tensor(&format!("{linear}.{name}")).unwrap();
            assert_eq!((tensor.dtype(), tensor.shape()), (dtype, shape));
            tensor.data()
        };
        let qweight = part("qweight", Dtype::I32, &[48 * bits / 32, 32])
            .as_chunks()
            .0;
        let qzeros = part("qzeros", Dtype::I32, &[3, bits]).as_chunks().0;
        let scales = part("scales", Dtype::F16, &[3, 32]).as_chunks().0;
        let g_idx = part("g_idx", Dtype::I32, &[48]).as_chunks().0;
        let field = |word, at: usize| {
            (u32::from_le_bytes(word) >> (at * bits % 32) & ((1 << bits) - 1)) as f32
        };
        let (mut error, mut size) = (0.0, 0.0);
        for (at, weight) in tiny.values(&format!("{linear}.weight")).iter().enumerate() {
            let (output, input) = (at / 48, at % 48);
            let cell = u32::from_le_bytes(g_idx[input]) as usize * 32 + output;
            let code = field(qweight[input * bits / 32 * 32 + output], input);
            let zero = field(qzeros[cell * bits / 32], output) + 1.0;
            error += ((code - zero) * f16::from_le_bytes(scales[cell]).to_f32() - weight).abs();
            size += weight.abs();
        }
        assert!(error / size < tolerance, "{bits} bits: {}", error / size);
    }
}

#[test]
fn a_rerun_after_a_failed_export_runs_no_step_and_exports() {
    let dir = Tiny::new().workdir();
    // The limit, 32 or 64 KiB by the shell, admits the checkpoint's files but not the model.
    let mut limited = Command::new("sh");
    limited.current_dir(dir.path(".")).arg("-c");
    limited
        .arg(format!("trap '' XFSZ; ulimit -f 64; exec \"$0\" {TINY}"))
        .arg(PROGRAM);
    let failed = Run::of(&mut limited);
    assert_eq!(
        (failed.code, failed.saved()),
        (Some(1), vec![1, 2, 3]),
        "{failed:#?}"
    );
    assert!(
        failed
            .err
            .contains("cannot write quantize-out/model.safetensors"),
        "{failed:#?}"
    );
    assert!(dir.list("quantize-out").is_empty());

    assert!(dir.run(TINY).succeeded().quantized().is_empty());
    assert_eq!(dir.digest(), Tiny::new().workdir().finish(TINY));
}

#[test]
fn the_source_and_other_peoples_files_are_never_overwritten() {
    let dir = Tiny::new().workdir();
    let source = fs::read(dir.path("tiny/model.safetensors")).unwrap();
    dir.run(&format!("{TINY} --out tiny"))
        .refused("that this program did not write");
    assert_eq!(
        fs::read(dir.path("tiny/model.safetensors")).unwrap(),
        source
    );

    for name in ["config.json", "tokenizer.json", "model-1-of-2.safetensors"] {
        let (folder, file) = (
            format!("has-{name}"),
            dir.path(&format!("has-{name}/{name}")),
        );
        fs::create_dir(dir.path(&folder)).unwrap();
        fs::write(&file, "mine").unwrap();
        dir.run(&format!("{TINY} --out {folder}"))
            .refused(&format!("holds a {name}"));
        assert_eq!(fs::read(&file).unwrap(), b"mine");
    }
    dir.run(&format!("{TINY} --out tiny/config.json"))
        .refused("cannot create the folder");
}

#[test]
fn another_jobs_export_is_replaced_only_when_asked_and_files_beside_it_stay() {
    let dir = Tiny::new().workdir();
    fs::write(dir.path("tiny/chat_template.jinja"), "old").unwrap();
    let first = dir.finish(TINY);
    assert!(dir.path("quantize-out/chat_template.jinja").exists());
    fs::remove_file(dir.path("tiny/chat_template.jinja")).unwrap();
    fs::write(dir.path("quantize-out/README.md"), "mine").unwrap();
    fs::write(
        dir.path("quantize-out/.model.safetensors.quantize-partial"),
        "killed",
    )
    .unwrap();

    let other = format!("{TINY} --bits 8 --root other");
    dir.run(&other)
        .refused("holds the export of another model or other settings");
    assert_eq!(dir.finish(&format!("{TINY} --root same")), first);
    assert_ne!(dir.finish(&format!("{other} --overwrite")), first);
    let expected = [
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ];
    assert_eq!(dir.list("quantize-out"), expected);
}
