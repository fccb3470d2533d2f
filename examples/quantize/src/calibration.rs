//! The tokens that the quantized model is fitted to.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::model::Model;
use crate::text;

/// Model-written English prose and a little code, for when no file is given.
const BUILT_IN: &str = include_str!("calibration.txt");

/// `samples` windows of `seq_len` tokens, spread evenly over the text without overlap.
pub fn tokens(
    file: Option<&Path>,
    model: &Model,
    samples: usize,
    seq_len: usize,
) -> Result<Vec<u32>> {
    let (name, text) = match file {
        Some(path) => (path.display().to_string(), read(path)?),
        None => ("the built-in text".into(), BUILT_IN.into()),
    };
    let tokenizer = model.tokenizer()?;
    let encode = |text: &str, special| match tokenizer.encode_fast(text, special) {
        Ok(encoding) => Ok(encoding.get_ids().to_vec()),
        Err(error) => Err(anyhow!("cannot tokenize {name}: {error}")),
    };
    // A model that always sees a start token gets one in each window too.
    let mut start = encode("", true)?;
    start.truncate(1);
    start.retain(|&token| Some(u64::from(token)) == model.config.start_token);

    // The tokenizer's memory is many times its input, so it gets about 1 MiB of lines at a time.
    let (mut all, mut rest) = (Vec::new(), text.trim());
    while !rest.is_empty() {
        let from = rest.ceil_char_boundary(1 << 20);
        let end = rest[from..]
            .find('\n')
            .map_or(rest.len(), |at| from + at + 1);
        all.extend(encode(&rest[..end], false)?);
        rest = &rest[end..];
    }

    let width = seq_len - start.len();
    let (found, needed) = (all.len(), samples.saturating_mul(width));
    ensure!(
        found >= needed,
        "too little calibration text: {name} has {found} tokens, and {samples} samples of \
         {seq_len} need {needed}; give more text with --calibration, or lower --samples or --seq-len"
    );
    let windows = all.chunks(found / samples).take(samples);
    let tokens: Vec<u32> = (windows
        .flat_map(|w| start.iter().chain(&w[..width]))
        .copied())
    .collect();
    let vocabulary = model.config.vocabulary;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        bail!("tokenizer.json gives token {token}, but vocab_size is {vocabulary}");
    }
    Ok(tokens)
}

fn read(path: &Path) -> Result<String> {
    let text = text::read(path)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let first: Option<Value> = (text.trim_start().lines().next()).and_then(|l| l.parse().ok());
    let is_json = matches!(extension.to_str(), Some("json" | "jsonl" | "ndjson"))
        || first.is_some_and(|record| record.get("text").is_some());
    if is_json {
        return documents(&text).with_context(|| format!("cannot read {}", path.display()));
    }
    Ok(text)
}

/// Joins the texts of JSON lines or of a JSON list.
fn documents(json: &str) -> Result<String> {
    let mut texts = Vec::new();
    for value in serde_json::Deserializer::from_str(json).into_iter() {
        let records = match value.context("it is not valid JSON")? {
            Value::Array(records) => records,
            record => vec![record],
        };
        for record in &records {
            let Some(text) = record.get("text").unwrap_or(record).as_str() else {
                bail!(
                    "record {} has no \"text\" field that is a string",
                    texts.len() + 1
                );
            };
            texts.push(text.to_owned());
        }
    }
    Ok(texts.join("\n\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_as(name: &str, content: &str) -> Result<String> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(name), content).unwrap();
        read(&folder.path().join(name))
    }

    #[test]
    fn json_records_give_their_text_and_not_their_syntax() {
        let lines = "{\"id\": 1, \"text\": \"one\"}\r\n\r\n{\"text\": \"two\"}\r\n";
        for (name, content) in [
            ("a.jsonl", lines),
            ("a.txt", lines),
            ("a.JSON", "[\n{\"text\": \"one\"}, \"two\"]"),
        ] {
            assert_eq!(read_as(name, content).unwrap(), "one\n\ntwo", "{name}");
        }
    }

    #[test]
    fn a_record_without_text_is_named() {
        let error = read_as("a.jsonl", "{\"text\": \"one\"}\n{\"body\": \"two\"}").unwrap_err();
        assert!(format!("{error:#}").contains("a.jsonl: record 2 has no \"text\""));
    }

    #[test]
    fn windows_are_spread_over_the_whole_text() {
        let folder = tempfile::tempdir().unwrap();
        let (file, model) = (
            folder.path().join("a.txt"),
            crate::model::open(None).unwrap(),
        );
        std::fs::write(&file, "abcdefghijklm").unwrap();
        let tokens = tokens(Some(&file), &model, 3, 2).unwrap();
        assert_eq!(tokens, b"abefij".map(u32::from));
    }
}
