//! A model's `config.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use crate::error::IoContext;
use crate::{Error, Result};

/// Python writes `Infinity`, which is not JSON. This number stands for it meanwhile.
const INFINITY: (&str, &str) = ("Infinity", "9e99999999");

/// Values stay text, so that no number changes by being parsed.
type Fields = BTreeMap<String, Box<RawValue>>;

pub(super) struct Config {
    text: String,
    fields: Fields,
    /// The first dimension of the embeddings, in this config and in those inside it.
    vocabularies: Vec<usize>,
    /// Whether a loader may tie the output embeddings to the input's. Silence often means yes.
    pub(super) may_tie: bool,
}

fn field<T: DeserializeOwned>(fields: &Fields, name: &str) -> Option<T> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

impl Config {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).at("read", path)?;
        let refuse = |why| Error::invalid(format!("{} {why}", path.display()));
        let fields: Fields = serde_json::from_str(&text.replace(INFINITY.0, INFINITY.1))
            .map_err(|error| refuse(format!("is not a JSON object ({error})")))?;
        if let Some(file) = field::<String>(&fields, "transformers_weights") {
            return Err(refuse(format!(
                "sets transformers_weights, so loaders would read {file} and not the exported \
                 weights; give as the base a copy without that field"
            )));
        }
        let inner: Vec<Fields> =
            Vec::from_iter(fields.keys().filter_map(|key| field(&fields, key)));
        let all = || inner.iter().chain([&fields]);
        let ties: Vec<bool> = Vec::from_iter(all().filter_map(|f| field(f, "tie_word_embeddings")));
        Ok(Self {
            vocabularies: all().filter_map(|f| field(f, "vocab_size")).collect(),
            may_tie: ties.is_empty() || ties.contains(&true),
            text,
            fields,
        })
    }

    /// Whether a shape has a row for each token.
    pub(super) fn has_vocabulary(&self, shape: &[usize]) -> bool {
        (shape.first()).is_some_and(|rows| self.vocabularies.contains(rows))
    }

    /// Whether the folder was saved from a model of this class.
    pub(super) fn is_architecture(&self, class: &str) -> bool {
        let names: Vec<String> = field(&self.fields, "architectures").unwrap_or_default();
        (names.iter()).any(|name| class.rsplit('.').next() == Some(name))
    }

    /// The text, changed if that is needed for a loader to choose the dtype that the run had.
    pub(super) fn with_dtype(mut self, dtype: Option<Dtype>) -> Result<String> {
        let name = match dtype {
            Some(Dtype::F16) => "float16",
            Some(Dtype::BF16) => "bfloat16",
            Some(Dtype::F32) => "float32",
            Some(Dtype::F64) => "float64",
            _ => return Ok(self.text),
        };
        let mut keys = vec!["dtype", "torch_dtype"];
        let stated = keys.iter().filter_map(|key| field(&self.fields, key));
        let stated: Vec<String> = stated.collect();
        if !stated.is_empty() {
            keys.retain(|key| self.fields.contains_key(*key));
            if stated.iter().all(|stated| stated == name) {
                return Ok(self.text);
            }
        }
        let bug = |error| Error::internal(format!("cannot write a config: {error}"));
        for key in keys {
            (self.fields).insert(key.into(), to_raw_value(name).map_err(bug)?);
        }
        let text = serde_json::to_string_pretty(&self.fields).map_err(bug)?;
        Ok(text.replace(INFINITY.1, INFINITY.0) + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_dtype_changes_and_only_if_it_must() {
        let text = r#"{"limit": [0.10, Infinity], "name": "Infinity", "torch_dtype": "float16"}"#;
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let with = |dtype| Config::read(file.path()).unwrap().with_dtype(Some(dtype));
        assert_eq!(with(Dtype::F16).unwrap(), text);
        assert_eq!(
            with(Dtype::F32).unwrap().replace(['\n', ' '], ""),
            text.replace("16", "32").replace(' ', "")
        );
    }
}
