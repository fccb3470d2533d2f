//! Roots that were damaged behind the store's back.

use super::*;
use crate::store::format::current;

fn resume(process: &SimProcess) -> Result<(Writer, Found)> {
    resume_keeping(process, KEEP_TWO).map(|(writer, found)| (writer, found.unwrap()))
}

fn change(machine: &Machine, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = machine.files(path).remove(path).unwrap();
    edit(&mut bytes);
    machine.put_file(path, &bytes);
}

#[test]
fn cut_or_flipped_continuation_falls_back_and_is_named() {
    type Edit = fn(&mut Vec<u8>);
    let edits: [(Edit, _); 3] = [
        (|bytes| bytes.clear(), "has 0 bytes"),
        (|bytes| bytes.truncate(7), "has 7 bytes"),
        (|bytes| bytes[20] ^= 4, "does not match its digest"),
    ];
    for (edit, problem) in edits {
        let machine = machine_at(3);
        let digest = generation(&machine, 3).manifest.continuation.digest;
        change(&machine, &object_path(digest), edit);
        let (_, found) = resume(&machine.process()).unwrap();
        assert_eq!(found.loaded.continuation.body(), b"state 2");
        let [(3, damage)] = &found.passed_over[..] else {
            panic!("{:?}", found.passed_over)
        };
        assert_says(
            &damage[0],
            &[&digest.to_string(), problem, "the continuation"],
        );
    }
}

#[test]
fn missing_shared_artifact_is_an_error_that_lists_it_and_deletes_nothing() {
    let machine = machine_at(4);
    machine.remove_file(object_path(
        generation(&machine, 4).table["a2"].at.object.digest,
    ));
    machine.put_file(object_path(Digest::of(b"orphan")), b"orphan");
    let before = stored(&machine);
    let Error::Corrupt { damage, .. } = refusal(open(&machine.process())) else {
        panic!()
    };
    assert_eq!(damage.len(), 1);
    assert_eq!(
        damage[0].artifacts().collect::<Vec<_>>(),
        [("a2", 1), ("b2", 1)]
    );
    assert_says(&damage[0], &["is missing", "\"a2\" from step 1"]);
    assert!(stored(&machine) == before);
}

#[test]
fn verified_generation_survives_throughout_recovery_from_damage() {
    let machine = machine_at(3);
    change(&machine, &object_path(Digest::of(&large(2003))), |bytes| {
        bytes[9] ^= 1
    });
    let (process, watched) = (machine.process(), machine.clone());
    process.on_any_thread(move |call| {
        if call.changes() {
            let found = load_newest(&root(&watched)).unwrap().unwrap();
            assert!(found.loaded.generation.manifest.cursor >= 2);
        }
        Fault::None
    });
    let (mut writer, cursor) = open(&process).unwrap();
    assert_eq!((cursor, listed(&machine)), (2, vec![3, 2]));
    writer.commit(&draft(3)).unwrap();
    // The damaged 3 is gone without having evicted 2, and its object was written anew.
    assert_eq!((whole_cursor(&machine), listed(&machine)), (3, vec![3, 2]));
    assert_exactly_reachable(&machine);
    writer.commit(&draft(4)).unwrap();
    assert_exactly_reachable(&machine);
}

#[test]
fn error_that_may_pass_is_no_reason_to_fall_back() {
    for code in [libc::EACCES, libc::EMFILE, libc::EIO] {
        let machine = machine_at(3);
        let (process, newest) = (machine.process(), Digest::of(&large(2003)).to_string());
        process.fail_once(Fault::Fail(code), move |call| call.is(Op::Open, &newest));
        assert!(matches!(refusal(open(&process)), Error::Storage { .. }));
        assert_eq!(open(&process).unwrap().1, 3);
    }
}

#[test]
fn unverified_object_of_an_older_generation_is_written_again() {
    let machine = machine_at(3);
    let old = large(2002);
    change(&machine, &object_path(Digest::of(&old)), |bytes| {
        bytes[0] ^= 1
    });
    let (mut writer, _) = open(&machine.process()).unwrap();
    let receipt = writer.commit(&draft_of(4, &[("again", &old)])).unwrap();
    assert!(artifacts(&machine, &receipt.table)["again"] == old);
}

#[test]
fn nothing_is_collected_while_a_listed_generation_cannot_be_read() {
    let machine = machine_at(3);
    let (process, older) = (
        machine.process(),
        generation(&machine, 2).listed.manifest.digest,
    );
    process.fail_once(Fault::Fail(libc::EIO), move |call| {
        call.is(Op::Open, &older.to_string())
    });
    let ((mut writer, _), warnings) = warnings(|| open(&process).unwrap());
    assert_says(&warnings[0], &["no disk space is freed", "after 2 steps"]);
    assert_exactly_reachable(&machine);
    writer.commit(&draft(4)).unwrap();
    assert_exactly_reachable(&machine);
}

#[test]
fn lost_or_emptied_current_is_damage_and_never_a_fresh_start() {
    for (contents, problem) in [
        (None, "is missing"),
        (Some(&[][..]), "is empty"),
        (Some(&[0; 200]), "is malformed"),
    ] {
        let machine = machine_at(2);
        machine.put_file(
            in_root("journal.jsonl"),
            br#"{"event":"checkpoint_prepare"}"#,
        );
        machine.remove_file(in_root("CURRENT"));
        contents.inspect(|bytes| machine.put_file(in_root("CURRENT"), bytes));
        let before = machine.state_hash();
        let error = refusal(open(&machine.process()));
        assert!(matches!(error, Error::Corrupt { .. }), "{error}");
        assert_says(error, &["CURRENT", problem]);
        assert_eq!(machine.state_hash(), before);
    }
}

