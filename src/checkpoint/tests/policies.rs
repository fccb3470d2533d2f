//! Time intervals, deadlines, full disks and the finite check.

use std::time::{Duration, SystemTime};

use super::*;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Runs 20 steps of `step` seconds, with commits of `commit` seconds. Returns how that ended, at
/// what time, and the cursors that were captured.
fn timed(config: Config, step: u64, commit: u64) -> (String, u64, String) {
    let machine = machine();
    let process = machine.process();
    let (looper, clock) = (looper(&process, config, 20).unwrap(), process.env().host);
    let disk_clock = clock.clone();
    process.on_call(move |call| {
        if call.is(Op::SyncDir, "objects") && disk_clock.now() > Duration::ZERO {
            disk_clock.sleep(seconds(commit));
        }
        Fault::None
    });
    let mut toy = Toy::new();
    let outcome = looper.run(&mut toy, |toy, layer| {
        clock.sleep(seconds(step));
        toy.step(layer)
    });
    let (outcome, ended) = (outcome.unwrap(), machine.now().as_secs());
    if let Outcome::Stopped { cursor, .. } = outcome {
        assert_durable(&machine, cursor);
    }
    (outcome.to_string(), ended, toy.called("capture ").join(" "))
}

#[test]
fn durations_parse_as_people_type_them() {
    for text in [
        "time:10m",
        "10m",
        " Time : 10 MIN ",
        "time:10M",
        "time:600s",
        "time:9m 60s",
        "time:10 minutes",
    ] {
        assert_eq!(
            text.parse::<Interval>().unwrap(),
            Interval::time(seconds(600)),
            "{text}"
        );
    }
    let long = Interval::time(seconds(5400));
    assert_eq!(
        ["time:1h30m", "time:1.5h", &long.to_string()].map(|t| t.parse::<Interval>().unwrap()),
        [long; 3]
    );
    for text in [
        "time:10",
        "time:",
        "time:-1m",
        "time:0s",
        "time:ten",
        "time:1:30",
    ] {
        assert_says(text.parse::<Interval>().unwrap_err(), &[text, "`time:10m`"]);
    }
    let instant = Deadline::At(SystemTime::UNIX_EPOCH + seconds(86_400 + 60));
    assert_eq!("1970-01-02t00:01:00z".parse::<Deadline>().unwrap(), instant);
    assert_eq!(
        " 3H50m".parse::<Deadline>().unwrap(),
        Deadline::After(seconds(13_800))
    );
    // Without a zone it could be hours off.
    assert_says(
        "2030-01-31 18:00:00".parse::<Deadline>().unwrap_err(),
        &["UTC time like"],
    );
}

#[test]
fn time_interval_commits_at_the_first_boundary_past_it() {
    let config = config().interval("time:10m".parse().unwrap());
    assert_eq!(timed(config, 100, 0).2, "6 12 18 20");
}

#[test]
fn deadline_stops_at_the_last_boundary_that_fits() {
    let until = |end| {
        config()
            .background(false)
            .deadline(Deadline::After(seconds(end)))
    };
    // A step and its commit take 110 s, so five fit in 550 s and only four in 549 s.
    assert_eq!(
        timed(until(550), 100, 10),
        ("stopped at 5 (deadline)".into(), 550, "1 2 3 4 5".into())
    );
    assert_eq!(timed(until(549), 100, 10).1, 440);
    assert_eq!(
        timed(until(600).deadline_margin(seconds(51)), 100, 10).1,
        440
    );
    // One early commit is timed, so that the last is allowed for however long the interval is.
    let rare = until(545).interval(Interval::steps(99).unwrap());
    assert_eq!(
        timed(rare, 100, 30),
        ("stopped at 4 (deadline)".into(), 460, "1 4".into())
    );
    assert_eq!(timed(until(2200), 100, 10).0, "finished");
}

#[test]
fn first_commit_that_turns_out_slow_ends_the_attempt_there() {
    for background in [false, true] {
        let config = config()
            .background(background)
            .deadline(Deadline::After(seconds(400)));
        assert_eq!(
            timed(config, 100, 200),
            ("stopped at 1 (deadline)".into(), 300, "1".into())
        );
    }
}

#[test]
fn deadline_allows_for_work_that_piles_up_between_commits() {
    let machine = machine();
    let process = machine.process();
    let config = config().interval(Interval::steps(999).unwrap());
    let looper = looper(&process, config.deadline(Deadline::After(seconds(300))), 99).unwrap();
    let (deferred, clock) = (looper.deferred(), process.env().host);
    let outcome = looper.run(&mut Toy::new(), |toy, step| {
        clock.sleep(seconds(10));
        let clock = clock.clone();
        deferred.wait_for(move || {
            clock.sleep(seconds(20));
            Ok(())
        });
        toy.step(step)
    });
    assert_eq!(
        (outcome.unwrap().to_string(), machine.now()),
        ("stopped at 10 (deadline)".into(), seconds(300))
    );
}

#[test]
fn every_attempt_runs_at_least_one_step() {
    let past = config().deadline(Deadline::At(SystemTime::UNIX_EPOCH));
    assert_eq!(timed(past, 100, 10).0, "stopped at 1 (deadline)");
}

