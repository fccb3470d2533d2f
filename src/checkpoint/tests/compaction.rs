//! Packs that hold mostly dead bytes, and the handles of what is moved out of them.

use super::*;

const ROLLING_BYTES: usize = 200_000;

/// Each step replaces five artifacts, beside the tiny one that the toy adds for good.
fn rolling_step(attempt: &mut Attempt) {
    let cursor = attempt.run.cursor() as u64;
    for number in 0..5 {
        // Some keep their name, and some come under a new one.
        let name = |cursor: u64| format!("rolling.{number}.{}", cursor * (number % 2));
        let bytes = noise(100 * cursor + number, ROLLING_BYTES);
        (attempt.toy.changes).extend(cursor.checked_sub(1).map(|last| (name(last), None)));
        attempt.toy.add(&name(cursor), Artifact::bytes(bytes));
    }
    attempt.step().unwrap();
    attempt.flush().unwrap();
}

fn bytes_on_disk(machine: &Machine) -> usize {
    stored(machine).values().map(Vec::len).sum()
}

#[test]
fn tiny_artifacts_do_not_keep_their_packs_however_often_the_run_is_killed() {
    for steps_per_attempt in [1, 20] {
        let machine = machine();
        for _ in 0..20 / steps_per_attempt {
            let mut attempt = Attempt::start(&machine.process(), config(), 21);
            (0..steps_per_attempt).for_each(|_| rolling_step(&mut attempt));
        }
        let two_generations = 2 * (5 * ROLLING_BYTES + SMALL_BYTES);
        assert!(bytes_on_disk(&machine) < two_generations + 100_000);
        let (found, straight) = (snapshot(&machine), snapshot(&machine_at(20, 20)));
        for (name, stored) in straight.artifacts().iter() {
            let moved = found.artifacts().require(name).unwrap();
            assert_eq!(moved.read().unwrap(), stored.read().unwrap());
            assert_eq!(moved.step(), stored.step());
        }
    }
}

#[test]
fn handle_works_after_its_pack_is_gone() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), config(), 9);
    rolling_step(&mut attempt);
    let of_run = attempt.toy.stored.require("layer.0").unwrap();
    let of_reader = snapshot(&machine).artifacts().require("layer.0").unwrap();
    let (bytes, pack) = (of_run.read().unwrap(), of_run.entry.at.object.digest);
    (0..3).for_each(|_| rolling_step(&mut attempt));
    assert_eq!(machine.read(object_path(pack)), None);

    assert_eq!(of_reader.read().unwrap(), bytes);
    assert_eq!(machine.read(of_run.path().unwrap()).unwrap(), bytes);
    attempt.toy.add("layer.0", of_run.clone());
    attempt.toy.add("renamed", of_run);
    rolling_step(&mut attempt);
    let found = contents(snapshot(&machine.after_power_cut(Loss::All)).artifacts());
    assert_eq!([&found["layer.0"], &found["renamed"]], [&bytes, &bytes]);
}

#[test]
fn packs_that_are_mostly_alive_are_not_read() {
    let process = machine().process();
    let mut attempt = Attempt::start(&process, config(), 9);
    for number in 0..10 {
        let bytes = noise(number, ROLLING_BYTES);
        attempt.toy.add(&number.to_string(), Artifact::bytes(bytes));
    }
    attempt.step().unwrap();
    let calls = process.record();
    (attempt.toy.changes).extend((0..4).map(|number| (number.to_string(), None)));
    assert!(attempt.steps(8).finish().unwrap().is_finished());
    assert_eq!(bytes_read(&calls), 0);
}
