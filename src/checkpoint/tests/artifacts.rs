//! Every way to give an artifact, and to get it back.

use super::*;
use crate::sys::sync::lock;

fn blocking(process: &SimProcess) -> Attempt {
    Attempt::start(process, config().background(false), 9)
}

fn names(artifacts: &Artifacts) -> Vec<&str> {
    artifacts.iter().map(|(name, _)| name).collect()
}

fn reads(calls: &[Call]) -> Vec<&Call> {
    let is_read = |call: &&Call| call.op == Op::Open && !call.is(Op::Open, "journal");
    calls.iter().filter(is_read).collect()
}

#[test]
fn every_kind_comes_back_after_a_resume_and_after_close() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), config(), 9);
    let weights = Tensor::from_vec([2, 2], vec![1_i32, -2, 3, 4]).unwrap();
    let large = noise(1, 3 * SMALL_BYTES);
    machine.put_file("/tmp/file", b"a file");
    machine.put_file("/tmp/frozen", &large[1..]);
    attempt.toy.add("../not/a/path\n", Artifact::bytes("small"));
    attempt.toy.add("", Artifact::bytes(""));
    attempt.toy.add("large", Artifact::bytes(large.clone()));
    attempt
        .toy
        .add("tensors", Artifact::tensors([("w", weights.clone())]));
    attempt.toy.add("file", Artifact::file("/tmp/file"));
    attempt
        .toy
        .add("frozen", Artifact::frozen_file("/tmp/frozen"));
    drop(attempt.steps(1));

    let restored = Attempt::start(&machine.process(), config(), 9).toy.stored;
    let expected = [
        "../not/a/path\n",
        "",
        "large",
        "tensors",
        "file",
        "frozen",
        "layer.0",
    ];
    assert_eq!(names(&restored), expected);
    assert_eq!(
        restored.require("tensors").unwrap().tensors().unwrap(),
        [("w".into(), weights)]
    );
    let all = [
        (expected[0], &b"small"[..]),
        ("", b""),
        ("large", &large),
        ("file", b"a file"),
        ("frozen", &large[1..]),
    ];
    for (name, bytes) in all {
        let stored = restored.get(name).unwrap();
        let path = stored.path().unwrap();
        assert!(stored.read().unwrap() == bytes && machine.files(&path)[&path] == bytes);
        assert_eq!(
            (stored.digest(), stored.len()),
            (Digest::of(bytes), bytes.len() as u64)
        );
        let is_whole = ["large", "file", "frozen"].contains(&name);
        assert_eq!(path == object_path(stored.digest()), is_whole, "{name}");
    }
    assert_says(
        restored.require("other").unwrap_err(),
        &["no artifact \"other\""],
    );
    restored.require("large").unwrap().tensors().unwrap_err();
}

#[test]
fn changes_replace_remove_and_keep_the_order_of_first_assignment() {
    let machine = machine();
    let mut attempt = blocking(&machine.process());
    ["z", "y", "x"]
        .iter()
        .for_each(|name| attempt.toy.add(name, Artifact::bytes(*name)));
    attempt.step().unwrap();
    attempt.toy.add("z", Artifact::bytes("replaced"));
    attempt.toy.add("x", Artifact::bytes("x"));
    attempt
        .toy
        .changes
        .extend(["y", "layer.0", "unknown"].map(|name| (name.into(), None)));
    attempt.toy.add("y", Artifact::bytes("back"));
    attempt.step().unwrap();

    let artifacts = snapshot(&machine).artifacts().clone();
    assert_eq!(names(&artifacts), ["z", "x", "y", "layer.1"]);
    assert_eq!(
        artifacts
            .iter()
            .map(|(_, stored)| stored.step())
            .collect::<Vec<_>>(),
        [1, 0, 1, 1]
    );
    assert_eq!(contents(&artifacts)["z"], b"replaced");
}

