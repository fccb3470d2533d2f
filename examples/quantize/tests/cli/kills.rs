//! Killing, stopping and resuming the built-in model's run.

use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Signal;

use crate::support::{BUILT_IN, BUILT_IN_LAYERS, Run, STRAIGHT, Workdir};
use crate::tiny::{TINY, Tiny};

#[test]
fn a_run_killed_at_random_instants_ends_with_the_bytes_of_a_straight_run() {
    let dir = Workdir::new();
    let (mut saved, mut kills, mut to_first_save) = (0, 0, Duration::ZERO);
    loop {
        let (began, mut live) = (Instant::now(), dir.spawn(BUILT_IN));
        // Every other kill waits for a save, so the run advances on a machine of any speed. The
        // rest land anywhere from the start of the process: in the lease, the restore or a commit.
        if kills % 2 == 0 && saved < BUILT_IN_LAYERS - 2 {
            live.wait_for("saved");
            to_first_save = began.elapsed();
        }
        if kills < 40 {
            thread::sleep(to_first_save.mul_f64(1.5 * fastrand::f64()));
            live.signal(Signal::KILL);
        }
        let run = live.end();
        assert!(
            run.quantized().iter().all(|&layer| layer > saved),
            "{saved} were saved: {run:#?}"
        );
        let reported = [run.saved(), run.layers("resuming after layer ")].concat();
        saved = reported.into_iter().fold(saved, usize::max);
        if run.code.is_some() {
            run.succeeded();
            break;
        }
        kills += 1;
    }
    assert!(kills > 0);
    assert_eq!(dir.digest(), *STRAIGHT, "after {kills} kills");
}

#[test]
fn a_signal_saves_the_current_layer_and_exits_with_75() {
    // No commit is due, so only the stop can have saved anything.
    let (dir, flags) = (Workdir::new(), format!("{BUILT_IN} --interval layer:100"));
    let mut done = Vec::new();
    for signal in [Signal::INT, Signal::TERM] {
        let mut live = dir.spawn(&flags);
        live.wait_for("quantized");
        live.signal(signal);
        let run = live.end();
        assert_eq!(run.code, Some(75), "{run:#?}");
        done.extend(run.quantized());
        assert_eq!(run.saved(), [done.len()]);
        assert!(dir.list("quantize-out").is_empty());
    }
    let run = dir.run(&flags).succeeded();
    assert_eq!(run.layers("resuming after layer "), [done.len()]);
    done.extend(run.quantized());
    assert_eq!(done, Vec::from_iter(1..=BUILT_IN_LAYERS));
    assert_eq!(dir.digest(), *STRAIGHT);
}

#[test]
fn a_second_copy_is_refused_with_the_pid_of_the_first() {
    let dir = Workdir::new();
    let mut first = dir.spawn("");
    first.wait_for("quantized");
    first.signal(Signal::STOP);
    // This model does not exist: the lease must be asked for before any loading.
    dir.run("--model absent")
        .refused(&format!("pid {}", first.child.id()));
}

#[test]
fn the_number_of_threads_does_not_change_the_bytes() {
    for threads in ["1", "5"] {
        let dir = Workdir::new();
        Run::of(dir.command(BUILT_IN).env("RAYON_NUM_THREADS", threads)).succeeded();
        assert_eq!(dir.digest(), *STRAIGHT, "{threads} threads");
    }
}

#[test]
fn the_random_generator_changes_the_bytes() {
    let [one, other] = [1, 2].map(|seed| {
        Tiny::new()
            .workdir()
            .finish(&format!("{TINY} --seed {seed}"))
    });
    assert_ne!(one, other);
}

#[test]
fn the_drill_prints_both_digests_and_leaves_nothing_behind() {
    let dir = Workdir::new();
    fs::create_dir(dir.path("tmp")).unwrap();
    let mut drill = dir.command(&format!("{BUILT_IN} --drill"));
    let run = Run::of(drill.env("TMPDIR", dir.path("tmp"))).succeeded();
    assert!(
        run.out
            .contains(&format!("straight: {0}\nkilled:   {0}\n", *STRAIGHT)),
        "{run:#?}"
    );
    assert!(run.out.matches("resuming after").count() >= 5, "{run:#?}");
    assert_eq!(dir.list("."), ["tmp"]);
    assert!(dir.list("tmp").is_empty());
}

#[test]
fn a_drill_with_no_room_for_five_kills_fails() {
    let run = Tiny::new().workdir().run(&format!("{TINY} --drill"));
    run.refused("saves at least 7 times, and this one saves 3 times");
}

#[test]
fn a_damaged_generation_is_reported_and_the_one_before_it_is_used() {
    let dir = Tiny::new().workdir();
    let straight = dir.finish(TINY);
    let current = fs::read_to_string(dir.path("quantize-ckpt/CURRENT")).unwrap();
    let objects = dir.list("quantize-ckpt/objects");
    let newest = objects
        .iter()
        .min_by_key(|name| current.find(*name).unwrap_or(usize::MAX));
    fs::remove_file(dir.path("quantize-ckpt/objects").join(newest.unwrap())).unwrap();

    let run = dir.run(TINY).succeeded();
    assert!(run.err.starts_with("warning: "), "{run:#?}");
    assert_eq!(run.quantized(), [3]);
    assert_eq!(dir.digest(), straight);
}

#[test]
fn a_closed_pipe_does_not_end_the_run() {
    let dir = Tiny::new().workdir();
    let (_, closed) = std::io::pipe().unwrap();
    let status = dir
        .command(TINY)
        .stdout(closed)
        .stderr(Stdio::null())
        .status();
    assert!(status.unwrap().success());
    assert_eq!(dir.digest(), Tiny::new().workdir().finish(TINY));
}

#[test]
fn the_run_reports_its_phase_and_each_layers_usage() {
    let dir = Workdir::new();
    let mut live = dir.spawn(BUILT_IN);
    live.wait_for("saved");
    let root = dir.path("quantize-ckpt");
    let seen = std::iter::repeat_with(|| stepkeep::operate::status(&root).unwrap())
        .take_while(|status| status.holder.is_some())
        .find_map(|status| status.last_seen.filter(|seen| seen.memory.is_some()));
    assert!(seen.unwrap().phase.is_some());
    live.end().succeeded();
    let log = stepkeep::operate::log(&root).unwrap();
    let cpu: Vec<_> = log.events.iter().filter_map(|e| e.usage()?.cpu_s).collect();
    assert!(
        cpu.len() == BUILT_IN_LAYERS && cpu.iter().sum::<f64>() > 0.0,
        "{cpu:?}"
    );
}
