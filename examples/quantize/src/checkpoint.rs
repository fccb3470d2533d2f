//! The code that lets the job survive a kill: the adapter, and the loop that drives it.

use std::time::Instant;

use stepkeep::{
    Adapter, Artifact, Artifacts, Capture, Checkpoint, Config, Digest, Identity, Looper, Outcome,
    Plan, Result, Signal,
};

use crate::args::Args;
use crate::calibration;
use crate::job::{ALGORITHM, Job, Progress};
use crate::maths::simd_level;
use crate::model::config::layer_name;
use crate::report::Report;

impl Adapter for Job {
    type State = Progress;

    /// Everything that decides the result. It names no paths, so the files may move.
    fn identity(&self) -> Result<Identity> {
        let config = self.model.json.to_string();
        Identity::new()
            .with("algorithm", &ALGORITHM)?
            .with("quantization", &self.settings)?
            .with("source.config", &Digest::of(config.as_bytes()))?
            .with("source.weights", &self.fingerprints)?
            .with(calibration::IN_IDENTITY, &self.calibration.digest)?
            .with("runtime.simd", &simd_level())
    }

    /// Moves the unsaved layers into the capture, so their memory is freed as soon as they are on the disk.
    fn capture(&mut self) -> Result<Capture<Progress>> {
        let layers = self.unsaved_layers.drain(..);
        let layers = layers.map(|(name, tensors)| (name, Artifact::tensors(tensors)));
        Ok(Capture::new(self.progress.clone()).with_artifacts(layers))
    }

    /// Later layers do not need the earlier ones, so those stay on the disk until the export.
    fn restore(&mut self, progress: Progress, _layers: Artifacts) -> Result<()> {
        self.progress = progress;
        Ok(())
    }
}

/// Takes the root's lease. Call it before any slow loading, so that a second copy fails at once.
pub fn open(args: &Args) -> Result<Checkpoint> {
    let mut config = Config::new(&args.root)
        .interval(args.interval)
        .resume(args.resume);
    if let Some(url) = &args.mirror {
        config = config.mirror(url);
    }
    Checkpoint::open(config.allow_changes(&args.allow_change))
}

/// Quantizes the layers that are left, unless a signal stops the loop first. Returns how it
/// ended, and the packed layers that are on the disk. `check` may still refuse the job once the
/// checkpoint has accepted it.
pub fn run(
    checkpoint: Checkpoint,
    job: &mut Job,
    report: &Report,
    check: impl FnOnce(&Job) -> anyhow::Result<()>,
) -> anyhow::Result<(Outcome, Artifacts)> {
    let (layers, handle) = (job.model.config.layers, checkpoint.handle());
    let plan = Plan::named("layer", (0..layers).map(layer_name))?;
    let looper = Looper::new(plan).with(checkpoint);
    let looper = looper.stop_on_signals([Signal::Int, Signal::Term])?;

    let mut run = looper.start(job)?;
    check(job)?;
    if run.cursor() == 0 {
        job.begin()?;
    }
    let watch = report.start(run.cursor(), layers, handle.stats().blocked());
    while let Some(step) = run.next_step() {
        let began = Instant::now();
        job.quantize(step.index())?;
        report.quantized(began.elapsed());
        run.boundary(job, &step)?;
    }
    let outcome = run.finish(job)?;
    report.finish(watch, handle.stats().blocked());
    Ok((outcome, handle.artifacts()))
}
