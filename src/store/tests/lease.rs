//! One writer at a time.

use super::*;
use crate::store::lease::{DEAD_AFTER, RENEW_EVERY};
use crate::sys::sim::interleave;

const WEAK_LOCKS: [Locks; 2] = [Locks::Unsupported, Locks::ExcludeNobody];

#[test]
fn second_writer_is_refused_whatever_the_lock_does() {
    for locks in [Locks::Local, Locks::Unsupported, Locks::ExcludeNobody] {
        let machine = Machine::new(locks);
        let holder = machine.process_on("alpha");
        let (mut writer, _) = open(&holder).unwrap();
        let error = refusal(open(&machine.process_on("beta")));
        assert!(matches!(error, Error::Busy { pid: Some(pid), .. } if pid == holder.pid));
        assert_says(error, &[ROOT, "pid 1 on alpha"]);
        assert!(machine.now() <= RENEW_EVERY * 2);
        writer.commit(&draft(1)).unwrap();

        drop(writer);
        let before = machine.now();
        assert_eq!(open(&machine.process_on("beta")).unwrap().1, 1);
        assert_eq!(machine.now(), before);
    }
}

#[test]
fn killed_writer_is_replaced_at_once_where_that_can_be_known() {
    let cases = [
        (Locks::Local, "elsewhere", false),
        (Locks::Unsupported, "here", false),
        (Locks::Unsupported, "elsewhere", true),
        (Locks::ExcludeNobody, "elsewhere", true),
    ];
    for (locks, host, waits) in cases {
        let machine = Machine::new(locks);
        let holder = machine.process_on(host);
        let _writer = open(&holder).unwrap();
        holder.kill();
        run_to(&machine, 1);
        assert_eq!(machine.now() >= DEAD_AFTER, waits);
        assert_eq!(machine.now().is_zero(), !waits);
    }
}

#[test]
fn stale_writer_cannot_publish_or_delete_wherever_it_was_paused() {
    for (locks, nth) in WEAK_LOCKS
        .into_iter()
        .flat_map(|l| (0..45).map(move |n| (l, n)))
    {
        let machine = Machine::new(locks);
        run_to(&machine, 2);
        let stale = machine.process_on("alpha");
        let (mut writer, _) = open(&stale).unwrap();
        stale.pause();
        let (shared, mut calls) = (machine.clone(), 0..);
        let (sender, replaced) = std::sync::mpsc::channel();
        stale.on_call(move |_| {
            if calls.next() == Some(nth) {
                run_to(&shared, 5);
                sender.send(stored(&shared)).unwrap();
            }
            Fault::None
        });
        let error = (3..5)
            .find_map(|cursor| writer.commit(&draft(cursor)).err())
            .unwrap();
        assert!(matches!(error, Error::Fenced { .. }), "call {nth}: {error}");
        assert!(matches!(
            refusal(writer.commit(&draft(9))),
            Error::Fenced { .. }
        ));
        drop(writer);
        assert!(
            stored(&machine) == replaced.try_recv().unwrap(),
            "call {nth}"
        );
        assert_eq!(whole_cursor(&machine), 5);
    }
}

#[test]
fn of_three_writers_that_open_at_once_exactly_one_goes_on() {
    for (seed, locks) in (0..120).zip(WEAK_LOCKS.into_iter().cycle()) {
        let machine = Machine::new(locks);
        let processes = ["a", "b", "c"].map(|host| machine.process_on(host));
        let opened = interleave(
            (seed, 1 + seed as u32 % 5),
            &processes,
            |_| Fault::None,
            open,
        );
        let (mut won, lost): (Vec<_>, Vec<_>) = opened.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1, "seed {seed}");
        for error in lost.into_iter().map(refusal) {
            assert!(matches!(error, Error::Busy { .. }), "seed {seed}: {error}");
        }
        won.remove(0).unwrap().0.commit(&draft(1)).unwrap();
    }
}

#[test]
fn unreadable_lease_never_means_dead() {
    let machine = Machine::new(Locks::Unsupported);
    let holder = machine.process_on("alpha");
    let (mut writer, _) = open(&holder).unwrap();
    holder.pause();
    let opener = machine.process_on("beta");
    opener.on_call(|call| {
        if call.is(Op::Open, "LEASE") {
            Fault::Fail(libc::EIO)
        } else {
            Fault::None
        }
    });
    assert_says(refusal(open(&opener)), &["cannot read", "LEASE"]);
    writer.commit(&draft(1)).unwrap();
}

#[test]
fn released_folder_that_could_not_be_removed_delays_no_one() {
    let machine = Machine::new(Locks::Unsupported);
    let holder = machine.process_on("alpha");
    let writer = open(&holder).unwrap();
    holder.fail_once(Fault::Fail(libc::EIO), |call| call.op == Op::RemoveFile);
    let ((), warnings) = warnings(|| drop(writer));
    assert_says(&warnings[0], &["cannot remove"]);
    run_to(&machine, 1);
    assert!(machine.now().is_zero() && machine.files(in_root("work")).is_empty());
}
