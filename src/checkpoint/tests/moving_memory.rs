//! Memory that changes, or has to be let go of, in the middle of a commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::sys::sim::Direct;
use crate::test_support::SharedMemory;

#[test]
fn objects_match_their_names_although_the_memory_changes_at_every_call() {
    for direct in [Direct::Works, Direct::Refused] {
        for config in [
            config(),
            config().background(false),
            config().staging_bytes(1000),
        ] {
            let machine = machine().with_direct(direct);
            let process = machine.process();
            let mut attempt = Attempt::start(&process, config, 2);
            let memory = SharedMemory::new(&vec![0; SMALL_BYTES + 5]);
            let bytes = Bytes::from_owner(memory.clone());
            let mut calls = 0_u32;
            process.on_call(move |_| {
                calls += 1;
                memory.overwrite(&calls.to_le_bytes());
                Fault::None
            });
            let ((), warned) = warnings(|| {
                for _ in 0..2 {
                    attempt.toy.add("large", Artifact::bytes(bytes.clone()));
                    attempt.toy.add("twin", Artifact::bytes(bytes.clone()));
                    attempt
                        .toy
                        .add("packed", Artifact::bytes(bytes.slice(..300)));
                    attempt.toy.state.hidden =
                        Tensor::from_bytes(DType::U8, [400], bytes.slice(..400)).unwrap();
                    let step = attempt.run.next_step().unwrap();
                    attempt
                        .toy
                        .add("beside", Artifact::bytes(step.name().to_owned()));
                    attempt.run.boundary(&mut attempt.toy, &step).unwrap();
                }
            });
            assert_says(&warned[0], &["another thread changed"]);
            for (path, object) in machine.files(Path::new(ROOT).join("objects")) {
                assert_eq!(path, object_path(Digest::of(&object)));
            }
            let found = snapshot(&machine);
            assert_eq!((found.cursor(), contents(found.artifacts()).len()), (2, 4));
        }
    }
}

#[test]
fn aborted_boundary_neither_copies_nor_holds_the_callers_memory() {
    let every = |steps| config().interval(Interval::steps(steps).unwrap());
    for config in [every(1), every(1).background(false), every(5)] {
        let flag = Arc::new(AtomicBool::new(false));
        let config = config.abort_on(flag.clone()).memory_may_move(true);
        let mut attempt = Attempt::start(&machine().process().with_threads(), config, 9);
        let bytes = Bytes::from(noise(1, SMALL_BYTES));
        attempt
            .toy
            .at_once
            .push(("a".into(), Artifact::bytes(bytes.clone())));
        flag.store(true, Ordering::SeqCst);
        assert!(attempt.step().unwrap_err().is_interruption());
        assert!(bytes.is_unique());
        assert_says(
            attempt.handle.latest("a").unwrap_err(),
            &["save the artifact again"],
        );
    }
}
