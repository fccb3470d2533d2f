//! Loops that go on after an error, with adapters that keep nothing they have given.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Style {
    /// `capture` gives the last step's artifact alone.
    Latest,
    /// The same, as a file that the next step overwrites.
    File,
    /// `capture` gives the handles from `committed`, and the last step's artifact.
    Complete,
    /// `hand_over` gives it, and `capture` the handles.
    HandedOver,
    /// `hand_over` gives it, and then fails at step 2.
    HandOverFails,
}

struct Layers {
    style: Style,
    fresh: Option<(String, Artifact)>,
    handles: Artifacts,
}

impl Adapter for Layers {
    type State = ();

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn hand_over(&mut self, artifacts: &mut Handover) -> Result<()> {
        let hands_over = matches!(self.style, Style::HandedOver | Style::HandOverFails);
        let Some((name, artifact)) = self.fresh.take_if(|_| hands_over) else {
            return Ok(());
        };
        artifacts.add(&name, artifact);
        match self.style == Style::HandOverFails && name == "2" {
            true => Err(Error::job("a passing failure")),
            false => Ok(()),
        }
    }

    fn capture(&mut self) -> Result<Capture<()>> {
        let capture = match self.style {
            Style::Complete | Style::HandedOver => {
                Capture::complete(()).with_artifacts(self.handles.iter())
            }
            _ => Capture::new(()),
        };
        Ok(capture.with_artifacts(self.fresh.take()))
    }

    fn restore(&mut self, (): (), _: Artifacts) -> Result<()> {
        Ok(())
    }

    fn committed(&mut self, artifacts: Artifacts) {
        self.handles = artifacts;
    }
}

#[test]
fn memory_that_may_move_is_not_read_again_after_its_commit_failed() {
    let process = machine().process();
    let config = config()
        .staging_bytes(0)
        .background(false)
        .memory_may_move(true);
    let mut attempt = Attempt::start(&process, config, 3);
    process.fail_once(Fault::Fail(libc::ENOSPC), |call| {
        call.is(Op::Rename, "objects")
    });
    assert!(matches!(attempt.step(), Err(Error::Storage { .. })));
    assert_says(
        attempt.step().unwrap_err(),
        &["layer.0", "save the artifact again"],
    );
}

#[test]
fn no_artifact_is_lost_or_changed_whichever_call_fails() {
    use Style::{Complete, File, HandOverFails, HandedOver, Latest};
    let styles = [
        (Latest, 1),
        (File, 1),
        (Complete, 1),
        (HandedOver, 1),
        (HandedOver, 2),
        (HandOverFails, 2),
    ];
    for ((style, interval), background) in styles.into_iter().flat_map(|s| [(s, false), (s, true)])
    {
        for nth in 0..50 {
            let machine = machine();
            let process = machine.process();
            let config = config()
                .background(background)
                .interval(Interval::steps(interval).unwrap());
            let mut job = Layers {
                style,
                fresh: None,
                handles: Artifacts::default(),
            };
            let mut run = looper(&process, config, 5)
                .unwrap()
                .start(&mut job)
                .unwrap();
            let mut calls = 0..;
            process.fail_once(Fault::Fail(libc::ENOSPC), move |call| {
                call.changes() && calls.next() == Some(nth)
            });
            while let Some(step) = run.next_step() {
                let name = step.name().to_owned();
                machine.put_file("/tmp/layer", name.as_bytes());
                let artifact = match style {
                    File => Artifact::file("/tmp/layer"),
                    _ => Artifact::bytes(name.clone()),
                };
                job.fresh = Some((name, artifact));
                let _ = run.boundary(&mut job, &step);
            }
            assert!(run.finish(&mut job).unwrap().is_finished());
            let expected = (0..5).map(|n: u8| (n.to_string(), n.to_string().into_bytes()));
            let stored = contents(snapshot(&machine.after_power_cut(Loss::All)).artifacts());
            assert_eq!(
                stored,
                expected.collect(),
                "{style:?}, {background}, call {nth}"
            );
        }
    }
}

/// Memory that its owner changes behind a `Bytes`, as Python can.
struct Changing(Arc<AtomicUsize>);

impl AsRef<[u8]> for Changing {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: an atomic is plain bytes, and the test changes it only between boundaries.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), size_of::<usize>()) }
    }
}

