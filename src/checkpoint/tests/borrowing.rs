//! Commits that borrow the state, and states that are streamed.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use super::*;
use crate::binding::{ChangedWhileBorrowed, Layout, Stream};
use crate::sys::sync::lock;

fn borrowing() -> Config {
    // Too little for the tensor, which a copying commit would write before the boundary returns.
    config().snapshot(SnapshotMode::Borrow).staging_bytes(4096)
}

/// Makes the first call that `picks` is true of wait twice at the barrier.
fn hold(process: &SimProcess, picks: fn(&Call) -> bool) -> Arc<Barrier> {
    let (barrier, calls) = (Arc::new(Barrier::new(2)), AtomicUsize::new(0));
    let theirs = barrier.clone();
    process.on_any_thread(move |call| {
        if picks(call) && calls.fetch_add(1, Ordering::SeqCst) == 0 {
            theirs.wait();
            theirs.wait();
        }
        Fault::None
    });
    barrier
}

#[test]
fn boundary_returns_before_any_write_and_a_change_does_not_reach_the_commit() {
    let machine = machine();
    let process = machine.process().with_threads();
    let mut attempt = Attempt::start(&process, borrowing(), 3);
    let barrier = hold(&process, |call| call.is(Op::Create, "object"));
    attempt.step().unwrap();
    barrier.wait();
    attempt.toy.state.hidden.bytes_mut().unwrap().fill(0);
    barrier.wait();
    attempt.flush().unwrap();
    assert_durable(&machine, 1);
}

#[test]
fn tensor_is_free_again_before_the_commit_is_durable() {
    let process = machine().process().with_threads();
    let mut attempt = Attempt::start(&process, borrowing(), 3);
    let barrier = hold(&process, |call| call.is(Op::Create, "CURRENT"));
    attempt.step().unwrap();
    barrier.wait();
    let hidden = &mut attempt.toy.state.hidden;
    let (before, after) = (
        hidden.bytes().as_ptr(),
        hidden.bytes_mut().unwrap().as_ptr(),
    );
    barrier.wait();
    assert_eq!(before, after);
}

#[test]
fn borrowed_tensor_that_has_not_changed_is_not_written_again() {
    let process = machine().process();
    let mut attempt = Attempt::start(&process, borrowing(), 3).steps(1);
    let calls = process.record();
    let step = attempt.run.next_step().unwrap();
    attempt.run.boundary(&mut attempt.toy, &step).unwrap();
    let calls = lock(&calls);
    let writes = calls.iter().filter(|call| call.op == Op::Write);
    assert!(writes.map(|call| call.len).sum::<usize>() < SMALL_BYTES / 10);
}

/// The toy's tensor as a binding would stream it.
struct Outside {
    bytes: Vec<u8>,
    is_lent: bool,
    has_changed: bool,
}

impl Stream for Outside {
    fn len(&self) -> usize {
        self.bytes.len()
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        buffer.copy_from_slice(&self.bytes[offset..][..buffer.len()]);
        Ok(())
    }

    fn is_lent(&self) -> bool {
        self.is_lent
    }

    fn confirm(&self) -> Result<()> {
        match self.has_changed {
            true => Err(Error::job(ChangedWhileBorrowed("state.hidden".into()))),
            false => Ok(()),
        }
    }
}

fn streamed_step(attempt: &mut Attempt, is_lent: bool, has_changed: bool) -> Result<()> {
    let step = attempt.run.next_step().unwrap();
    attempt.toy.step(&step)?;
    let hidden = attempt.toy.state.hidden.clone();
    let stream = Outside {
        bytes: hidden.bytes().into(),
        is_lent,
        has_changed,
    };
    let layout = Layout::row_major(hidden.dtype(), hidden.shape().into());
    attempt.toy.state.hidden = Tensor::streamed(layout, Arc::new(stream))?;
    assert_eq!(attempt.toy.state.hidden, hidden);
    let outcome = attempt.run.boundary(&mut attempt.toy, &step);
    attempt.toy.state.hidden = hidden;
    outcome
}

#[test]
fn stream_is_stored_like_memory_whether_it_is_staged_spooled_or_written_at_once() {
    for (background, budget) in [(true, 16 << 20), (true, 4096), (false, 0)] {
        let (machine, config) = (machine(), config().background(background));
        let mut attempt = Attempt::start(&machine.process(), config.staging_bytes(budget), 3);
        for cursor in 1..=3 {
            streamed_step(&mut attempt, cursor == 2, false).unwrap();
            assert_durable(&machine, cursor);
        }
    }
}

#[test]
fn change_under_a_commit_drops_it_with_a_warning_and_keeps_its_artifacts() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), config(), 4).steps(1);
    let (flushed, warned) = warnings(|| {
        streamed_step(&mut attempt, true, true).unwrap();
        attempt.flush()
    });
    assert_says(&warned[0], &["state.hidden was changed", "dropped"]);
    assert_says(flushed.unwrap_err(), &["only 1 steps are durable"]);
    assert_durable(&machine, 1);
    attempt.step().unwrap();
    assert_durable(&machine, 3);

    // The last commit is made again as the run ends.
    streamed_step(&mut attempt, true, true).unwrap();
    assert!(attempt.finish().unwrap().is_finished());
    assert_durable(&machine, 4);
}
