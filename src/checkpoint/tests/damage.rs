//! Damage that a run finds in its own root.

use super::*;

fn large() -> Vec<u8> {
    noise(7, SMALL_BYTES)
}

/// After one step, with the first byte of the object that begins with `bytes` changed.
fn damaged(machine: &Machine, config: Config, bytes: &[u8]) -> Attempt {
    let mut attempt = Attempt::start(&machine.process(), config, 4);
    attempt.toy.add("a", Artifact::bytes(bytes.to_vec()));
    attempt.handle.request_commit();
    attempt.step().and_then(|()| attempt.flush()).unwrap();
    let mut objects = stored(machine).into_iter();
    let (path, mut object) = objects
        .find(|(_, object)| object.starts_with(bytes))
        .unwrap();
    object[0] ^= 1;
    machine.put_file(path, &object);
    attempt
}

fn read(stored: &Stored) -> Result<()> {
    stored.read().map(drop)
}

fn path(stored: &Stored) -> Result<()> {
    stored.path().map(drop)
}

#[test]
fn giving_the_bytes_again_heals_an_object_and_a_pack_that_others_share() {
    for (bytes, look) in [large(), b"small".into()]
        .iter()
        .flat_map(|b| [read, path].map(|look| (b, look)))
    {
        for config in [
            config(),
            config().background(false),
            config().staging_bytes(1000),
        ] {
            let machine = machine();
            let mut attempt = damaged(&machine, config, bytes);
            let found = look(&attempt.toy.stored.require("a").unwrap());
            assert!(matches!(found, Err(Error::Corrupt { .. })));
            attempt.toy.add("a", Artifact::bytes(bytes.clone()));
            assert!(attempt.steps(3).finish().unwrap().is_finished());
            let found = snapshot(&machine.after_power_cut(Loss::All));
            let stored = contents(found.artifacts());
            assert!(found.cursor() == 4 && stored.len() == 5 && stored["a"] == *bytes);
        }
    }
}

#[test]
fn damage_that_is_not_healed_fails_the_next_boundary_by_name() {
    for bytes in [large(), b"small".into()] {
        let rarely = config()
            .background(false)
            .interval(Interval::steps(50).unwrap());
        let mut attempt = damaged(&machine(), rarely, &bytes);
        read(&attempt.toy.stored.require("a").unwrap()).unwrap_err();
        let error = attempt.step().unwrap_err();
        assert!(matches!(error, Error::Corrupt { .. }) && !error.to_string().contains("layer.0"));
        assert_says(error, &["\"a\" from step 0"]);
        assert!(matches!(attempt.flush(), Err(Error::Corrupt { .. })));
    }
}

#[test]
fn damage_found_after_the_last_commit_keeps_the_run_from_finishing() {
    let attempt = damaged(&machine(), config(), &large()).steps(3);
    read(&attempt.toy.stored.require("a").unwrap()).unwrap_err();
    assert_says(attempt.finish().unwrap_err(), &["\"a\" from step 0"]);
}

#[test]
fn extracted_copy_that_was_changed_is_made_again() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), config().background(false), 4);
    attempt.toy.add("a", Artifact::bytes("small"));
    let stored = attempt.steps(1).toy.stored.require("a").unwrap();
    machine.put_file(stored.path().unwrap(), b"SMALL");
    let path = stored.path().unwrap();
    assert_eq!(machine.files(&path)[&path], b"small");
}

#[test]
fn a_damaged_current_is_refused_with_the_command_that_repairs_it() {
    let machine = machine();
    let attempt = Attempt::start(&machine.process(), config(), 2);
    attempt.steps(2).finish().map(drop).unwrap();
    machine.put_file("/data/run/CURRENT", b"");
    let error = looper::<Toy>(&machine.process(), config(), 2)
        .err()
        .unwrap();
    assert_says(error, &["stepkeep repair /data/run"]);
}
