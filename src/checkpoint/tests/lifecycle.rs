//! Starting, committing, stopping and failing.

use super::*;

#[test]
fn resumed_run_repeats_no_step_and_ends_like_a_straight_one() {
    let machine = machine_at(2, 5);
    let mut toy = Toy::new();
    let outcome = looper(&machine.process(), config(), 5)
        .unwrap()
        .run(&mut toy, Toy::step);
    assert_eq!(outcome.unwrap(), Outcome::Finished);
    assert_eq!(
        (toy.called("restore "), toy.called("step ")),
        (vec!["2"], vec!["2", "3", "4"])
    );
    assert_durable(&machine, 5);
}

#[test]
fn rerun_of_a_finished_job_runs_no_step_and_has_the_artifacts() {
    let machine = machine_at(3, 3);
    let (before, mut toy) = (stored(&machine), Toy::new());
    let outcome = looper(&machine.process(), config(), 3)
        .unwrap()
        .run(&mut toy, Toy::step);
    assert_eq!(
        (outcome.unwrap(), &toy.calls[..]),
        (Outcome::Finished, &["restore 3".into()][..])
    );
    assert_eq!(contents(&toy.stored).len(), 3);
    assert!(stored(&machine) == before);
}

#[test]
fn resume_policies_follow_their_table() {
    let start = |machine: &Machine, resume| {
        let run = looper(&machine.process(), config().resume(resume), 5)?.start(&mut Toy::new())?;
        Result::Ok(run.cursor())
    };
    let untouched = machine();
    assert!(matches!(
        start(&untouched, Resume::Required),
        Err(Error::NotFound { .. })
    ));
    assert_eq!(untouched.state_hash(), machine().state_hash());
    for empty in [machine, || machine_at(0, 5)] {
        assert_eq!(
            [Resume::Auto, Resume::Never].map(|r| start(&empty(), r).unwrap()),
            [0, 0]
        );
        assert!(matches!(
            start(&empty(), Resume::Required),
            Err(Error::NotFound { .. })
        ));
    }
    let used = machine_at(2, 5);
    assert!(matches!(
        start(&used, Resume::Never),
        Err(Error::Exists { cursor: 2, .. })
    ));
    assert_eq!(
        [Resume::Auto, Resume::Required].map(|r| start(&used, r).unwrap()),
        [2, 2]
    );
}

#[test]
fn commits_come_at_the_interval_at_kept_cursors_on_request_and_at_the_end() {
    let config = config().interval("layer:4".parse().unwrap()).keep_every(7);
    let machine = machine();
    let attempt = Attempt::start(&machine.process(), config, 10).steps(1);
    attempt.handle.request_commit();
    let attempt = attempt.steps(9);
    assert_eq!(attempt.toy.called("capture "), ["2", "4", "7", "8", "10"]);
    assert_durable(&machine, 10);
}

#[test]
fn options_parse_as_people_type_them() {
    for text in ["step:3", "layer:3", " Layer : 3 ", "STEPS:3", "3"] {
        assert_eq!(
            text.parse::<Interval>().unwrap(),
            Interval::steps(3).unwrap()
        );
    }
    for text in [
        "",
        "0",
        "step:0",
        "step:-1",
        "step:1.5",
        "epoch:1",
        "step:99999999999999999999",
    ] {
        assert_says(
            text.parse::<Interval>().unwrap_err(),
            &[text, "`step:N` or `layer:N`"],
        );
    }
    assert_eq!(" Required".parse::<Resume>().unwrap(), Resume::Required);
    assert_says(
        "yes".parse::<Resume>().unwrap_err(),
        &["`auto`, `required` or `never`"],
    );
}

#[test]
fn bad_settings_are_refused_before_the_root_is_made() {
    let cases = [
        (config().keep_last(1), "at least 2"),
        (config().keep_every(0), "keep_every is 0"),
        (config().allow_changes(["runtime.tor*"]), "whole segment"),
        (Config::new(""), "path is empty"),
    ];
    for (config, message) in cases {
        let used = machine();
        assert_says(
            open_in(config, used.process().env()).unwrap_err(),
            &[message],
        );
        assert_eq!(used.state_hash(), machine().state_hash());
    }
}

