//! Folders that are not ours, and files in ours that are not.

use super::*;

#[test]
fn folder_of_another_tool_is_refused_untouched() {
    let cases = [
        ("", "it is a file"),
        ("CURRENT", "its CURRENT was written by another tool"),
        ("CURRENT/inner", "its CURRENT is not a file"),
        ("work/notes.txt", "it holds work/notes.txt"),
        (
            "work/0123456789abcdef0123456789abcdef/x",
            "it holds work/0123",
        ),
        ("work", "its work is not a folder"),
        ("objects/pack/data", "it holds objects/pack"),
        ("scratch/tmp.bin", "it holds scratch/tmp.bin"),
        ("journal.jsonl", "it holds a journal.jsonl"),
        ("LOCK", "it holds a LOCK with contents"),
    ];
    for (name, reason) in cases {
        let machine = Machine::new(Locks::Local);
        machine.put_file(in_root(name), b"MANIFEST-000004\n");
        let before = machine.state_hash();
        let error = refusal(open(&machine.process()));
        assert!(matches!(error, Error::Foreign { .. }), "{name}: {error}");
        assert_says(error, &[ROOT, reason]);
        assert_eq!(machine.state_hash(), before);
    }
}

#[test]
fn damaged_root_is_ours_whichever_event_its_journal_begins_with() {
    for name in ["checkpoint_prepared", "attempt_ended", "supervisor_gave_up"] {
        let machine = machine_at(2);
        let event = crate::events::Event::new(name, 0, "");
        Journal::add_from_outside(&root(&machine), None, &event).unwrap();
        machine.put_file(in_root("CURRENT"), &[0; 200]);
        let error = refusal(open(&machine.process()));
        assert!(matches!(error, Error::Corrupt { .. }), "{name}: {error}");
    }
}

#[test]
fn read_only_root_is_refused_as_that_and_can_still_be_read() {
    for code in [libc::EROFS, libc::EACCES] {
        let machine = machine_at(2);
        let process = machine.process();
        process.on_call(move |call| {
            if call.changes() {
                Fault::Fail(code)
            } else {
                Fault::None
            }
        });
        assert_says(refusal(open(&process)), &[ROOT, "read-only"]);
        let found = load_newest(&Root::new(ROOT.as_ref(), process.env()).unwrap());
        assert_eq!(
            found.unwrap().unwrap().loaded.continuation.body(),
            b"state 2"
        );
    }
}

#[test]
fn foreign_files_in_our_root_are_left_alone() {
    let machine = Machine::new(Locks::Local);
    machine.put_file(in_root("model/out.bin"), b"mine");
    run_to(&machine, 1);
    let upper = format!("objects/{}", Digest::of(b"x").to_string().to_uppercase());
    let names = [
        "model/out.bin",
        "objects/.DS_Store",
        &upper,
        "work/mine/a",
        "work/sk-1",
        "README",
    ];
    names
        .iter()
        .for_each(|name| machine.put_file(in_root(name), b"mine"));
    run_to(&machine, 5);
    for path in names.map(in_root) {
        assert_eq!(machine.files(&path)[&path], b"mine");
    }
}
