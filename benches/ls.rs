//! `stepkeep ls` on 500 roots, beside plain reads of the files that it needs.
//!
//! `cargo bench --bench ls`. `docs/reference/performance.md` has the figures.

mod command;

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Instant, UNIX_EPOCH};

use command::{Outcome, median_ms, run};
use serde_json::{Value, json};
use stepkeep::{Adapter, Artifact, Artifacts, Capture, Checkpoint, Config, Identity, Looper, Plan};

const ROOTS: usize = 500;
/// Enough to fill the part of the journal that is read.
const STEPS: usize = 400;
const JOURNAL_BYTES: u64 = 256 << 10;
const RUNS: usize = 5;

/// The number of finished steps.
struct Layers(usize);

impl Adapter for Layers {
    type State = usize;

    fn identity(&self) -> stepkeep::Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> stepkeep::Result<Capture<usize>> {
        let name = format!("layers.{}", self.0);
        Ok(Capture::new(self.0).with_artifacts([(name.clone(), Artifact::bytes(name))]))
    }

    fn restore(&mut self, steps: usize, _: Artifacts) -> stepkeep::Result<()> {
        self.0 = steps;
        Ok(())
    }
}

/// Copies of one root as it stands in the last step of a run.
fn make_roots(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let original = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let checkpoint = Checkpoint::open(Config::new(original.path()).background(false))?;
    let looper = Looper::new(Plan::numbered("layer", STEPS)?).with(checkpoint);
    let path = |number| folder.join(format!("sweep-{}/run-{number}/ckpt", number % 10));
    let roots: Vec<_> = (0..ROOTS).map(path).collect();
    let _ = looper.run(&mut Layers(0), |job, _| {
        job.0 += 1;
        if job.0 == STEPS {
            copy(original.path(), &roots[0]).map_err(stepkeep::Error::job)?;
        }
        Ok(())
    })?;
    (roots[1..].iter()).try_for_each(|root| copy(&roots[0], root))?;
    Ok(roots)
}

fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let copied = match () {
            () if path.is_dir() => copy(&path, &to.join(name)),
            () if from.ends_with("objects") => fs::hard_link(&path, to.join(name)),
            () => fs::copy(&path, to.join(name)).map(drop),
        };
        // The run's temporary files come and go.
        copied.or_else(|error| if path.exists() { Err(error) } else { Ok(()) })?;
    }
    Ok(())
}

fn writer(root: &Path) -> Outcome<PathBuf> {
    let folder = fs::read_dir(root.join("work"))?.next();
    Ok(folder.ok_or("the root has no writer")??.path())
}

/// Moves every root's holder to another host, where its last heartbeat was this long ago.
fn set_heartbeats(roots: &[PathBuf], age_s: u64) -> Outcome<()> {
    let renewed_ms = UNIX_EPOCH.elapsed()?.as_millis() as u64 - age_s * 1000;
    let lease = json!({"host": "far", "pid": 7, "count": 9, "renewed_ms": renewed_ms});
    for root in roots {
        fs::write(writer(root)?.join("LEASE"), lease.to_string())?;
    }
    Ok(())
}

/// The floor: one thread reads the files that a line comes from, and parses only `CURRENT`.
fn read_plainly(root: &Path) -> Outcome<()> {
    let current: Value = serde_json::from_slice(&fs::read(root.join("CURRENT"))?)?;
    let manifest = current["stepkeep"]["generations"][0]["manifest"]["digest"].as_str();
    fs::read(root.join("objects").join(manifest.ok_or("no manifest")?))?;
    let writer = writer(root)?;
    for name in ["LEASE", "PULSE"] {
        fs::read(writer.join(name))?;
    }
    let mut journal = File::open(root.join("journal.jsonl"))?;
    let start = journal.metadata()?.len().checked_sub(JOURNAL_BYTES);
    journal.seek(SeekFrom::Start(start.ok_or("the journal is too short")?))?;
    journal.read_to_end(&mut Vec::new())?;
    Ok(())
}

fn main() -> Outcome<()> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let roots = make_roots(folder.path())?;
    let floor = median_ms(RUNS, || {
        let began = Instant::now();
        roots.iter().try_for_each(|root| read_plainly(root))?;
        Ok(began.elapsed())
    })?;
    println!("plain reads of {ROOTS} roots: {floor:.0} ms");
    for (case, age_s, state) in [
        ("running on another host", 0, "running"),
        ("dead there for an hour", 3600, "interrupted"),
        (
            "dead there for a minute, so that ls waits for a sign",
            60,
            "interrupted",
        ),
    ] {
        let time = median_ms(RUNS, || {
            set_heartbeats(&roots, age_s)?;
            let (time, lines) = run(&["ls".as_ref(), folder.path().as_ref()])?;
            match lines.matches(state).count() {
                ROOTS => Ok(time),
                found => Err(format!("{found} of {ROOTS} roots are {state}").into()),
            }
        })?;
        println!("{case}: {time:.0} ms, {:.1}× the plain reads", time / floor);
    }
    Ok(())
}
