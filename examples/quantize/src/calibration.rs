//! The tokens that the quantized model is fitted to.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use stepkeep::Digest;

use crate::args::Args;
use crate::model::{Model, TOKENIZER};
use crate::{report, text};

/// Model-written English prose and a little code, for when no file is given.
const BUILT_IN: &str = include_str!("calibration.txt");

const RENDER_CHATS: &str = "render each conversation with the tokenizer's \
    apply_chat_template(messages, tokenize=False), and save the results as JSON lines with a \
    \"text\" field";

/// The tokens' path in the identity.
pub const IN_IDENTITY: &str = "calibration.tokens";

pub struct Calibration {
    /// The digest of the tokens, for the identity.
    pub digest: Digest,
    /// A digest of the file's name and of the tokenizer. There is none for the built-in text.
    pub source: Option<String>,
    /// `None` if the file has gone and every layer is saved.
    pub tokens: Option<Vec<u32>>,
}

impl Calibration {
    /// The export needs no tokens, so a finished root's own digest stands in for a file that has gone.
    pub fn open(args: &Args, model: &Model) -> Result<Self> {
        let (file, settings) = (args.calibration.as_deref(), args.settings());
        let source = file.map(|file| {
            let tokenizer = model.files.get(TOKENIZER).map_or(&[][..], Vec::as_slice);
            let parts = [file.as_os_str().as_encoded_bytes(), b"\0", tokenizer];
            Digest::of(&parts.concat()).to_string()
        });
        let (digest, tokens) = match file.filter(|file| matches!(file.try_exists(), Ok(false))) {
            Some(file) => {
                let gone = format!("the calibration file {} does not exist", file.display());
                let digest = finished_digest(args, source.as_deref()).context(gone.clone())?;
                report::warn(format_args!(
                    "{gone}; exporting the layers as they were calibrated when they were saved"
                ));
                (digest, None)
            }
            None => {
                let tokens = tokens(file, model, settings.samples, settings.seq_len)?;
                let bytes: Vec<u8> = tokens.iter().flat_map(|t| t.to_le_bytes()).collect();
                (Digest::of(&bytes), Some(tokens))
            }
        };
        Ok(Self {
            digest,
            source,
            tokens,
        })
    }
}

/// The digest of the tokens that a finished root was calibrated on. With no tokens to compare, only
/// `source` tells a file that has gone from a mistyped name, or from another tokenizer.
fn finished_digest(args: &Args, source: Option<&str>) -> Result<Digest> {
    let root = args.root.display();
    let saved = match stepkeep::load(&args.root) {
        Err(stepkeep::Error::NotFound { .. }) if args.mirror.is_some() => bail!(
            "check --calibration, or if the mirror holds a finished run, `stepkeep pull` it to {root}"
        ),
        Err(stepkeep::Error::NotFound { .. }) => bail!("check --calibration"),
        saved => saved?,
    };
    let (cursor, layers) = (saved.cursor(), saved.plan().len());
    ensure!(
        saved.is_finished(),
        "{root} has only {cursor} of {layers} layers, so put the file back or give its new path"
    );
    let digest = (saved.identity().get(IN_IDENTITY)).and_then(|digest| digest.as_str());
    let digest = digest.with_context(|| format!("{root} belongs to another program"))?;
    let saved_source = saved.state().get("source").and_then(|it| it.as_str());
    ensure!(
        saved_source == source || args.allow_change.iter().any(|path| path == IN_IDENTITY),
        "{root} does not record that it was calibrated on a file of that name with this tokenizer; \
         check --calibration and --model, or export it anyway with --allow-change {IN_IDENTITY}"
    );
    Ok(digest.parse()?)
}

/// `samples` windows of `seq_len` tokens, spread evenly over the text without overlap.
fn tokens(file: Option<&Path>, model: &Model, samples: usize, seq_len: usize) -> Result<Vec<u32>> {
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
        bail!(
            "tokenizer.json gives token {token}, but vocab_size is {vocabulary}; use the \
             tokenizer that belongs to this model"
        );
    }
    Ok(tokens)
}

fn read(path: &Path) -> Result<String> {
    extract_text(path).with_context(|| format!("cannot read {}", path.display()))
}

fn extract_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path)?;
    ensure!(
        !(bytes.starts_with(b"PAR1") && bytes.contains(&0)),
        "it is a Parquet file; convert it to JSON lines with a \"text\" field, as with \
         pandas.read_parquet(FILE).to_json(\"text.jsonl\", orient=\"records\", lines=True)"
    );
    let text = text::decode(bytes)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let first_line = text.trim_start().lines().next().unwrap_or_default();
    let is_json = matches!(extension.to_str(), Some("json" | "jsonl" | "ndjson"))
        || (first_line.parse::<Value>()).is_ok_and(|record| record.get("text").is_some());
    let first = serde_json::Deserializer::from_str(&text).into_iter().next();
    let is_chat_file = matches!(first, Some(Ok(value)) if is_chat(&value));
    let (text, used) = match is_json {
        true => (documents(&text)?, "only its \"text\" fields are used"),
        false => (text, "it is read as plain text, JSON syntax and all"),
    };
    if is_chat_file {
        let path = path.display();
        report::warn(format_args!(
            "{path} is a chat file, and {used}; to calibrate on its conversations, {RENDER_CHATS}"
        ));
    }
    Ok(text)
}

/// Whether this is a conversation or one of its turns, or a list that begins with either.
fn is_chat(value: &Value) -> bool {
    let record = value.get(0).unwrap_or(value);
    let has = |key| !record[key].is_null();
    ["messages", "conversations", "conversation"]
        .into_iter()
        .any(has)
        || (has("role") && has("content"))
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
                let number = texts.len() + 1;
                ensure!(
                    !is_chat(record),
                    "it is a chat file (record {number} has messages, and no \"text\" field); \
                     {RENDER_CHATS}"
                );
                bail!(
                    "record {number} has no \"text\" field that is a string; put each record's \
                     text in a field of that name"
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
