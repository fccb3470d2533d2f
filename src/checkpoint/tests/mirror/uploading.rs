//! What goes up, when, and what a slow or absent server does to the run.

use super::*;

fn is_put(verb: Verb, _: &str) -> bool {
    verb == Verb::Put
}

#[test]
fn each_object_goes_up_once_and_retention_holds_there_too() {
    let (machine, server) = (machine(), Server::default());
    server
        .state()
        .keys
        .insert("run/2026-01/notes.txt".into(), "mine".into());
    let config = mirrored(&server).keep_every(3);
    let attempt = Attempt::start(&machine.process(), config, 8).mirrored_steps(8);
    assert!(attempt.finish().unwrap().is_finished());
    assert_eq!(held_by(&server), [3, 6, 7, 8]);

    let written = server.state().written.clone();
    let mut digests: Vec<_> = written
        .iter()
        .filter_map(|key| key.split('/').nth(2))
        .collect();
    let uploads = digests.len();
    digests.sort();
    digests.dedup();
    assert!(uploads > 8 * 4 && digests.len() == uploads);
    assert_eq!(
        server.state().keys.remove("run/2026-01/notes.txt").unwrap(),
        "mine"
    );
    assert_no_leftovers(&server);
}

#[test]
fn mirror_is_whole_wherever_an_upload_is_cut_off() {
    let (_, server) = both_at(4, 9);
    let history = server.state().history.clone();
    let newest = history
        .into_iter()
        .map(|keys| held_by(&Server::holding(keys)).pop().unwrap_or(0));
    let mut newest: Vec<_> = newest.collect();
    assert!(newest.len() > 30);
    newest.dedup();
    assert_eq!(newest, [0, 1, 2, 3, 4]);
}

#[test]
fn slow_mirror_never_blocks_skips_to_the_newest_and_keeps_what_it_reads() {
    let (machine, server) = (machine(), Server::default());
    let (config, slow) = switched(&server, Fate::Blocked, is_put);
    let attempt = Attempt::start(&machine.process(), config.keep_every(4), 11);
    slow.set(true);
    let attempt = attempt.steps(1);
    slow.wait_for_a_call();
    let attempt = attempt.steps(9);
    assert_eq!(cursors_on(&machine), [1, 4, 8, 9, 10]);
    assert_eq!(attempt.handle.stats().mirrored(), 0);

    slow.set(false);
    until(|| attempt.handle.stats().mirrored() == 10);
    assert!(attempt.steps(1).finish().unwrap().is_finished());
    assert_eq!(cursors_on(&machine), [4, 8, 10, 11]);
    assert_eq!(held_by(&server), [4, 8, 10, 11]);
    let heads = server
        .state()
        .written
        .iter()
        .filter(|key| *key == HEAD)
        .count();
    assert_eq!(
        heads,
        ["reservation", "claim", "1", "10", "11", "8", "4"].len()
    );
}

#[test]
fn generation_that_was_pinned_for_an_upload_is_no_surplus_to_warn_of() {
    let (machine, server) = (machine(), Server::default());
    let (config, slow) = switched(&server, Fate::Blocked, is_put);
    let attempt = Attempt::start(&machine.process(), config, 9);
    slow.set(true);
    let attempt = attempt.steps(1);
    slow.wait_for_a_call();
    drop(attempt.steps(3));
    assert_eq!(cursors_on(&machine), [1, 3, 4]);
    let (_, warned) = warnings(|| Attempt::start(&machine.process(), mirrored(&server), 9));
    assert_eq!(warned, [""; 0]);
}

#[test]
fn outage_warns_once_and_the_mirror_catches_up() {
    let (machine, server) = (machine(), Server::default());
    let (config, outage) = switched(&server, Fate::Refused, |_, _| true);
    let (outcome, warned) = warnings(|| {
        let attempt = Attempt::start(&machine.process(), config, 6).mirrored_steps(1);
        outage.set(true);
        let attempt = attempt.steps(5);
        until(|| journal(&machine).contains("mirror_failed"));
        outage.set(false);
        attempt.finish()
    });
    assert!(outcome.unwrap().is_finished());
    assert_eq!(
        warned
            .iter()
            .filter(|w| w.contains("the run goes on"))
            .count(),
        1,
        "{warned:?}"
    );
    assert_eq!(held_by(&server).pop(), Some(6));
    assert_no_leftovers(&server);
}

#[test]
fn stop_waits_only_its_time_and_says_that_the_mirror_is_behind() {
    let (machine, server) = (machine(), Server::default());
    let (config, slow) = switched(&server, Fate::Blocked, is_put);
    let config = config.mirror_wait(Duration::from_millis(5));
    let attempt = Attempt::start(&machine.process(), config, 6).mirrored_steps(1);
    slow.set(true);
    attempt.stop.request(StopReason::Caller);
    let (outcome, warned) = warnings(|| attempt.steps(1).finish());
    assert!(matches!(outcome, Ok(Outcome::Stopped { cursor: 2, .. })));
    assert_says(&warned[0], &[URL, "is behind", "1 of the 2 steps"]);
    assert!(server.state().parts.is_empty());
    assert_durable(&machine, 2);

    // The next attempt uploads it before it has done a step.
    let attempt = Attempt::start(&machine.process(), mirrored(&server), 6);
    until(|| attempt.handle.stats().mirrored() == 2);
    drop(attempt);
    assert_eq!(held_by(&server), [1, 2]);
}

#[test]
fn abort_ends_the_wait_for_the_mirror() {
    let (server, abort) = (Server::default(), Arc::<AtomicBool>::default());
    let (config, slow) = switched(&server, Fate::Blocked, is_put);
    let attempt = Attempt::start(&machine().process(), config.abort_on(abort.clone()), 1);
    slow.set(true);
    let attempt = attempt.steps(1);
    abort.store(true, Ordering::SeqCst);
    assert_says(
        attempt.finish().unwrap_err(),
        &["wait for the mirror", "aborted"],
    );
}