#[test]
fn beyond_the_budget_what_changed_after_a_failed_commit_is_never_stored() {
    for (is_file, changes) in [(false, false), (false, true), (true, false), (true, true)] {
        let machine = machine();
        let process = machine.process();
        let mut attempt = Attempt::start(&process, config().staging_bytes(4), 2);
        let memory = Arc::new(AtomicUsize::new(1));
        machine.put_file("/tmp/out", &1_usize.to_ne_bytes());
        let artifact = match is_file {
            true => Artifact::file("/tmp/out"),
            false => Artifact::bytes(Bytes::from_owner(Changing(memory.clone()))),
        };
        attempt.toy.add("first", artifact);
        process.fail_once(Fault::Fail(libc::ENOSPC), |call| {
            call.is(Op::Write, "object")
        });
        attempt.step().unwrap_err();
        if changes {
            memory.store(2, Ordering::SeqCst);
            machine.put_file("/tmp/out", &2_usize.to_ne_bytes());
            assert_says(attempt.step().unwrap_err(), &["changed", "again"]);
            attempt.finish().unwrap_err();
        } else {
            assert_eq!(
                contents(&attempt.steps(1).toy.stored)["first"],
                1_usize.to_ne_bytes()
            );
        }
    }
}

#[test]
fn flush_fails_until_a_commit_has_made_up_for_the_failed_one() {
    let process = machine().process();
    let attempt = Attempt::start(&process, config(), 5).steps(1);
    process.fail_once(Fault::Fail(libc::ENOSPC), |call| call.op == Op::Sync);
    let mut attempt = attempt.steps(1);
    assert_says(attempt.flush().unwrap_err(), &["No space"]);
    let again = attempt.flush().unwrap_err();
    assert!(
        matches!(&again, Error::Storage { cause, .. } if cause.raw_os_error() == Some(libc::ENOSPC))
    );
    assert_says(again, &["only 1 steps are durable"]);
    attempt.steps(1).flush().unwrap();
}

#[test]
fn artifact_that_waits_for_a_commit_can_be_read_on_a_full_disk() {
    for budget in [0, 1000] {
        let process = machine().process();
        let config = config().interval(Interval::steps(3).unwrap());
        let mut attempt = Attempt::start(&process, config.staging_bytes(budget), 3);
        attempt
            .toy
            .at_once
            .push(("a".into(), Artifact::bytes("waits")));
        attempt.step().unwrap();
        process.fail_once(Fault::Fail(libc::ENOSPC), |call| call.op == Op::Write);
        let stored = attempt.handle.latest("a").unwrap().unwrap();
        assert_eq!(stored.read().unwrap(), "waits");
        assert!(stored.path().unwrap().starts_with(ROOT));
        attempt.toy.add("again", stored);
        assert_eq!(contents(&attempt.steps(2).toy.stored)["again"], b"waits");
    }
}

#[test]
fn stale_handle_of_a_network_file_system_is_never_taken_for_absence() {
    for nth in 0.. {
        let machine = machine_at(3, 5);
        let (process, mut calls, (hit, was_hit)) =
            (machine.process(), 0.., std::sync::mpsc::channel());
        process.fail_once(Fault::Fail(libc::ESTALE), move |_| {
            calls.next() == Some(nth) && hit.send(()).is_ok()
        });
        match looper(&process, config(), 5).and_then(|looper| looper.start(&mut Toy::new())) {
            Ok(run) => assert_eq!(run.cursor(), 3, "call {nth}"),
            Err(Error::Storage { .. } | Error::Fenced { .. }) => {}
            Err(error) => panic!("call {nth}: {error}"),
        }
        assert_durable(&machine, 3);
        if was_hit.try_recv().is_err() {
            return assert!(nth > 60, "a resume has only {nth} calls");
        }
    }
}

#[test]
fn replaced_writer_cannot_remove_its_successors_scratch_space() {
    let machine = Machine::new(Locks::Unsupported);
    let stale = machine.process_on("alpha");
    let first = Attempt::start(&stale, config(), 5);
    stale.pause();
    let second = Attempt::start(&machine.process_on("beta"), config(), 5);
    let file = second.handle.scratch().unwrap().join("frozen");
    machine.put_file(&file, b"not yet committed");
    first
        .handle
        .0
        .progress
        .reader
        .remove_old_scratch(crate::store::Strangers::Remove);
    assert_eq!(machine.files(&file).len(), 1);
}

#[test]
fn run_that_keeps_less_than_the_last_warns_before_it_drops() {
    let machine = machine();
    drop(Attempt::start(&machine.process(), config().keep_every(2), 9).steps(6));
    let resume = |config| warnings(|| drop(Attempt::start(&machine.process(), config, 9))).1;
    assert!(resume(config().keep_every(2)).is_empty());
    assert_says(
        &resume(config())[0],
        &["keeps fewer checkpoints", "steps: 4; 2"],
    );
}
