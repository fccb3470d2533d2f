//! The format version that a capture asks for, wherever its generation goes.

use super::*;

fn version_in(envelope: &[u8]) -> u64 {
    let json: serde_json::Value = serde_json::from_slice(envelope).unwrap();
    json["stepkeep"]["version"].as_u64().unwrap()
}

/// The versions of `CURRENT` and of the newest manifest.
fn versions_on(machine: &Machine) -> [u64; 2] {
    let history = History::open(root_on(machine)).unwrap();
    let manifest = history.manifest(*history.cursors().last().unwrap());
    let manifest = serde_json::to_value(manifest.unwrap()).unwrap();
    let current = &stored(machine)[&Path::new(ROOT).join("CURRENT")];
    [version_in(current), manifest["version"].as_u64().unwrap()]
}

fn version_of(server: &Server) -> u64 {
    version_in(&server.state().keys[HEAD])
}

#[test]
fn version_2_is_written_once_a_capture_asks_and_follows_every_copy() {
    let (first, server) = (machine(), Server::default());
    let mut attempt = Attempt::start(&first.process(), mirrored(&server), 9).mirrored_steps(1);
    assert_eq!((versions_on(&first), version_of(&server)), ([1, 1], 1));
    attempt.toy.format = 2;
    drop(attempt.mirrored_steps(1));
    assert_eq!((versions_on(&first), version_of(&server)), ([2, 2], 2));

    let (pulled, pushed) = (machine(), Server::default());
    operate::pull::pull_from(&root_on(&pulled), &store_of(&server), Default::default()).unwrap();
    operate::push::push_to(&root_on(&pulled), &store_of(&pushed), Default::default()).unwrap();
    assert_eq!((versions_on(&pulled), version_of(&pushed)), ([2, 2], 2));

    // An attempt that does not ask still carries what the earlier one stored.
    let resumed = machine();
    drop(Attempt::start(&resumed.process(), mirrored(&server), 9).mirrored_steps(2));
    assert_eq!((versions_on(&resumed), version_of(&server)), ([2, 2], 2));
    rewind(&resumed, 3);
    assert_eq!(versions_on(&resumed), [2, 2]);

    first.put_file(Path::new(ROOT).join("CURRENT"), b"");
    let leased = store::LeasedRoot::open_damaged(&root_on(&first)).unwrap();
    let candidates = store::find_candidates(&leased).unwrap();
    let head = store::prepare_repair(&leased, &candidates, 0).unwrap();
    head.publish(&leased).unwrap();
    assert_eq!(versions_on(&first), [2, 2]);
}

#[test]
fn unknown_version_is_never_written() {
    let mut attempt = Attempt::start(&machine().process(), config(), 9);
    attempt.toy.format = 4;
    assert_says(attempt.step().unwrap_err(), &["no format version 4"]);
}
