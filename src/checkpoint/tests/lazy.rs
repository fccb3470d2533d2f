//! Resumes that verify the artifacts later.

use super::mirror::{Server, mirrored, until};
use super::*;

const LARGE: usize = 2 * SMALL_BYTES;

fn large(cursor: usize) -> Vec<u8> {
    noise(500 + cursor as u64, LARGE)
}

/// A machine whose root holds 3 of 6 steps, each with a large artifact.
fn with_large_artifacts(config: Config) -> Machine {
    let (machine, has_mirror) = (machine(), config.mirror.is_some());
    let mut attempt = Attempt::start(&machine.process(), config, 6);
    for cursor in 1..=3 {
        (attempt.toy).add(&format!("large.{cursor}"), Artifact::bytes(large(cursor)));
        attempt.step().unwrap();
        until(|| !has_mirror || attempt.handle.stats().mirrored() == cursor);
    }
    machine
}

fn path_of(cursor: usize) -> PathBuf {
    object_path(Digest::of(&large(cursor)))
}

fn start(machine: &Machine, config: Config) -> Attempt {
    Attempt::start(&machine.process(), config.verify(Verify::Lazy), 6)
}

fn assert_finishes_whole(machine: &Machine, attempt: Attempt) {
    let left = 6 - attempt.run.cursor();
    assert!(attempt.steps(left).finish().unwrap().is_finished());
    let found = snapshot(&machine.after_power_cut(Loss::All));
    assert_eq!(found.state(), snapshot(&machine_at(6, 6)).state());
    assert_eq!(contents(found.artifacts())["large.1"], large(1));
}

#[test]
fn only_the_state_is_read_at_first_and_each_artifact_once_in_all() {
    let machine = with_large_artifacts(config());
    let process = machine.process();
    let calls = process.record();
    let attempt = Attempt::start(&process, config().verify(Verify::Lazy), 6);
    assert!(bytes_read(&calls) < SMALL_BYTES + 10_000);
    assert_eq!(
        attempt
            .toy
            .stored
            .require("large.2")
            .unwrap()
            .read()
            .unwrap(),
        large(2)
    );
    assert_finishes_whole(&machine, attempt);
    let artifacts = bytes_read(&calls) - SMALL_BYTES;
    assert!((3 * LARGE..3 * LARGE + 10_000).contains(&artifacts));
}

#[test]
fn late_damage_ends_the_run_by_name_with_the_root_unchanged_and_the_next_start_falls_back() {
    for ends_by in ["a commit", "a read", "the end"] {
        let machine = with_large_artifacts(config());
        machine.put_file(path_of(3), &large(9));
        let before = stored(&machine);
        let rarely = config().interval(Interval::steps(99).unwrap());
        let mut attempt = start(&machine, rarely.background(false));
        assert_eq!(attempt.run.cursor(), 3);
        let error = match ends_by {
            "a commit" => attempt.step().unwrap_err(),
            "a read" => attempt
                .toy
                .stored
                .require("large.3")
                .unwrap()
                .read()
                .unwrap_err(),
            _ => {
                attempt.stop.request(StopReason::Caller);
                attempt.step().unwrap_err()
            }
        };
        assert!(matches!(error, Error::Corrupt { .. }), "{error}");
        assert_says(error, &["\"large.3\" from step 2"]);
        drop(attempt);
        assert!(stored(&machine) == before);

        // Also a second time, since the damaged generation is listed until a commit.
        assert_eq!(start(&machine, config()).run.cursor(), 2);
        let attempt = start(&machine, config());
        assert_eq!(attempt.run.cursor(), 2);
        assert_finishes_whole(&machine, attempt);
    }
}

#[test]
fn finished_run_does_not_finish_again_over_damage() {
    let machine = with_large_artifacts(config());
    assert_finishes_whole(&machine, start(&machine, config()));
    machine.put_file(path_of(1), &large(9));
    assert_says(
        start(&machine, config()).finish().unwrap_err(),
        &["large.1"],
    );
}

#[test]
fn missing_or_cut_artifact_is_found_at_once() {
    for is_cut in [false, true] {
        let machine = with_large_artifacts(config());
        match is_cut {
            true => machine.put_file(path_of(3), b"cut"),
            false => machine.remove_file(path_of(3)),
        }
        assert_eq!(start(&machine, config()).run.cursor(), 2);
    }
}

#[test]
fn new_machine_starts_with_the_state_alone_and_fetches_the_rest_also_after_a_kill() {
    let server = Server::default();
    with_large_artifacts(mirrored(&server));
    let machine = machine();
    for _ in 0..2 {
        assert_eq!(start(&machine, mirrored(&server)).run.cursor(), 3);
        assert_eq!(machine.read(path_of(1)), None);
    }
    let (_, warned) = warnings(|| {
        let attempt = start(&machine, mirrored(&server));
        let used = attempt.toy.stored.require("large.2").unwrap();
        assert_eq!(machine.read(used.path().unwrap()).unwrap(), large(2));
        assert_eq!(machine.read(path_of(1)), None);
        assert_finishes_whole(&machine, attempt);
    });
    assert_eq!(warned, [""; 0]);
}

#[test]
fn flush_waits_until_the_root_has_all() {
    let server = Server::default();
    with_large_artifacts(mirrored(&server));
    let machine = machine();
    start(&machine, mirrored(&server)).flush().unwrap();
    assert_eq!(snapshot(&machine.after_power_cut(Loss::All)).cursor(), 3);
}

#[test]
fn late_damage_is_healed_from_the_mirror() {
    let server = Server::default();
    let machine = with_large_artifacts(mirrored(&server));
    for cursor in [1, 2] {
        machine.put_file(path_of(cursor), &large(9));
    }
    let (_, warned) = warnings(|| {
        let attempt = start(&machine, mirrored(&server));
        assert_eq!(
            attempt
                .toy
                .stored
                .require("large.2")
                .unwrap()
                .read()
                .unwrap(),
            large(2)
        );
        assert_finishes_whole(&machine, attempt);
    });
    assert_eq!(warned.len(), 2, "{warned:?}");
    assert_says(&warned[1], &["does not match", "the mirror's copy"]);
}

#[test]
fn root_with_generations_of_its_own_verifies_the_mirrors_before_it_takes_one() {
    let server = Server::default();
    with_large_artifacts(mirrored(&server));
    let machine = machine_at(1, 6);
    assert_eq!(start(&machine, mirrored(&server)).run.cursor(), 3);
    assert_eq!(snapshot(&machine).cursor(), 3);
}
