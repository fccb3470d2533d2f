//! A root that several hosts or containers share, and one on a full disk.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::store::lease::DEAD_AFTER;
use crate::sys::sim::{Caches, Call};

fn root_of(process: &SimProcess) -> Root {
    Root::new(ROOT.as_ref(), process.env()).unwrap()
}

#[test]
fn frozen_holder_elsewhere_is_replaced_and_its_successor_is_not() {
    for locks in [Locks::Local, Locks::OutliveHost] {
        let machine = Machine::new(locks);
        let frozen = machine.process_on("alpha");
        let (mut old, _) = open(&frozen).unwrap();
        frozen.pause();
        let (mut new, _) = open(&machine.process_on("beta")).unwrap();
        assert!((DEAD_AFTER..DEAD_AFTER * 11 / 10).contains(&machine.now()));
        assert!(matches!(
            refusal(old.commit(&draft(1))),
            Error::Fenced { .. }
        ));
        // The old lock is free now, which must not make the new holder look dead.
        drop(old);
        assert_says(refusal(open(&machine.process_on("gamma"))), &["on beta"]);
        new.commit(&draft(1)).unwrap();
    }
}

#[test]
fn gc_leaves_a_suspended_job_its_place() {
    for locks in [Locks::Local, Locks::OutliveHost] {
        let machine = Machine::new(locks);
        let suspended = machine.process_on("alpha");
        let (mut writer, _) = open(&suspended).unwrap();
        suspended.pause();
        assert_says(refusal(collect_garbage(&root(&machine))), &["on alpha"]);
        writer.commit(&draft(1)).unwrap();
    }
}

#[test]
fn gc_on_a_full_disk_removes_nothing_once_a_client_of_it_has_come() {
    let machine = machine_at(2);
    put_garbage(&machine);
    let (before, shared, full) = (stored(&machine), machine.clone(), machine.process());
    full.on_call(move |call| {
        if call.is(Op::List, "objects") {
            shared.put_file(in_root(&format!("work/sk-{:032}/new-0", 7)), b"");
        }
        match needs_room(call) && call.path.parent() != Some(ROOT.as_ref()) {
            true => Fault::Fail(libc::ENOSPC),
            false => Fault::None,
        }
    });
    refusal(collect_garbage(&root_of(&full)));
    assert!(stored(&machine) == before);
}

#[test]
fn journal_that_another_host_has_replaced_is_read_anew() {
    let machine = Machine::new(Locks::OutliveHost).with_caches(Caches::WithLinks);
    run_to(&machine, 1);
    let reader = root_of(&machine.process_on("beta"));
    for text in ["first\n", "second\n"] {
        machine.put_file(in_root("journal.jsonl"), text.as_bytes());
        assert_eq!(Journal::tail(&reader, 100).unwrap(), text.as_bytes());
    }
}

#[test]
fn frozen_holder_on_this_host_stays_the_holder() {
    let machine = Machine::new(Locks::OutliveHost);
    let frozen = machine.process();
    let _writer = open(&frozen).unwrap();
    frozen.pause();
    assert!(matches!(
        refusal(open(&machine.process())),
        Error::Busy { .. }
    ));
}

#[test]
fn lock_without_a_holder_is_busy_only_on_a_local_file_system() {
    for (locks, opens) in [(Locks::Local, false), (Locks::OutliveHost, true)] {
        let machine = Machine::new(locks);
        run_to(&machine, 1);
        let _lock = machine
            .process_on("alpha")
            .env()
            .disk
            .lock(&in_root("LOCK"));
        assert_eq!(open(&machine.process()).is_ok(), opens);
    }
}

#[test]
fn takeover_waits_for_a_file_that_nfs_holds_open() {
    let machine = Machine::new(Locks::Unsupported);
    let holder = machine.process();
    let _writer = open(&holder).unwrap();
    holder.kill();
    let opener = machine.process();
    opener.fail_once(Fault::Fail(libc::EBUSY), |call| call.op == Op::RemoveDir);
    open(&opener).unwrap();
}

#[test]
fn object_that_this_host_remembers_as_missing_is_found() {
    let machine = Machine::new(Locks::OutliveHost).with_caches(Caches::WithLinks);
    run_to(&machine, 1);
    let standby = machine.process_on("beta");
    let early = standby
        .env()
        .disk
        .stat(&object_path(Digest::of(&large(2002))));
    assert!(early.is_err());
    run_to(&machine, 2);
    assert_eq!(open(&standby).unwrap().1, 2);
}

