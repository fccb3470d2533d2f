//! Waiting for a mirror that is away when a run starts.

use super::*;

#[test]
fn resume_rides_out_an_outage_at_any_of_its_calls() {
    let keys = both_at(2, 4).1.state().keys.clone();
    for outage_at in 0.. {
        let (server, struck) = (Server::holding(keys.clone()), Switch::default());
        let (hit, mut calls) = (struck.hit.clone(), 0usize..);
        let config = mirrored_with(&server, move |_, _| {
            if !(outage_at..outage_at + 4).contains(&calls.next().unwrap()) {
                return Fate::Done;
            }
            hit.store(true, Ordering::SeqCst);
            Fate::Unavailable
        });
        let (attempt, warned) = warnings(|| Attempt::start(&machine().process(), config, 4));
        assert_eq!(attempt.run.cursor(), 2);
        if !struck.hit.load(Ordering::SeqCst) {
            assert!(outage_at > 10);
            break;
        }
        // An outage after the start is the uploader's, and may not have been reported yet.
        let waits = warned.iter().filter(|w| w.contains("waiting for"));
        assert!(waits.count() == 1 || outage_at > 10, "{warned:?}");
        assert!(attempt.steps(2).finish().unwrap().is_finished());
        assert_eq!(held_by(&server).pop(), Some(4));
    }
}

#[test]
fn outage_that_outlasts_the_patience_is_marked_as_one() {
    let config = mirrored_with(&Server::default(), |_, _| Fate::Unavailable);
    let config = config.mirror_patience(Duration::from_millis(10));
    let error = refusal(&machine(), config, &mut Toy::new(), 3);
    assert!(error.is_outage());
    assert_says(error, &[URL, "gave up waiting"]);

    let config = mirrored_with(&Server::default(), |_, _| Fate::Refused);
    assert!(!refusal(&machine(), config, &mut Toy::new(), 3).is_outage());
}

#[test]
fn objects_that_vanish_during_an_outage_go_up_again() {
    let server = Server::default();
    let (config, outage) = switched(&server, Fate::Unavailable, |_, key| key == HEAD);
    let attempt = Attempt::start(&machine().process(), config, 2).mirrored_steps(1);
    let before = server.state().keys.clone();
    outage.set(true);
    let attempt = attempt.steps(1);
    outage.wait_for_a_call();
    server.state().keys = before;
    outage.set(false);
    assert!(attempt.finish().unwrap().is_finished());
    assert_eq!(held_by(&server), [1, 2]);
    assert_no_leftovers(&server);
}

#[test]
fn mirror_that_held_steps_and_is_empty_now_is_warned_of() {
    let (here, server) = both_at(2, 4);
    let is_warned = |config| {
        let (_, warned) = warnings(|| Attempt::start(&here.process(), config, 4).mirrored_steps(1));
        warned
            .iter()
            .any(|w| w.contains("held 2 steps and is empty now"))
    };
    assert!(!is_warned(mirrored(&server).mirror("s3://bucket/other")));
    assert!(is_warned(mirrored(&Server::default())));
}

#[test]
fn stop_ends_the_wait_of_a_resume() {
    let (config, outage) = switched(&both_at(2, 4).1, Fate::Unavailable, |_, _| true);
    let looper = looper(&machine().process(), config, 4).unwrap();
    outage.set(true);
    looper.stop_handle().request(StopReason::Caller);
    let error = looper.start(&mut Toy::new()).unwrap_err();
    assert!(error.is_outage());
    assert_says(error, &["a stop has ended the wait"]);
}
