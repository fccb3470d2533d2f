//! What watching costs: a worker's reports, and a busy sampler.
//!
//! `cargo bench --bench watching`. `docs/reference/performance.md` has the figures.

use std::error::Error;
use std::hint::black_box;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use stepkeep::usage::Sampler;
use stepkeep::workers::{Board, Phase};
use stepkeep::{Checkpoint, Config};

const CALLS: u32 = 10_000_000;
const SAMPLED: Duration = Duration::from_secs(20);
const CHILDREN: usize = 16;

/// The median of five rounds.
fn nanoseconds(call: impl Fn(u32)) -> f64 {
    let mut rounds = [(); 5].map(|()| {
        let began = Instant::now();
        (0..CALLS).for_each(&call);
        began.elapsed()
    });
    rounds.sort();
    rounds[2].as_nanos() as f64 / f64::from(CALLS)
}

/// The percentage of a core that this process uses while its main thread sleeps.
fn background_percent() -> f64 {
    let cpu = || clock_gettime(ClockId::ProcessCPUTime);
    let before = cpu();
    std::thread::sleep(SAMPLED);
    let used = Duration::try_from(cpu() - before).unwrap_or_default();
    100.0 * used.as_secs_f64() / SAMPLED.as_secs_f64()
}

fn main() -> Result<(), Box<dyn Error>> {
    let board = Board::create(1)?;
    let worker = board.register();
    worker.start_job(0);
    let phases = [Phase::COMPILING, board.phase("named")?];
    let clock = nanoseconds(|_| _ = black_box(Instant::now()));
    for (name, time) in [
        (
            "set_phase",
            nanoseconds(|n| worker.set_phase(phases[n as usize % 2])),
        ),
        ("tick", nanoseconds(|_| worker.tick())),
    ] {
        println!(
            "{name}: {time:.1} ns, {:.2} times a read of the clock",
            time / clock
        );
    }
    drop(board);

    // Each ends when its input is closed.
    let idle = || Command::new("cat").stdin(Stdio::piped()).spawn();
    let _children = [(); CHILDREN]
        .map(|()| idle())
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    let sampler = Sampler::new(std::process::id());
    sampler.set_busy(true);
    sampler.start()?;
    println!(
        "a busy sampler of {CHILDREN} children: {:.3}% of a core",
        background_percent()
    );
    sampler.set_watched(true);
    println!("the same while watched: {:.3}%", background_percent());
    sampler.stop();

    let root = tempfile::tempdir()?;
    let _open = Checkpoint::open(Config::new(root.path()))?;
    println!(
        "all the threads of an open checkpoint: {:.3}%",
        background_percent()
    );
    Ok(())
}
