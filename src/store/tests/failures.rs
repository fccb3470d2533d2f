//! Kills, power cuts and calls that fail.

use super::*;

/// A root at cursor 2 with a live writer, whose `nth` call from now on gets `fault`.
fn failing_at(nth: usize, fault: Fault, ops: &'static [Op]) -> (Machine, SimProcess, Writer) {
    let machine = machine_at(2);
    let process = machine.process();
    let (writer, _) = open(&process).unwrap();
    let mut calls = 0..;
    process.fail_once(fault, move |call| {
        ops.contains(&call.op) && calls.next() == Some(nth)
    });
    (machine, process, writer)
}

const CHANGES: &[Op] = &[
    Op::Create,
    Op::Write,
    Op::Sync,
    Op::Close,
    Op::Rename,
    Op::SyncDir,
    Op::RemoveFile,
];

#[test]
fn kill_at_any_call_of_a_commit_leaves_the_old_or_the_new_generation() {
    let mut seen = BTreeSet::new();
    for nth in 0.. {
        let (machine, process, mut writer) = failing_at(nth, Fault::Kill, CHANGES);
        let acknowledged = writer.commit(&draft(3)).is_ok();
        if !process.is_dead() {
            break;
        }
        let rebooted =
            [Loss::All, Loss::Bytes, Loss::Seeded(nth as u64)].map(|l| machine.after_power_cut(l));
        for machine in rebooted.iter().chain([&machine]) {
            let cursor = whole_cursor(machine);
            assert!(
                cursor == 3 || (cursor == 2 && !acknowledged),
                "call {nth}: {cursor}"
            );
            seen.insert(cursor);
            run_to(machine, 4);
            assert_eq!(whole_cursor(machine), 4);
            assert_exactly_reachable(machine);
            assert!(machine.files(in_root("work")).is_empty());
        }
    }
    assert_eq!(seen, [2, 3].into());
}

#[test]
fn full_disk_leaves_no_temporary_file_and_the_commit_succeeds_later() {
    for code in [libc::ENOSPC, libc::EDQUOT] {
        let mut failures = 0;
        loop {
            let ops = &[Op::Create, Op::Write, Op::Sync, Op::Close];
            let (machine, _process, mut writer) = failing_at(failures, Fault::Fail(code), ops);
            let before = stored(&machine);
            let Err(error) = writer.commit(&draft(3)) else {
                break;
            };
            assert!(
                matches!(error, Error::Storage { cause, .. } if cause.raw_os_error() == Some(code))
            );
            assert!(stored(&machine) == before);
            let left = machine.files(in_root("work"));
            assert!(
                left.keys().all(|path| path.ends_with("LEASE")),
                "{:?}",
                left.keys()
            );

            writer.commit(&draft(3)).unwrap();
            assert_eq!(whole_cursor(&machine.after_power_cut(Loss::All)), 3);
            failures += 1;
        }
        assert!(failures > 20);
    }
}

#[test]
fn rename_that_is_applied_but_fails_loses_nothing_of_either_outcome() {
    let mut outcomes = BTreeSet::new();
    for code in [libc::EIO, libc::ENOENT] {
        for nth in 0..12 {
            let (machine, _process, mut writer) =
                failing_at(nth, Fault::FailAfter(code), &[Op::Rename]);
            let result = writer.commit(&draft(3));
            assert!(matches!(result, Ok(_) | Err(Error::Storage { .. })));
            let (live, cut) = (whole_cursor(&machine), machine.after_power_cut(Loss::All));
            outcomes.insert((result.is_ok(), live, whole_cursor(&cut)));

            let mut next = draft(4);
            for (name, bytes) in puts(3).into_iter().take(2) {
                next.changes.put(&name, Source::Borrowed(bytes.into()), 2);
            }
            writer.commit(&next).unwrap();
            assert_eq!(whole_cursor(&machine.after_power_cut(Loss::All)), 4);
            assert_exactly_reachable(&machine);
        }
    }
    assert_eq!(
        outcomes,
        [(false, 2, 2), (false, 3, 2), (true, 3, 3)].into()
    );
}

#[test]
fn two_writers_dying_before_the_root_sync_then_a_power_cut_leave_a_whole_generation() {
    let machine = machine_at(2);
    for cursor in [3, 4] {
        let process = machine.process();
        let (mut writer, _) = open(&process).unwrap();
        process.fail_once(Fault::Kill, |call| {
            call.op == Op::SyncDir && call.path == Path::new(ROOT)
        });
        refusal(writer.commit(&draft(cursor)));
        assert_eq!(whole_cursor(&machine), cursor);
    }
    // The second writer resumed from 3, so 3 must not be taken back.
    let cut = |seed| whole_cursor(&machine.after_power_cut(Loss::Seeded(seed)));
    assert_eq!((0..40).map(cut).collect::<BTreeSet<_>>(), [3, 4].into());
}

