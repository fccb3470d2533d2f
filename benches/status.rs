//! `stepkeep status` on a root of 100,000 artifacts, beside a start of the program that does nothing.
//!
//! `cargo bench --bench status`. `docs/reference/performance.md` has the figures.

mod command;

use command::{Outcome, median_ms, run};
use stepkeep::{Adapter, Artifact, Artifacts, Capture, Checkpoint, Config, Identity, Looper, Plan};

const STEPS: usize = 200;
const ARTIFACTS_PER_STEP: usize = 500;
const ARTIFACT_BYTES: usize = 32 << 10;
const RUNS: usize = 21;

/// The number of finished steps.
struct Experts(usize);

impl Adapter for Experts {
    type State = usize;

    fn identity(&self) -> stepkeep::Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> stepkeep::Result<Capture<usize>> {
        let expert = |expert| {
            let name = format!("layers.{}.experts.{expert}", self.0);
            let mut bytes = name.clone().into_bytes();
            bytes.resize(ARTIFACT_BYTES, 0);
            (name, Artifact::bytes(bytes))
        };
        Ok(Capture::new(self.0).with_artifacts((0..ARTIFACTS_PER_STEP).map(expert)))
    }

    fn restore(&mut self, steps: usize, _: Artifacts) -> stepkeep::Result<()> {
        self.0 = steps;
        Ok(())
    }
}

/// The median milliseconds of a whole run of the command.
fn time(arguments: &[&std::ffi::OsStr]) -> Outcome<f64> {
    median_ms(RUNS, || Ok(run(arguments)?.0))
}

fn main() -> Outcome<()> {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let checkpoint = Checkpoint::open(Config::new(root.path()))?;
    let handle = checkpoint.handle();
    let looper = Looper::new(Plan::numbered("layer", STEPS)?).with(checkpoint);
    let outcome = looper.run(&mut Experts(0), |job, _| {
        job.0 += 1;
        Ok(())
    })?;
    println!("{outcome}, with {} artifacts", handle.artifacts().len());
    let idle = time(&["--version".as_ref()])?;
    let report = |layout: &str| {
        let status = time(&["status".as_ref(), root.path().as_ref()])?;
        println!(
            "{layout}: {status:.1} ms, {:.1}× the {idle:.1} ms of --version",
            status / idle
        );
        Ok(())
    };
    report("in packs")?;
    // Large artifacts get a file each. Empty files stand in, since `status` reads none.
    for number in 0..STEPS * ARTIFACTS_PER_STEP {
        let name = stepkeep::Digest::of(&number.to_le_bytes()).to_string();
        std::fs::File::create(root.path().join("objects").join(name))?;
    }
    report("with a file for each")
}
