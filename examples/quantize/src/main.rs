//! A GPTQ quantizer for Llama-type models that survives being killed.
//!
//! To checkpoint a job of your own, read `checkpoint.rs`, and `job.rs` for what it saves.

mod args;
mod atomic;
mod calibration;
mod checkpoint;
mod drill;
mod events;
mod export;
mod job;
mod maths;
mod model;
mod report;
mod text;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use stepkeep::Outcome;

use crate::args::Args;
use crate::calibration::Calibration;
use crate::export::Target;
use crate::job::Job;
use crate::model::SINGLE;
use crate::report::{Report, print};

fn main() -> ExitCode {
    let args = Args::parse();
    let ended = if args.drill {
        drill::run(&args)
    } else {
        quantize(&args)
    };
    ended.unwrap_or_else(|error| {
        report::error(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn quantize(args: &Args) -> Result<ExitCode> {
    let (settings, report) = (args.settings(), Report::new());
    events::listen(report.clone())?;
    let checkpoint = checkpoint::open(args)?;

    let model = model::open(args.model.as_deref())?;
    model.config.check(settings.grid, settings.seq_len)?;
    let calibration = Calibration::open(args, &model)?;

    let mut job = Job::new(model, settings, calibration)?;
    let target = Target::new(&args.out, &job, args.overwrite)?;
    let check = |job: &Job| target.check(&job.model);
    let (outcome, layers) =
        checkpoint::run(checkpoint, &mut job, &report, check).inspect_err(|_| report.clear())?;
    if let Outcome::Stopped { cursor, .. } = outcome {
        let layers = job.model.config.layers;
        print(format_args!(
            "stopped after layer {cursor}/{layers}; run the same command to carry on"
        ));
    } else {
        let digest = export::write(&target, &job.model, settings.grid, &layers)
            .context("every layer is saved, so a rerun only exports; this export failed")?;
        print(format_args!(
            "wrote {} (BLAKE3 {digest})",
            args.out.join(SINGLE).display()
        ));
    }
    Ok(ExitCode::from(outcome.exit_code()))
}
