//! Calibration files of the wrong kind, and those that have gone.

use std::fs;

use crate::tiny::{TINY, Tiny};

const WORDS: &str = "Some words to calibrate on. ";
const TURNS: &str = r#"[{"role": "user", "content": "Hello"}]"#;

#[test]
fn a_parquet_file_is_named_whatever_its_extension() {
    let dir = Tiny::new().workdir();
    for name in ["a.parquet", "a.jsonl"] {
        fs::write(dir.path(name), b"PAR1\x15\x04\xff\x03\0\0\0PAR1").unwrap();
        let run = dir.run(&format!("{TINY} --calibration {name}"));
        run.refused(&format!("{name}: it is a Parquet file; convert it"));
    }
    fs::write(dir.path("a.parquet"), format!("PAR1 {}", WORDS.repeat(9))).unwrap();
    dir.finish(&format!("{TINY} --calibration a.parquet"));
}

#[test]
fn a_chat_file_without_text_is_named() {
    let dir = Tiny::new().workdir();
    for (name, content) in [
        ("a.jsonl", format!("{{\"messages\": {TURNS}}}\n")),
        ("a.json", format!("[\n{{\"conversations\": {TURNS}}}]")),
        ("turns.jsonl", TURNS.into()),
    ] {
        fs::write(dir.path(name), content).unwrap();
        let run = dir.run(&format!("{TINY} --calibration {name}"));
        run.refused(&format!("{name}: it is a chat file (record 1 "));
        run.refused("apply_chat_template");
    }
}

#[test]
fn a_chat_file_that_can_be_read_is_used_with_a_warning() {
    let (dir, words) = (Tiny::new().workdir(), WORDS.repeat(9));
    fs::write(dir.path("plain.txt"), &words).unwrap();
    let digest = dir.finish(&format!("{TINY} --calibration plain.txt"));
    let both = format!("{{\"messages\": {TURNS}, \"text\": \"{words}\"}}");
    fs::write(dir.path("a.jsonl"), both).unwrap();
    let run = (dir.run(&format!("{TINY} --calibration a.jsonl"))).succeeded();
    assert!(
        run.err.contains("chat file, and only its \"text\""),
        "{run:#?}"
    );
    assert_eq!(dir.digest(), digest);

    let dir = Tiny::new().workdir();
    fs::write(
        dir.path("a.txt"),
        format!("{{\"messages\": {TURNS}}}\n").repeat(9),
    )
    .unwrap();
    let run = dir.run(&format!("{TINY} --calibration a.txt")).succeeded();
    assert!(
        run.err.contains("chat file, and it is read as plain"),
        "{run:#?}"
    );
}

#[test]
fn a_finished_root_is_exported_without_its_calibration_file() {
    let (dir, flags) = (Tiny::new().workdir(), format!("{TINY} --calibration a.txt"));
    dir.run(&flags)
        .refused("a.txt does not exist: check --calibration");
    fs::write(dir.path("a.txt"), WORDS.repeat(9)).unwrap();
    let digest = dir.finish(&flags);

    fs::remove_file(dir.path("a.txt")).unwrap();
    // The config stays, so the export must be recognised as this job's own.
    fs::remove_file(dir.path("quantize-out/model.safetensors")).unwrap();
    let run = dir.run(&flags).succeeded();
    assert!(run.quantized().is_empty(), "{run:#?}");
    assert!(run.err.contains("a.txt does not exist"), "{run:#?}");
    assert_eq!(dir.digest(), digest);
    dir.run(&format!("{flags} --seed 1"))
        .refused("quantization.seed");

    fs::write(dir.path("a.txt"), "Other words. ".repeat(20)).unwrap();
    dir.run(&flags).refused("calibration.tokens");
    fs::write(dir.path("a.txt"), WORDS.repeat(9)).unwrap();
    assert_eq!(dir.finish(&flags), digest);
}

#[test]
fn a_mistyped_file_or_another_tokenizer_is_not_taken_for_a_file_that_has_gone() {
    let advice = "--allow-change calibration.tokens";
    let dir = Tiny::new().workdir();
    let digest = dir.finish(TINY);
    let flags = format!("{TINY} --calibration a.txt");
    dir.run(&flags).refused(advice);
    dir.run(&format!("{flags} {advice}")).succeeded();
    assert_eq!(dir.digest(), digest);

    let dir = Tiny::new().workdir();
    fs::write(dir.path("a.txt"), WORDS.repeat(9)).unwrap();
    dir.finish(&flags);
    fs::remove_file(dir.path("a.txt")).unwrap();
    dir.run(&format!("{TINY} --calibration b.txt"))
        .refused(advice);
    let tokenizer = dir.path("tiny/tokenizer.json");
    let json = fs::read_to_string(&tokenizer).unwrap();
    fs::write(tokenizer, json + " ").unwrap();
    dir.run(&flags).refused(advice);
}

#[test]
fn an_unfinished_root_asks_for_its_calibration_file() {
    let (dir, flags) = (Tiny::new().workdir(), format!("{TINY} --calibration a.txt"));
    fs::write(dir.path("a.txt"), WORDS.repeat(20)).unwrap();
    dir.finish(&flags);
    stepkeep::operate::rewind(dir.path("quantize-ckpt"), 2, |_| true).unwrap();
    fs::remove_file(dir.path("a.txt")).unwrap();
    let run = dir.run(&flags);
    run.refused("a.txt does not exist: quantize-ckpt has only 2 of 3 layers");
    run.refused("put the file back");
}