#[test]
fn failed_step_publishes_nothing_frees_the_lease_and_is_repeated() {
    for panics in [false, true] {
        let machine = machine();
        let process = machine.process().with_threads();
        let failing = |toy: &mut Toy, step: &Step| {
            toy.step(step)?;
            match step.index() {
                2 if panics => panic!("out of memory"),
                2 => Err(Error::job("out of memory")),
                _ => Ok(()),
            }
        };
        let run = || {
            looper(&process, config(), 4)
                .unwrap()
                .run(&mut Toy::new(), failing)
        };
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)) {
            Ok(result) => assert_eq!(result.unwrap_err().to_string(), "out of memory"),
            Err(_) => assert!(panics),
        }
        assert_durable(&machine, 2);
        let again = Attempt::start(&process, config(), 4).steps(2);
        assert_eq!(again.toy.called("step "), ["2", "3"]);
        assert_durable(&machine, 4);
    }
}

#[test]
fn leaving_in_the_middle_of_a_step_commits_nothing_of_it() {
    let machine = machine();
    let config = config().interval(Interval::steps(2).unwrap());
    let mut attempt = Attempt::start(&machine.process(), config, 9).steps(3);
    attempt.toy.state.done = 99;
    assert_eq!(attempt.finish().unwrap(), Outcome::Left { cursor: 3 });
    assert_durable(&machine, 2);
}

#[test]
fn stop_is_reported_only_for_a_durable_cursor_wherever_it_lands() {
    let mut outcomes = Vec::new();
    for nth in 0..130 {
        let machine = machine();
        let process = machine.process();
        let config = config().interval(Interval::steps(2).unwrap());
        let mut attempt = Attempt::start(&process, config, 5);
        let (stop, mut calls) = (attempt.stop.clone(), 0..);
        process.on_call(move |_| {
            if calls.next() == Some(nth) {
                stop.request(StopReason::Deadline);
            }
            Fault::None
        });
        while attempt.run.next_step().is_some() {
            attempt.step().unwrap();
        }
        let outcome = attempt.finish().unwrap();
        let found = snapshot(&machine.after_power_cut(Loss::All));
        match outcome {
            Outcome::Stopped { cursor, reason } => {
                assert_eq!(
                    (cursor, Some(reason)),
                    (found.cursor(), found.stop_reason())
                );
            }
            _ => assert!(found.is_finished()),
        }
        outcomes.push(outcome.to_string());
    }
    outcomes.dedup();
    let stops = (1..=5).map(|cursor| format!("stopped at {cursor} (deadline)"));
    assert_eq!(
        outcomes,
        stops.chain(["finished".into()]).collect::<Vec<_>>()
    );
}

#[test]
fn stop_that_cannot_commit_is_an_error() {
    let process = machine().process();
    let mut attempt = Attempt::start(&process, config(), 5).steps(1);
    attempt.stop.request(StopReason::Caller);
    process.on_call(|call| {
        if call.op == Op::Sync {
            Fault::Fail(libc::ENOSPC)
        } else {
            Fault::None
        }
    });
    assert_says(attempt.step().unwrap_err(), &["No space"]);
    let (result, events) = logged(|| attempt.finish());
    assert_says(result.unwrap_err(), &["No space"]);
    assert!(
        events
            .iter()
            .all(|event| event.name != "checkpoint_stopped")
    );
}

#[test]
fn failed_last_commit_is_tried_again_by_finish() {
    let machine = machine();
    let process = machine.process();
    let mut attempt = Attempt::start(&process, config(), 2).steps(1);
    process.fail_once(Fault::Fail(libc::ENOSPC), |call| call.op == Op::Sync);
    attempt.step().unwrap_err();
    assert_eq!(attempt.finish().unwrap(), Outcome::Finished);
    assert_durable(&machine, 2);
}

#[test]
fn nothing_is_published_once_deferred_work_has_failed() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), config(), 3).steps(1);
    attempt.deferred.spawn(|| Err(Error::job("packing failed")));
    assert_says(attempt.step().unwrap_err(), &["packing failed"]);
    assert_says(
        attempt.step().unwrap_err(),
        &["deferred work of this run has failed"],
    );
    assert_eq!(attempt.toy.called("capture "), ["1"]);
    attempt.finish().unwrap_err();
    assert_durable(&machine, 1);
}