#[test]
fn current_that_was_read_cut_short_once_is_no_damage() {
    let machine = machine_at(2);
    let (path, shared, mut opens) = (in_root("CURRENT"), machine.clone(), 0..);
    let whole = machine.read(&path).unwrap();
    let reader = machine.process();
    reader.on_call(move |call| {
        if call.is(Op::Open, "CURRENT") {
            let len = if opens.next() == Some(0) {
                100
            } else {
                whole.len()
            };
            shared.put_file(&path, &whole[..len]);
        }
        Fault::None
    });
    let current = inspect(&root_of(&reader)).unwrap().unwrap();
    assert_eq!(current.generations.len(), 2);
}

/// Makes a scratch file, and closes the root.
fn scratch_file(machine: &Machine, process: &SimProcess) -> PathBuf {
    let (writer, _) = open(process).unwrap();
    let file = ArtifactReader::for_run(writer.workspace(), process.env().disk)
        .scratch()
        .unwrap()
        .join("offload");
    machine.put_file(&file, b"weights");
    file
}

#[test]
fn scratch_of_a_process_elsewhere_stays_until_it_exits() {
    let machine = machine_at(1);
    let exporter = machine.process_on("alpha");
    let file = scratch_file(&machine, &exporter);
    exporter.pause();
    collect_garbage(&root(&machine)).unwrap();
    assert!(machine.read(&file).is_some());
    exporter.exit();
    collect_garbage(&root(&machine)).unwrap();
    assert!(machine.read(&file).is_none());
}

fn needs_room(call: &Call) -> bool {
    matches!(
        call.op,
        Op::Create | Op::CreateDir | Op::Write | Op::Rename | Op::Link
    )
}

/// A process for which the disk is full until it has removed a file whose path holds `text`.
fn on_full_disk(machine: &Machine, text: &'static str) -> SimProcess {
    let (process, has_room) = (machine.process(), AtomicBool::new(false));
    process.on_call(move |call| {
        has_room.fetch_or(call.is(Op::RemoveFile, text), Relaxed);
        // A folder that exists is reported as that.
        let exists = call.op == Op::CreateDir && call.path.parent() == Some(ROOT.as_ref());
        match needs_room(call) && !exists && !has_room.load(Relaxed) {
            true => Fault::Fail(libc::ENOSPC),
            false => Fault::None,
        }
    });
    process
}

fn put_garbage(machine: &Machine) {
    machine.put_file(object_path(Digest::of(b"garbage")), b"garbage");
}

#[test]
fn gc_needs_no_room_on_a_local_disk() {
    let machine = machine_at(2);
    let killed = machine.process();
    let file = scratch_file(&machine, &killed);
    let _writer = open(&killed).unwrap();
    killed.kill();
    put_garbage(&machine);
    collect_garbage(&root_of(&on_full_disk(&machine, "nothing helps"))).unwrap();
    assert!(machine.read(file).is_none() && machine.files(in_root("work")).is_empty());
    assert_exactly_reachable(&machine);
    assert_eq!(whole_cursor(&machine.after_power_cut(Loss::All)), 2);
}

#[test]
fn gc_on_a_full_shared_disk_removes_objects_only_behind_the_fence() {
    let machine = Machine::new(Locks::ExcludeNobody);
    run_to(&machine, 2);
    let exporter = machine.process();
    let file = scratch_file(&machine, &exporter);
    put_garbage(&machine);
    let (before, full) = (stored(&machine), on_full_disk(&machine, "offload"));
    assert_says(
        refusal(collect_garbage(&root_of(&full))),
        &["No space left"],
    );
    assert!(stored(&machine) == before);

    exporter.exit();
    collect_garbage(&root_of(&full)).unwrap();
    assert!(machine.read(file).is_none());
    assert_exactly_reachable(&machine);
}

#[test]
fn run_makes_room_by_removing_a_dead_writers_files() {
    let machine = machine_at(2);
    let killed = machine.process();
    let _writer = open(&killed).unwrap();
    killed.kill();
    assert_eq!(open(&on_full_disk(&machine, "LEASE")).unwrap().1, 2);
}
