//! The Hugging Face folder that a model was loaded from. Links are followed, as its cache needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use super::config::Config;
use crate::error::IoContext;
use crate::state::tensor_file;
use crate::{Error, Result};

pub(super) const CONFIG: &str = "config.json";
pub(super) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// The one folder that a tokenizer reads.
const TEMPLATES: &str = "additional_chat_templates";

pub(super) struct Base {
    pub(super) folder: PathBuf,
    pub(super) config: Config,
    pub(super) shards: Vec<PathBuf>,
    pub(super) tensors: BTreeMap<String, BaseTensor>,
}

pub(super) struct BaseTensor {
    pub(super) shard: usize,
    /// Where its data begins in the file.
    pub(super) start: u64,
    pub(super) info: TensorInfo,
}

impl BaseTensor {
    pub(super) fn len(&self) -> u64 {
        (self.info.data_offsets.1 - self.info.data_offsets.0) as u64
    }
}

/// Whether a file holds weights in some format, or lists the files that do.
pub(super) fn is_weights(file: &Path) -> bool {
    const FORMATS: &str =
        "safetensors bin pt pth ckpt h5 msgpack npz ot gguf onnx onnx_data tflite";
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let format = name.trim_end_matches(".index.json").rsplit_once('.');
    format.is_some_and(|(_, format)| FORMATS.split(' ').any(|known| known == format))
}

impl Base {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        if !folder.join(CONFIG).exists() {
            return Err(Error::not_found(format!(
                "{} has no {CONFIG}; the base is the folder that the model was loaded from, which \
                 for a model of the Hub `hf download NAME` prints",
                folder.display()
            )));
        }
        let mut base = Self {
            folder: folder.into(),
            config: Config::read(&folder.join(CONFIG))?,
            shards: shards_of(folder)?,
            tensors: BTreeMap::new(),
        };
        for (shard, path) in base.shards.iter().enumerate() {
            let file = File::open(path).at("open", path)?;
            let len = file.metadata().at("look at", path)?.len() as usize;
            let read = |wanted: usize| {
                let mut bytes = vec![0; wanted.min(len)];
                file.read_exact_at(&mut bytes, 0).at("read", path)?;
                Ok(bytes)
            };
            let (header, metadata) = tensor_file::read_header(len, read)
                .map_err(|error| error.noting(&format!("reading {}", path.display())))?;
            for (key, info) in metadata.tensors() {
                let (start, info) = ((header.len() + info.data_offsets.0) as u64, info.clone());
                let tensor = BaseTensor { shard, start, info };
                if base.tensors.insert(key.clone(), tensor).is_some() {
                    let folder = folder.display();
                    return Err(Error::invalid(format!("two shards of {folder} have {key}")));
                }
            }
        }
        Ok(base)
    }

    /// The files to copy as they are, and the names of what an export has no counterpart of.
    pub(super) fn other_files(&self) -> Result<(Vec<PathBuf>, Vec<String>)> {
        let (mut copied, mut left_out) = (Vec::new(), Vec::new());
        let mut folders = vec![PathBuf::new()];
        while let Some(below) = folders.pop() {
            let folder = self.folder.join(&below);
            for entry in fs::read_dir(&folder).at("list", &folder)? {
                let entry = entry.at("list", &folder)?;
                let (name, path) = (below.join(entry.file_name()), entry.path());
                let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
                let is_rewritten = name == *CONFIG || name == *INDEX || self.shards.contains(&path);
                if is_hidden || is_rewritten {
                } else if name == *TEMPLATES {
                    folders.push(name);
                } else if !is_weights(&name) && fs::metadata(&path).at("read", &path)?.is_file() {
                    copied.push(name);
                } else {
                    left_out.push(name.display().to_string());
                }
            }
        }
        left_out.sort();
        Ok((copied, left_out))
    }
}

/// The files that transformers would load.
fn shards_of(folder: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
    if single.exists() {
        return Ok(vec![single]);
    }
    if !index.exists() {
        return Err(Error::invalid(format!(
            "{} has neither {SINGLE} nor {INDEX}, and other formats, such as pytorch_model.bin, \
             are not read; load it once, and give what save_pretrained writes as the base",
            folder.display()
        )));
    }
    let Index { weight_map } = serde_json::from_slice(&fs::read(&index).at("read", &index)?)
        .map_err(|error| Error::invalid(format!("{} is malformed ({error})", index.display())))?;
    let names: BTreeSet<_> = weight_map.into_values().collect();
    Ok(names.iter().map(|name| folder.join(name)).collect())
}