#[test]
fn checkpoint_refuses_calls_out_of_order() {
    /// Passes boundaries to a checkpoint, except that it skips `start`, or step 1.
    struct Careless(Checkpoint, bool);
    impl Extension<Toy> for Careless {
        fn start(&mut self, toy: &mut Toy, plan: &Plan) -> Result<Option<usize>> {
            if self.1 {
                self.0.start(toy, plan)?;
                assert_says(self.0.start(toy, plan).unwrap_err(), &["starts only once"]);
            }
            Ok(None)
        }
        fn boundary(&mut self, toy: &mut Toy, boundary: &mut Boundary) -> Result<()> {
            if boundary.cursor() == 2 {
                Ok(())
            } else {
                self.0.boundary(toy, boundary)
            }
        }
    }
    for (starts, message) in [
        (false, "before it was started"),
        (true, "not called at boundary 2"),
    ] {
        let checkpoint = open_in(config(), machine().process().env()).unwrap();
        let result = Looper::new(plan(4))
            .with(Careless(checkpoint, starts))
            .run(&mut Toy::new(), Toy::step);
        assert_says(result.unwrap_err(), &[message]);
    }
}

#[test]
fn events_tell_what_happened_and_reach_the_journal() {
    let machine = machine_at(2, 5);
    let hidden = snapshot(&machine)
        .state()
        .get("hidden")
        .unwrap()
        .as_tensor()
        .unwrap()
        .clone();
    machine.remove_file(object_path(Digest::of(hidden.bytes())));
    let journal = Path::new(ROOT).join("journal.jsonl");
    machine.remove_file(&journal);
    let (_, events) = logged(|| {
        let attempt = Attempt::start(&machine.process(), config(), 5);
        attempt.stop.request(StopReason::Operator);
        attempt.steps(1).finish().unwrap()
    });
    let expected = [
        ("checkpoint_prepare", 2),
        ("checkpoint_fallback", 1),
        ("checkpoint_topology_validated", 1),
        ("checkpoint_restore_begin", 1),
        ("checkpoint_restore_complete", 1),
        ("checkpoint_capture_begin", 2),
        ("checkpoint_committed", 2),
        ("checkpoint_stopped", 2),
    ];
    assert_eq!(
        events
            .iter()
            .map(|e| (&*e.name, e.cursor))
            .collect::<Vec<_>>(),
        expected
    );
    assert_eq!(events.iter().filter(|event| event.warning).count(), 1);
    assert_says(
        &events[1].message,
        &[&Digest::of(hidden.bytes()).to_string(), "is missing"],
    );
    assert_eq!(events[6].detail["artifacts"], 2);
    assert!(events[6].detail["bytes_written"].as_u64().unwrap() > SMALL_BYTES as u64);
    assert_eq!(events[7].detail["reason"], "operator");

    let text = String::from_utf8(machine.files(&journal).remove(&journal).unwrap()).unwrap();
    let lines = text
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    assert_eq!(
        lines.map(|line| line["event"].clone()).collect::<Vec<_>>(),
        expected.map(|e| e.0)
    );
}

/// A job with any state type and the toy's identity.
struct Holds<S>(S);

impl<S: Clone + Serialize + serde::de::DeserializeOwned> Adapter for Holds<S> {
    type State = S;

    fn identity(&self) -> Result<Identity> {
        Toy::new().identity()
    }

    fn capture(&mut self) -> Result<Capture<S>> {
        Ok(Capture::new(self.0.clone()))
    }

    fn restore(&mut self, state: S, _: Artifacts) -> Result<()> {
        self.0 = state;
        Ok(())
    }
}

#[test]
fn renamed_field_fails_the_restore_and_changes_nothing() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Renamed {
        finished: usize,
        hidden: Value,
    }
    let machine = machine_at(2, 5);
    let before = stored(&machine);
    let mut job = Holds(Renamed {
        finished: 0,
        hidden: Value::Null,
    });
    let (result, events) = logged(|| looper(&machine.process(), config(), 5)?.start(&mut job));
    assert_says(result.unwrap_err(), &["done"]);
    assert_eq!(events.last().unwrap().name, "checkpoint_restore_failed");
    assert!(stored(&machine) == before);
}

#[test]
fn state_that_could_not_be_restored_is_refused_at_the_first_commit() {
    #[derive(Clone, Serialize, Deserialize)]
    struct OneWay {
        #[serde(rename(serialize = "written"))]
        read: u8,
    }
    let looper = looper(&machine().process(), config(), 2).unwrap();
    let result = looper.run(&mut Holds(OneWay { read: 1 }), |_, _| Ok(()));
    assert_says(result.unwrap_err(), &["saved but not restored", "written"]);
}