#[test]
fn complete_map_of_handles_and_handed_out_paths_reads_nothing() {
    let machine = machine();
    let process = machine.process();
    let mut attempt = blocking(&process);
    attempt
        .toy
        .add("large", Artifact::bytes(noise(1, SMALL_BYTES)));
    attempt.toy.add("small", Artifact::bytes("small"));
    attempt.step().unwrap();

    let (before, toy) = (attempt.toy.stored.clone(), &mut attempt.toy);
    toy.complete = true;
    for name in ["large", "small"] {
        let stored = before.get(name).unwrap();
        toy.add(name, Artifact::file(stored.path().unwrap()));
        toy.add(&format!("{name} again"), stored);
    }
    let calls = process.record();
    attempt.step().unwrap();
    assert_eq!(reads(&lock(&calls)).len(), 0);

    let after = contents(&attempt.toy.stored);
    assert_eq!(
        names(&attempt.toy.stored),
        ["large", "small", "large again", "small again", "layer.1"]
    );
    assert!(after["small again"] == b"small" && after["large"] == noise(1, SMALL_BYTES));
}

#[test]
fn new_bytes_in_an_old_buffer_are_new_bytes() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), config(), 9);
    let mut buffer = Tensor::from_vec([SMALL_BYTES], vec![0_u8; SMALL_BYTES]).unwrap();
    let address = buffer.bytes().as_ptr();
    for value in 1..=3 {
        buffer.bytes_mut().unwrap()[1000] = value;
        attempt.toy.add("same", Artifact::bytes(buffer.to_bytes()));
        attempt.step().unwrap();
        attempt.flush().unwrap();
        assert_eq!(buffer.bytes().as_ptr(), address);
        assert_eq!(
            contents(snapshot(&machine).artifacts())["same"][1000],
            value
        );
    }
}

#[test]
fn unchanged_large_tensor_is_not_written_again() {
    let mut attempt = blocking(&machine().process()).steps(1);
    let before = attempt.handle.stats().bytes_written();
    let step = attempt.run.next_step().unwrap();
    attempt.run.boundary(&mut attempt.toy, &step).unwrap();
    assert!(attempt.handle.stats().bytes_written() - before < SMALL_BYTES as u64 / 100);
}

#[test]
fn artifact_that_cannot_be_taken_blocks_every_commit_until_it_is_replaced() {
    let foreign = snapshot(&machine_at(3, 3))
        .artifacts()
        .get("layer.2")
        .unwrap();
    let tensor = Tensor::from_vec([1], vec![1_u8]).unwrap();
    let long = "n".repeat(limits::NAME_BYTES + 1);
    let cases = [
        ("a", foreign.into(), "another root"),
        ("a", Artifact::file("/tmp/absent"), "/tmp/absent"),
        ("a", Artifact::file("/data"), "not a plain file"),
        (
            "a",
            Artifact::tensors([("twice", tensor.clone()), ("twice", tensor)]),
            "twice",
        ),
        (&long, Artifact::bytes("x"), "above the limit of 4096"),
    ];
    for (name, artifact, message) in cases {
        let machine = machine();
        let mut attempt = Attempt::start(&machine.process(), config(), 4).steps(1);
        let before = stored(&machine);
        attempt.toy.add(name, artifact);
        assert_says(attempt.step().unwrap_err(), &[message]);
        assert_says(attempt.step().unwrap_err(), &[message]);
        assert!(stored(&machine) == before);
        attempt.toy.changes.push((name.into(), None));
        attempt.step().unwrap();
        assert_durable(&machine, 4);
    }
}

#[test]
fn lost_artifact_is_named_with_its_step_at_a_stop_at_the_end_and_on_resume() {
    for steps in [4, 9] {
        let machine = machine();
        let mut attempt = Attempt::start(&machine.process(), config(), steps).steps(3);
        machine.remove_file(object_path(
            attempt.toy.stored.get("layer.1").unwrap().digest(),
        ));
        if steps == 9 {
            attempt.stop.request(StopReason::Caller);
        }
        let message = ["is missing", "\"layer.1\" from step 1 (layer 1)"];
        assert_says(attempt.step().unwrap_err(), &message);
        attempt.finish().unwrap_err();
        let resumed = looper(&machine.process(), config(), steps)
            .unwrap()
            .start(&mut Toy::new());
        assert_says(resumed.unwrap_err(), &message);
    }
}
