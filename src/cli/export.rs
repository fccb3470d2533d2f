//! `stepkeep export`

use std::path::PathBuf;

use super::output::{Code, Output, count, size};
use crate::Result;
use crate::operate::{self, ExportOptions};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints. Of a group of ranks, name one, such
    /// as ckpt/rank-0
    root: PathBuf,
    /// The folder to write to, or with --safetensors the file
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Merge the artifacts that are safetensors files into one file, with keys ARTIFACT.KEY. Other
    /// artifacts are listed and left out
    #[arg(long)]
    safetensors: bool,
    /// Write a Hugging Face folder: the tensors that run.track or run.track_changes saved, and
    /// everything else from this folder, which the model was loaded from
    #[arg(long, value_name = "MODEL_FOLDER", conflicts_with = "safetensors")]
    base: Option<PathBuf>,
    /// Export even if the job has steps left, or from an older checkpoint if the newest is damaged
    #[arg(long)]
    partial: bool,
    /// Replace files that exist. Other files in the folder stay
    #[arg(long, alias = "force")]
    overwrite: bool,
}

pub(super) fn run(args: &Args, out: &mut Output) -> Result<Code> {
    let mut options = ExportOptions::default()
        .safetensors(args.safetensors)
        .partial(args.partial);
    if let Some(base) = &args.base {
        options = options.base(base);
    }
    let export = operate::export(&args.root, &args.out, &options.overwrite(args.overwrite))?;
    out.report(&export, |out| {
        for (name, file) in &export.renamed {
            out.line(format!(
                "{name:?} is no safe path, and was written as {file}"
            ));
        }
        for name in &export.skipped {
            out.line(format!(
                "{name:?} is not a safetensors file, and was left out"
            ));
        }
        if !export.other_files.is_empty() {
            let others = crate::events::list(&export.other_files);
            out.line(format!(
                "the folder also holds files that are not from this export: {others}"
            ));
        }
        if !export.left_out.is_empty() {
            let left_out = crate::events::list(&export.left_out);
            out.line(format!("these parts of the base were left out: {left_out}"));
        }
        let what = match args.base {
            Some(_) => format!(
                "a model with {} from the run and {} from the base",
                count(export.tensors_from_run, "tensor"),
                export.tensors_from_base
            ),
            None => count(export.artifacts, "artifact"),
        };
        out.line(format!(
            "wrote {what} ({}) after {} steps to {}",
            size(export.bytes),
            export.finished,
            args.out.display()
        ));
    })?;
    Ok(Code::Fine)
}
