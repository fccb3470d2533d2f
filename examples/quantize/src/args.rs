//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use serde::Serialize;
use stepkeep::{Interval, Resume};

use crate::maths::grid::Grid;

/// The options that decide the result.
#[derive(Clone, Copy, Serialize)]
pub struct Settings {
    #[serde(flatten)]
    pub grid: Grid,
    pub samples: usize,
    pub seq_len: usize,
    pub seed: u64,
}

/// Quantizes a Llama-type model with GPTQ, on the CPU.
///
/// Kill it at any time: the same command carries on from the last saved layer, and ends with the
/// same bytes. Ctrl-C saves the current layer and exits with 75.
#[derive(clap::Parser)]
#[command(version)]
pub struct Args {
    /// A model folder or a Hugging Face name [default: a small built-in model]
    #[arg(long, value_name = "FOLDER|NAME")]
    pub model: Option<PathBuf>,

    /// Calibration text: plain text, or JSON lines or a JSON list with a "text" field. A finished
    /// root is exported even if this file has gone [default: a built-in English text]
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,

    /// The folder that holds the checkpoints
    #[arg(long, value_name = "FOLDER", default_value = "quantize-ckpt")]
    pub root: PathBuf,

    /// Keep a copy of the checkpoint in a bucket (s3://bucket/prefix, gs://, az://) or another folder, and resume from it if the root is lost
    #[arg(long, value_name = "URL", conflicts_with = "drill")]
    pub mirror: Option<String>,

    /// Where the quantized model is written
    #[arg(long, value_name = "FOLDER", default_value = "quantize-out")]
    pub out: PathBuf,

    /// Bits for each weight
    #[arg(long, default_value = "4", value_parser = PossibleValuesParser::new(["4", "8"]).try_map(|bits| bits.parse::<u8>()))]
    bits: u8,

    /// How many weights share a scale. It must divide the inputs of every linear layer
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = at_least(1))]
    group_size: usize,

    /// How many calibration sequences to use
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = at_least(1))]
    samples: usize,

    /// Tokens in each calibration sequence
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = at_least(2))]
    seq_len: usize,

    /// Seeds the random choice of calibration tokens for each Hessian
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// How often to save: every N layers, or after a time such as 10m or 04:00:00
    #[arg(long, value_name = "N|TIME", default_value = "layer:1")]
    pub interval: Interval,

    /// Whether to carry on from a checkpoint: auto (if there is one), required (fail if there is
    /// none) or never (fail if there is one)
    #[arg(long, value_name = "POLICY", default_value = "auto")]
    pub resume: Resume,

    /// Resume although this setting differs from the checkpoint's, such as runtime.simd; may be
    /// repeated
    #[arg(long, value_name = "PATH")]
    pub allow_change: Vec<String>,

    /// Replace an export in --out that another model or other settings made
    #[arg(long)]
    pub overwrite: bool,

    /// Test resuming: run once straight and once under random SIGKILLs, in temporary folders, and
    /// compare the outputs
    #[arg(long)]
    pub drill: bool,
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    (least..1 << 32).into()
}

impl Args {
    pub fn settings(&self) -> Settings {
        let (bits, group_size) = (self.bits, self.group_size);
        Settings {
            grid: Grid { bits, group_size },
            samples: self.samples,
            seq_len: self.seq_len,
            seed: self.seed,
        }
    }

    /// The flags that give another process the same job, without the folders.
    pub fn job_flags(&self) -> Vec<OsString> {
        let mut flags: Vec<OsString> = vec![
            format!("--bits={}", self.bits).into(),
            format!("--group-size={}", self.group_size).into(),
            format!("--samples={}", self.samples).into(),
            format!("--seq-len={}", self.seq_len).into(),
            format!("--seed={}", self.seed).into(),
            format!("--interval={}", self.interval).into(),
        ];
        for (flag, path) in [
            ("--model", &self.model),
            ("--calibration", &self.calibration),
        ] {
            flags.extend(path.iter().flat_map(|path| [flag.into(), path.into()]));
        }
        flags
    }
}