#[test]
fn no_flipped_bit_of_current_passes_or_reads_as_a_newer_format() {
    let bytes = machine_at(2)
        .files(ROOT)
        .remove(&in_root("CURRENT"))
        .unwrap();
    let original = current::Current::decode(&bytes).unwrap();
    for bit in 0..bytes.len() * 8 {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        match current::Current::decode(&flipped) {
            // Only the final newline is outside the checksum and the syntax.
            Ok(current) => assert!(bit / 8 == bytes.len() - 1 && current == original),
            Err(why) => assert!(matches!(why, Unreadable::Malformed(_))),
        }
    }
}

#[test]
fn newer_format_has_its_own_error() {
    let machine = machine_at(1);
    let body = r#"{"version":4,"shape":"unknown"}"#;
    let current = format!(
        r#"{{"stepkeep":{body},"blake3":"{}"}}"#,
        Digest::of(body.as_bytes())
    );
    machine.put_file(in_root("CURRENT"), current.as_bytes());
    let error = refusal(open(&machine.process()));
    assert!(
        matches!(
            error,
            Error::NewerFormat {
                found: 4,
                supported: 3,
                ..
            }
        ),
        "{error}"
    );
}

#[test]
fn closing_commit_reports_a_lost_artifact_and_mends_what_it_can() {
    let machine = Machine::new(Locks::Local);
    let (mut writer, _) = open(&machine.process()).unwrap();
    writer
        .commit(&draft_of(1, &[("first", &large(1)), ("other", b"x")]))
        .unwrap();
    let head = generation(&machine, 1).manifest;
    for digest in [
        Digest::of(&large(1)),
        head.job.digest,
        head.indexes[0].digest,
    ] {
        machine.remove_file(object_path(digest));
    }
    let closing = |artifacts: &[(&str, &[u8])]| Draft {
        check_carried: true,
        ..draft_of(2, artifacts)
    };
    assert_says(
        refusal(writer.commit(&closing(&[]))),
        &["is missing", "\"first\" from step 0"],
    );
    assert_eq!(listed(&machine), [1]);

    writer.commit(&closing(&[("first", &large(1))])).unwrap();
    let found = load_newest(&root(&machine)).unwrap().unwrap();
    assert_eq!(
        (
            found.passed_over.len(),
            found.loaded.generation.table.size()
        ),
        (0, 2)
    );
}

#[test]
fn reader_starts_again_when_the_writer_collects_under_it() {
    let machine = machine_at(2);
    let (reader, shared) = (machine.process(), machine.clone());
    let mut overtake = Some(Digest::of(&large(2002)).to_string());
    reader.on_call(move |call| {
        if overtake.take_if(|name| call.is(Op::Open, name)).is_some() {
            run_to(&shared, 5);
        }
        Fault::None
    });
    let found = load_newest(&Root::new(ROOT.as_ref(), reader.env()).unwrap())
        .unwrap()
        .unwrap();
    assert_eq!(
        (found.loaded.continuation.body(), found.passed_over.len()),
        (&b"state 5"[..], 0)
    );
}

#[test]
fn handle_tells_a_collected_artifact_from_a_damaged_one() {
    let machine = machine_at(1);
    let (table, reader) = (
        generation(&machine, 1).table,
        ArtifactReader::new(&root(&machine)),
    );
    run_to(&machine, 3);
    assert!(matches!(
        refusal(reader.read(table["latest"].at)),
        Error::NotFound { .. }
    ));
    change(
        &machine,
        &object_path(table["a1"].at.object.digest),
        |bytes| bytes[0] ^= 1,
    );
    assert!(matches!(
        refusal(reader.read(table["a1"].at)),
        Error::Corrupt { .. }
    ));
}

#[test]
fn current_of_several_mebibytes_is_read_whole() {
    let machine = machine_at(1);
    let mut current = inspect(&root(&machine)).unwrap().unwrap();
    let first = current.generations[0];
    let listed = |cursor| current::Listed { cursor, ..first };
    current.generations = (1..40_000).rev().map(listed).collect();
    let bytes = current.encode().unwrap();
    assert!(bytes.len() > 4 << 20);
    machine.put_file(in_root("CURRENT"), &bytes);
    assert!(inspect(&root(&machine)).unwrap() == Some(current));
}

#[test]
fn handle_reads_an_artifact_that_was_collected_and_has_come_back() {
    let machine = machine_at(1);
    let at = generation(&machine, 1).table["latest"].at;
    run_to(&machine, 3);
    let (reader, shared) = (machine.process(), machine.clone());
    let mut first = Some(());
    reader.on_call(move |call| {
        if first.take_if(|()| call.is(Op::Open, "CURRENT")).is_some() {
            let (mut writer, _) = open(&shared.process()).unwrap();
            writer
                .commit(&draft_of(4, &[("again", &large(2001))]))
                .unwrap();
        }
        Fault::None
    });
    let reader = ArtifactReader::new(&Root::new(ROOT.as_ref(), reader.env()).unwrap());
    assert!(*reader.read(at).unwrap() == large(2001));
}