#[test]
fn damaged_object_is_never_uploaded() {
    let (machine, server) = (machine(), Server::default());
    let (config, slow) = switched(&server, Fate::Blocked, is_put);
    let attempt = Attempt::start(&machine.process(), config, 3);
    slow.set(true);
    let attempt = attempt.steps(1);
    slow.wait_for_a_call();
    let attempt = attempt.steps(1);
    let digest = hidden_digest(&machine);
    machine.put_file(object_path(digest), &noise(99, SMALL_BYTES));
    slow.set(false);
    until(|| journal(&machine).contains("does not match its digest"));
    assert!(attempt.steps(1).finish().unwrap().is_finished());
    assert_eq!(held_by(&server), [1, 3]);
    assert!(
        !server
            .state()
            .written
            .iter()
            .any(|key| key.ends_with(&digest.to_string()))
    );
}

#[test]
fn damage_that_the_uploader_finds_is_healed_or_ends_the_run() {
    for (steps, heals) in [(2, false), (4, false), (4, true)] {
        let (machine, server) = (machine(), Server::default());
        let (config, slow) = switched(&server, Fate::Blocked, is_put);
        let attempt = Attempt::start(&machine.process(), config.background(false), steps);
        slow.set(true);
        let mut attempt = attempt.steps(1);
        slow.wait_for_a_call();
        let bytes = noise(5, SMALL_BYTES);
        attempt.toy.add("a", Artifact::bytes(bytes.clone()));
        attempt.step().unwrap();
        machine.put_file(object_path(Digest::of(&bytes)), &noise(6, SMALL_BYTES));
        slow.set(false);
        until(|| journal(&machine).contains("does not match its digest"));
        if heals {
            attempt.toy.add("a", Artifact::bytes(bytes));
            let handle = attempt.handle.clone();
            assert!(attempt.steps(2).finish().unwrap().is_finished());
            assert_eq!(
                (handle.stats().mirrored(), snapshot(&machine).cursor()),
                (4, 4)
            );
        } else {
            let error = if steps == 2 {
                attempt.finish().map(drop)
            } else {
                attempt.step()
            };
            assert_says(error.unwrap_err(), &["\"a\" from step 1"]);
        }
    }
}

#[test]
fn mirror_that_cannot_be_used_fails_before_the_root_is_made() {
    let (machine, server) = (machine(), Server::default());
    let error = refusal(
        &machine,
        mirrored_with(&server, |_, _| Fate::Refused),
        &mut Toy::new(),
        3,
    );
    assert!(matches!(error, Error::Storage { .. }));
    assert_says(error, &[URL, "the server is away"]);

    server.state().never_matches = true;
    assert_says(
        refusal(&machine, mirrored(&server), &mut Toy::new(), 3),
        &["whose condition holds"],
    );
    server.state().ignores_conditions = true;
    assert_says(
        refusal(&machine, mirrored(&server), &mut Toy::new(), 3),
        &["ignores the conditions"],
    );
    assert_eq!(machine.names(ROOT), None);
    assert!(!server.state().keys.contains_key(HEAD));
}

#[test]
fn run_that_keeps_less_warns_and_drops_nothing_from_the_mirror_before_it_commits() {
    let server = Server::default();
    drop(
        Attempt::start(&machine().process(), mirrored(&server).keep_every(2), 6).mirrored_steps(5),
    );
    let heads = || {
        server
            .state()
            .written
            .iter()
            .filter(|key| *key == HEAD)
            .count()
    };
    let before = heads();
    let (attempt, warned) = warnings(|| Attempt::start(&machine().process(), mirrored(&server), 6));
    assert_says(&warned[0], &["keeps fewer", &format!("{URL}: 2")]);
    until(|| heads() >= before + 3);
    assert_eq!(held_by(&server), [2, 4, 5]);
    assert!(attempt.steps(1).finish().unwrap().is_finished());
    assert_eq!(held_by(&server), [5, 6]);
}

#[test]
fn kept_generations_go_up_although_the_mirror_never_catches_up() {
    use std::sync::atomic::AtomicUsize;
    let (server, heads) = (Server::default(), Arc::new(AtomicUsize::new(2)));
    let allowed = heads.clone();
    let config = mirrored_with(&server, move |verb, key| {
        let take =
            || allowed.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| n.checked_sub(1));
        if verb == Verb::Put && key == HEAD && take().is_err() {
            Fate::Blocked
        } else {
            Fate::Done
        }
    });
    let mut attempt = Attempt::start(&machine().process(), config.keep_every(2), 99).steps(3);
    for round in 3..10 {
        attempt = attempt.steps(2);
        heads.fetch_add(1, Ordering::SeqCst);
        until(|| {
            server
                .state()
                .written
                .iter()
                .filter(|key| *key == HEAD)
                .count()
                == round
        });
    }
    let (_, warned) = warnings(|| drop(attempt));
    assert_says(&warned[0], &["is behind as the run ends"]);
    assert_eq!(held_by(&server)[..2], [2, 4]);
}

#[test]
fn wait_for_the_mirror_ends_at_the_deadline() {
    let server = Server::default();
    let (config, slow) = switched(&server, Fate::Blocked, is_put);
    let config = config
        .mirror_wait(Duration::MAX)
        .deadline(Deadline::After(Duration::ZERO));
    let attempt = Attempt::start(&machine().process(), config, 1);
    slow.set(true);
    let (outcome, warned) = warnings(|| attempt.steps(1).finish());
    assert!(outcome.unwrap().is_finished());
    assert_says(&warned[0], &["is behind"]);
}
