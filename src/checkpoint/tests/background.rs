//! Commits behind the loop.

use std::sync::{Arc, Mutex, mpsc};

use super::*;
use crate::sys::sync::lock;

/// Holds up the committing thread's calls until dropped, and then gives its syncs `fault`.
fn hold_commits(process: &SimProcess, fault: Fault) -> mpsc::Sender<()> {
    let (gate, held) = mpsc::channel();
    let held = Mutex::new(held);
    process.on_any_thread(move |call| {
        let behind = std::thread::current().name() == Some("stepkeep-commit");
        if behind {
            let _ = lock(&held).recv();
        }
        if behind && call.op == Op::Sync {
            fault
        } else {
            Fault::None
        }
    });
    gate
}

#[test]
fn buffer_overwritten_right_after_a_background_boundary_stores_the_old_bytes() {
    let machine = machine();
    let process = machine.process().with_threads();
    let mut attempt = Attempt::start(&process, config(), 5);
    let gate = hold_commits(&process, Fault::None);
    attempt.step().unwrap();
    assert_eq!(attempt.handle.stats().durable(), 0);

    // Tensors copy on write, so the same address shows that the commit holds no reference.
    let address = attempt.toy.state.hidden.bytes().as_ptr();
    attempt.toy.state.hidden.bytes_mut().unwrap().fill(0);
    assert_eq!(attempt.toy.state.hidden.bytes().as_ptr(), address);
    drop(gate);
    attempt.flush().unwrap();
    assert_eq!(attempt.handle.stats().durable(), 1);
    assert_durable(&machine, 1);
}

#[test]
fn file_is_read_before_the_boundary_returns_and_a_frozen_one_after() {
    let machine = machine();
    let process = machine.process().with_threads();
    let mut attempt = Attempt::start(&process, config(), 5);
    let gate = hold_commits(&process, Fault::None);
    machine.put_file("/tmp/plain", b"at the boundary");
    attempt.toy.add("plain", Artifact::file("/tmp/plain"));
    attempt
        .toy
        .add("frozen", Artifact::frozen_file("/tmp/frozen"));
    attempt.step().unwrap();
    machine.put_file("/tmp/plain", b"too late");
    machine.put_file("/tmp/frozen", b"read behind the loop");
    drop(gate);
    attempt.flush().unwrap();
    let stored = contents(&attempt.toy.stored);
    assert_eq!(stored["plain"], b"at the boundary");
    assert_eq!(stored["frozen"], b"read behind the loop");
}

#[test]
fn every_budget_stores_the_same_bytes_and_keeps_no_reference() {
    for budget in [0, 50, 200, SMALL_BYTES + 100, 4 * SMALL_BYTES] {
        let machine = machine();
        let process = machine.process().with_threads();
        let mut attempt = Attempt::start(&process, config().staging_bytes(budget), 9);
        let address = attempt.toy.state.hidden.bytes().as_ptr();
        attempt = attempt.steps(4);
        assert_eq!(attempt.toy.state.hidden.bytes().as_ptr(), address);
        attempt.flush().unwrap();
        assert_durable(&machine, 4);
    }
}

#[test]
fn blocking_boundary_returns_only_when_durable() {
    let machine = machine();
    let process = machine.process().with_threads();
    let _gate = hold_commits(&process, Fault::None);
    let attempt = Attempt::start(&process, config().background(false), 5).steps(1);
    assert_eq!(attempt.toy.calls, ["step 0", "capture 1", "committed 1"]);
    assert_durable(&machine, 1);
}

#[test]
fn late_committed_comes_before_the_next_capture() {
    let attempt = Attempt::start(&machine().process().with_threads(), config(), 3).steps(3);
    let calls =
        "step 0,capture 1,step 1,committed 1,capture 2,step 2,committed 2,capture 3,committed 3";
    assert_eq!(attempt.toy.calls.join(","), calls);
}

#[test]
fn close_and_drop_wait_for_the_commit_in_flight() {
    let endings: [fn(Attempt); 2] = [|attempt| assert!(attempt.finish().is_ok()), drop];
    for end in endings {
        let machine = machine();
        let process = machine.process().with_threads();
        let attempt = Attempt::start(&process, config(), 5);
        // A slow disk, so that the commit is still in flight when the run ends.
        process.on_any_thread(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            Fault::None
        });
        end(attempt.steps(1));
        assert_durable(&machine, 1);
    }
}

#[test]
fn background_error_reaches_the_next_boundary_flush_or_close() {
    let next_calls: [fn(Attempt) -> Result<()>; 3] = [
        |mut attempt| attempt.step(),
        |mut attempt| attempt.flush(),
        |attempt| attempt.finish().map(drop),
    ];
    for next_call in next_calls {
        let process = machine().process().with_threads();
        let attempt = Attempt::start(&process, config(), 5);
        let gate = hold_commits(&process, Fault::Fail(libc::EIO));
        let attempt = attempt.steps(1);
        drop(gate);
        assert_says(
            next_call(attempt).unwrap_err(),
            &["cannot sync", "Input/output"],
        );
    }
}

#[test]
fn background_error_is_only_a_warning_once_a_stop_or_the_last_step_is_durable() {
    for steps in [2, 5] {
        let machine = machine();
        let process = machine.process().with_threads();
        let attempt = Attempt::start(&process, config(), steps);
        let gate = hold_commits(&process, Fault::Fail(libc::EIO));
        let attempt = attempt.steps(1);
        drop(gate);
        if steps == 5 {
            attempt.stop.request(StopReason::Caller);
        }
        let (outcome, warned) = warnings(|| attempt.steps(1).finish().unwrap());
        assert_eq!(outcome.is_finished(), steps == 2);
        assert_says(&warned[0], &["the commit before", "Input/output"]);
        assert_durable(&machine, 2);
    }
}

#[test]
fn background_error_of_a_dropped_run_is_logged() {
    let process = machine().process().with_threads();
    let attempt = Attempt::start(&process, config(), 5);
    drop(hold_commits(&process, Fault::Fail(libc::EIO)));
    let ((), warnings) = warnings(|| drop(attempt.steps(1)));
    assert_says(&warnings[0], &["the last commit failed", "Input/output"]);
}

#[test]
fn artifacts_of_a_failed_commit_are_kept_for_the_next() {
    for config in [
        config().background(false),
        config(),
        config().staging_bytes(100),
    ] {
        for nth in 0..45 {
            let machine = machine();
            let process = machine.process();
            let mut attempt = Attempt::start(&process, config.clone(), 4);
            let (failed, mut calls) = (Arc::new(Mutex::new(false)), 0..);
            let fired = failed.clone();
            process.fail_once(Fault::Fail(libc::ENOSPC), move |call| {
                let now = call.changes() && calls.next() == Some(nth);
                *lock(&fired) |= now;
                now
            });
            let errors = (0..4).filter(|_| attempt.step().is_err()).count();
            assert!(errors <= 1 && *lock(&failed));
            assert_eq!(attempt.finish().unwrap(), Outcome::Finished);
            assert_durable(&machine, 4);
        }
    }
}