#[test]
fn resumed_copy_is_durable_before_anything_is_reported() {
    let copy = Machine::new(Locks::Local);
    for (path, bytes) in machine_at(3).files(ROOT) {
        copy.put_file(path, &bytes);
    }
    assert_eq!(whole_cursor(&copy.after_power_cut(Loss::All)), 0);
    let (_writer, cursor) = open(&copy.process()).unwrap();
    assert_eq!(
        (cursor, whole_cursor(&copy.after_power_cut(Loss::All))),
        (3, 3)
    );
    assert_exactly_reachable(&copy.after_power_cut(Loss::All));
}

#[test]
fn unsupported_directory_sync_works_with_one_warning() {
    for code in [libc::EINVAL, libc::ENOTSUP] {
        let machine = Machine::new(Locks::Local);
        let process = machine.process();
        process.on_call(move |call| {
            if call.op == Op::SyncDir {
                Fault::Fail(code)
            } else {
                Fault::None
            }
        });
        let ((), warnings) = warnings(|| {
            let (mut writer, _) = open(&process).unwrap();
            (1..=3).for_each(|cursor| drop(writer.commit(&draft(cursor)).unwrap()));
        });
        assert_eq!(whole_cursor(&machine), 3);
        assert_eq!(warnings.len(), 1);
        assert_says(&warnings[0], &["cannot sync folders", ROOT]);
    }
}

#[test]
fn io_error_of_a_directory_sync_is_never_ignored() {
    for nth in 0..2 {
        let (_, _process, mut writer) = failing_at(nth, Fault::Fail(libc::EIO), &[Op::SyncDir]);
        assert_says(
            refusal(writer.commit(&draft(3))),
            &["cannot sync", "Input/output"],
        );
    }
    let process = Machine::new(Locks::Local).process();
    process.fail_once(Fault::Fail(libc::EIO), |call| {
        call.op == Op::SyncDir && call.path.ends_with("data")
    });
    assert_says(refusal(open(&process)), &["cannot sync /data:"]);
}

#[test]
fn spooled_bytes_outlive_any_failure_of_their_commit() {
    for nth in 0.. {
        let machine = machine_at(2);
        let process = machine.process();
        let (mut writer, _) = open(&process).unwrap();
        let mut spooled = draft(3);
        writer.spool(&mut spooled, &[true; 4]).unwrap();
        let mut calls = 0..;
        process.fail_once(Fault::Fail(libc::EIO), move |_| calls.next() == Some(nth));
        if writer.commit(&spooled).is_ok() {
            assert!(nth > 20);
            break;
        }
        writer.commit(&spooled).unwrap();
        assert_eq!(whole_cursor(&machine.after_power_cut(Loss::All)), 3);
    }
}

#[test]
fn cursor_must_pass_the_head() {
    let (mut writer, _) = open(&machine_at(2).process()).unwrap();
    assert_says(refusal(writer.commit(&draft(2))), &["already at 2"]);
}

#[test]
fn first_current_whose_sync_failed_is_published_again_at_the_next_open() {
    let machine = Machine::new(Locks::Local);
    let (process, mut renamed) = (machine.process(), false);
    process.fail_once(Fault::Fail(libc::EIO), move |call| {
        renamed |= call.is(Op::Rename, "CURRENT");
        renamed && call.op == Op::SyncDir
    });
    refusal(open(&process));
    let _writer = LeasedRoot::open(ROOT.as_ref(), machine.process().env()).unwrap();
    // The journal may be written from now on, and without a `CURRENT` it means damage.
    let rebooted = machine.after_power_cut(Loss::All);
    assert!(rebooted.read(in_root("CURRENT")).is_some());
}

#[test]
fn damaged_generation_is_not_revived_by_a_commit_whose_sync_failed() {
    let machine = machine_at(3);
    machine.put_file(object_path(Digest::of(&large(2003))), b"damaged");
    let machine = machine.after_power_cut(Loss::Nothing);
    let process = machine.process();
    let (mut writer, _) = open(&process).unwrap();
    process.fail_once(Fault::Fail(libc::EIO), |call| {
        call.is(Op::SyncDir, "objects")
    });
    refusal(writer.commit(&draft(3)));
    drop(writer);
    // The object reads as whole now, but no sync will ever save its name.
    let (_writer, resumed) = open(&machine.process()).unwrap();
    assert_eq!(whole_cursor(&machine.after_power_cut(Loss::All)), resumed);
}
