//! The output folder, in which only the files of an earlier export may be replaced.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use stepkeep::{Adapter, Digest};

use crate::atomic;
use crate::job::Job;
use crate::maths::gptq::DAMPING;
use crate::maths::grid::Grid;
use crate::model::{CONFIG, INDEX, Model, SINGLE};
use crate::text;

/// Marks a `config.json` as ours.
const QUANTIZER: &str = "stepkeep-quantize";

/// Where a job's export goes.
pub struct Target<'a> {
    out: &'a Path,
    /// The digest of the job's identity, to tell its own earlier export from another job's.
    job: String,
    overwrite: bool,
}

impl<'a> Target<'a> {
    pub fn new(out: &'a Path, job: &Job, overwrite: bool) -> Result<Self> {
        let job = Digest::of(format!("{:?}", job.identity()?).as_bytes()).to_string();
        Ok(Self {
            out,
            job,
            overwrite,
        })
    }

    /// Refuses a folder that cannot take the export, so that this is known before the work.
    pub fn check(&self, model: &Model) -> Result<()> {
        let folder = atomic::Folder::lock(self.out)?;
        earlier_files(self, model)?;
        folder.stage(CONFIG, |_| Ok(())).map(drop)
    }
}

/// Writes the folder. Whenever it holds `model.safetensors`, that file is whole and the others
/// belong to it; an earlier export stays until the new weights are on the disk.
pub fn write<T>(
    target: &Target,
    model: &Model,
    grid: Grid,
    weights: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let folder = atomic::Folder::lock(target.out)?;
    let earlier = earlier_files(target, model)?;
    let (staged, written) = folder.stage(SINGLE, weights)?;

    folder.remove(SINGLE)?;
    for name in earlier.iter().filter(|&name| name != CONFIG) {
        folder.remove(name)?;
    }
    // The configuration goes first, because it marks the other files as ours.
    let config = format!("{:#}\n", config(model, grid, &target.job)).into_bytes();
    let others = model.files.iter().map(|(name, bytes)| (*name, bytes));
    for (name, bytes) in [(CONFIG, &config)].into_iter().chain(others) {
        folder.write(name, bytes.as_slice())?;
    }
    folder.publish(staged, SINGLE)?;
    Ok(written)
}

fn file_names(model: &Model) -> Vec<&str> {
    [CONFIG, SINGLE]
        .into_iter()
        .chain(model.files.keys().copied())
        .collect()
}

fn config(model: &Model, grid: Grid, job: &str) -> Value {
    let mut config = model.json.clone();
    config["quantization_config"] = json!({
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": grid.bits,
        "group_size": grid.group_size,
        "sym": true,
        // To a loader this means that `g_idx` is shuffled, and ours is not.
        "desc_act": false,
        "true_sequential": true,
        "damp_percent": DAMPING,
        "meta": {
            "quantizer": [format!("{QUANTIZER}:{}", env!("CARGO_PKG_VERSION"))],
            "files": file_names(model),
            "job": job,
        },
    });
    config
}

/// The files that an earlier export left. Fails if anything else is in the way.
fn earlier_files(target: &Target, model: &Model) -> Result<Vec<String>> {
    let out = target.out;
    let config = text::read_json(&out.join(CONFIG)).unwrap_or_default();
    let meta = &config["quantization_config"]["meta"];
    let is_ours = meta["quantizer"][0]
        .as_str()
        .is_some_and(|name| name.starts_with(QUANTIZER));
    ensure!(
        !is_ours || target.overwrite || meta["job"] == target.job,
        "{} holds the export of another model or other settings; use another --out, or --overwrite",
        out.display()
    );
    let listed = meta["files"].as_array().filter(|_| is_ours);

    let (mut earlier, needed) = (Vec::new(), file_names(model));
    let unreadable = || format!("cannot list {}", out.display());
    for entry in fs::read_dir(out).with_context(unreadable)? {
        let name = entry
            .with_context(unreadable)?
            .file_name()
            .to_string_lossy()
            .into_owned();
        if listed.is_some_and(|listed| listed.iter().any(|file| *file == name)) {
            earlier.push(name);
            continue;
        }
        // Loaders would mix another model's shards with our weights.
        ensure!(
            !(needed.contains(&name.as_str()) || name == INDEX || name.ends_with(".safetensors")),
            "{} holds a {name} that this program did not write; nothing was overwritten, so use another --out",
            out.display()
        );
    }
    Ok(earlier)
}