#[test]
fn slurms_end_time_is_the_default_deadline() {
    let now = SystemTime::UNIX_EPOCH + seconds(1000);
    let left =
        |deadline: Deadline, margin: Option<u64>, end| deadline.left(margin.map(seconds), now, end);
    assert_eq!(left(Deadline::Auto, None, Some("1600")), Some(seconds(540)));
    assert_eq!(
        left(Deadline::Auto, Some(5), Some("1600\n")),
        Some(seconds(595))
    );
    assert_eq!(
        left(Deadline::Auto, None, Some("900")),
        Some(Duration::ZERO)
    );
    assert_eq!(
        [
            left(Deadline::Auto, None, None),
            left(Deadline::None, None, Some("1600"))
        ],
        [None; 2]
    );
    let (result, warnings) = warnings(|| left(Deadline::Auto, None, Some("Unknown")));
    assert_eq!((result, warnings.len()), (None, 1));
}

#[test]
fn committed_event_has_the_time_of_each_step() {
    let (_, events) = logged(|| timed(config().interval(Interval::steps(3).unwrap()), 7, 2));
    let event = events
        .iter()
        .rfind(|event| event.name == "checkpoint_committed")
        .unwrap();
    assert_eq!(event.detail["steps_s"], serde_json::json!([7.0, 7.0]));
    assert_eq!(event.detail["durable_s"], 2.0);
}

fn fill_disk(process: &SimProcess) {
    process.on_call(|call| {
        if call.is(Op::Write, "object") {
            Fault::Fail(libc::ENOSPC)
        } else {
            Fault::None
        }
    });
}

#[test]
fn with_continue_a_full_disk_warns_and_the_commit_is_tried_again() {
    for background in [false, true] {
        let machine = machine();
        let process = machine.process();
        let config = config()
            .on_commit_error("Continue".parse().unwrap())
            .background(background);
        let attempt =
            Attempt::start(&process, config.interval(Interval::steps(2).unwrap()), 9).steps(2);
        fill_disk(&process);
        let (attempt, warnings) = warnings(|| attempt.steps(4));
        assert_says(&warnings[0], &["No space", "2 steps durable"]);
        assert_durable(&machine, 2);
        process.heal();
        attempt.steps(1).flush().unwrap();
        assert_durable(&machine, 7);
    }
}

#[test]
fn with_continue_a_stop_the_last_step_and_other_errors_still_fail() {
    for (steps, stop) in [(3, false), (9, true)] {
        let process = machine().process();
        let mut attempt = Attempt::start(
            &process,
            config().on_commit_error(OnCommitError::Continue),
            steps,
        );
        fill_disk(&process);
        attempt = attempt.steps(2);
        stop.then(|| attempt.stop.request(StopReason::Caller));
        assert_says(attempt.step().unwrap_err(), &["No space"]);
        assert_says(attempt.finish().unwrap_err(), &["No space"]);
    }
    let mut attempt = Attempt::start(
        &machine().process(),
        config().on_commit_error(OnCommitError::Continue),
        9,
    );
    attempt.toy.add(&"n".repeat(5000), Artifact::bytes(""));
    assert_says(attempt.step().unwrap_err(), &["above the limit"]);
}

#[test]
fn nan_is_stored_faithfully_unless_the_finite_check_refuses_it_by_name() {
    for check in [false, true] {
        let machine = machine();
        let mut attempt =
            Attempt::start(&machine.process(), config().check_finite(check), 3).steps(2);
        let hidden = Tensor::from_vec([2], vec![1.0, f32::from_bits(0x7fc0_0123)]).unwrap();
        attempt.toy.state.hidden = hidden.clone();
        let step = attempt.run.next_step().unwrap();
        let result = attempt.run.boundary(&mut attempt.toy, &step);
        if check {
            assert_says(
                result.unwrap_err(),
                &[r#"state["hidden"]"#, "NaN or infinity"],
            );
            attempt.finish().unwrap_err();
            assert_durable(&machine, 2);
        } else {
            assert_eq!(
                snapshot(&machine).state().get("hidden"),
                Some(&hidden.into())
            );
        }
    }
}

#[test]
fn overhead_interval_commits_as_often_as_its_share_allows() {
    let within = |share: &str| config().background(false).interval(share.parse().unwrap());
    // One commit of 10 s measures the cost. The second fits 1.5% from 1,333 s on.
    assert_eq!(timed(within("overhead:1.5%"), 100, 10).2, "1 14 20");
    assert_eq!(timed(within(" 2.5 % "), 100, 10).2, "1 8 12 16 20");
    assert_eq!(
        timed(within("Overhead: 10%"), 100, 10).2.split(' ').count(),
        20
    );
    let half = Interval::overhead(0.5).unwrap();
    assert_eq!(half.to_string().parse::<Interval>().unwrap(), half);
    for text in [
        "overhead:0.01",
        "overhead:0%",
        "overhead:100%",
        "-1%",
        "nan%",
        "%",
    ] {
        assert_says(
            text.parse::<Interval>().unwrap_err(),
            &[text, "`overhead:1%`"],
        );
    }
}
