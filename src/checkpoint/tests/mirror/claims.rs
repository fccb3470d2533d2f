//! A run that starts beside a live one, and may yet be refused.

use super::*;

/// It is restored, and holds the mirror without having claimed it.
fn starting(server: &Server, steps: usize) -> Attempt {
    let config = mirrored(server).checks_after_start(true);
    Attempt::start(&machine().process(), config, steps)
}

fn until_held_up(machine: &Machine) {
    until(|| journal(machine).contains("a run that is starting from it"));
}

struct Refuses;

impl Adapter for Refuses {
    type State = State;

    fn identity(&self) -> Result<Identity> {
        Toy::new().identity()
    }

    fn capture(&mut self) -> Result<Capture<State>> {
        Toy::new().capture()
    }

    fn restore(&mut self, _: State, _: Artifacts) -> Result<()> {
        Err(Error::invalid("another model"))
    }
}

#[test]
fn job_whose_restore_fails_leaves_the_mirror_as_it_was() {
    let server = Server::default();
    let live = Attempt::start(&machine().process(), mirrored(&server), 4).mirrored_steps(2);
    let before = server.state().keys[HEAD].clone();
    let refused = looper(&machine().process(), mirrored(&server), 4).unwrap();
    assert_says(refused.start(&mut Refuses).unwrap_err(), &["another model"]);
    assert_eq!(server.state().keys[HEAD], before);
    assert!(live.mirrored_steps(2).finish().unwrap().is_finished());
}

#[test]
fn live_run_waits_for_one_that_is_starting_and_goes_on_if_that_is_refused() {
    // With no step done, the live run has not claimed the mirror either.
    for done in [0, 2] {
        let (here, server) = (machine(), Server::default());
        let config = mirrored(&server).checks_after_start(true);
        let live = Attempt::start(&here.process(), config, 6).mirrored_steps(done);
        let refused = starting(&server, 6);
        let live = live.steps(3);
        until_held_up(&here);
        drop(refused);
        until(|| live.handle.stats().mirrored() == done + 3);
        assert!(live.steps(3 - done).finish().unwrap().is_finished());
        assert_eq!(held_by(&server).pop(), Some(6));
        assert_no_leftovers(&server);
    }
}

#[test]
fn later_run_fences_the_live_one_once_it_has_done_a_step() {
    for done in [0, 2] {
        let (here, server) = (machine(), Server::default());
        let config = mirrored(&server).checks_after_start(true);
        let live = Attempt::start(&here.process(), config, 4).mirrored_steps(done);
        let later = starting(&server, 4);
        let live = live.steps(4 - done);
        until_held_up(&here);
        let later = later.mirrored_steps(1);
        let error = live.finish().unwrap_err();
        assert!(matches!(error, Error::Fenced { .. }));
        assert_says(error, &["lost its lease on s3://", "has taken the mirror"]);
        assert!(!journal(&here).contains("another root"));
        assert!(later.steps(3 - done).finish().unwrap().is_finished());
        assert_eq!(held_by(&server).pop(), Some(4));
    }
}

#[test]
fn reservations_of_runs_that_hang_run_out_together_and_those_runs_are_fenced() {
    let server = Server::default();
    server.state().reserved_for = Some(Duration::from_secs(1));
    let live = Attempt::start(&machine().process(), mirrored(&server), 4).mirrored_steps(1);
    let mut hung = starting(&server, 4);
    let (live, mut others) = (live.steps(1), Vec::new());
    until(|| {
        let config = mirrored(&server).checks_after_start(true);
        // It is fenced if the live run publishes while it fetches.
        others.push(looper(&machine().process(), config, 4).and_then(|l| l.start(&mut Toy::new())));
        std::thread::sleep(Duration::from_millis(200));
        live.handle.stats().mirrored() == 2
    });
    drop(others);
    assert!(live.mirrored_steps(2).finish().unwrap().is_finished());
    let ended = (0..3).try_for_each(|_| hung.step());
    let ended = ended.and_then(|()| hung.finish());
    assert!(matches!(ended, Err(Error::Fenced { .. })));
    assert_eq!(held_by(&server), [3, 4]);
}

#[test]
fn run_that_ends_wins_over_one_that_has_only_reserved() {
    for done in [0, 2] {
        let server = Server::default();
        let config = mirrored(&server).checks_after_start(true);
        let live = Attempt::start(&machine().process(), config, 4).mirrored_steps(done);
        let refused = starting(&server, 4);
        assert!(live.steps(4 - done).finish().unwrap().is_finished());
        drop(refused);
        assert_eq!(held_by(&server).pop(), Some(4));
    }
}

#[test]
fn refused_run_restores_the_reservation_that_it_replaced() {
    let (_, server) = both_at(2, 4);
    let head = || server.state().keys[HEAD].clone();
    let free = head();
    let first = starting(&server, 4);
    let reserved = head();
    drop(starting(&server, 4));
    assert_eq!(head(), reserved);
    drop(first);
    assert_eq!(head(), free);
}

#[test]
fn reservation_that_cannot_be_given_back_is_warned_of() {
    let (config, away) = switched(&both_at(2, 4).1, Fate::Refused, |_, _| true);
    let refused = looper(&machine().process(), config.checks_after_start(true), 4).unwrap();
    let ((), warned) = warnings(|| {
        let run = refused.start(&mut Toy::new()).unwrap();
        away.set(true);
        drop(run);
    });
    assert!(
        warned.iter().any(|w| w.contains("may stay reserved")),
        "{warned:?}"
    );
}

#[test]
fn live_run_uploads_nothing_while_it_yields() {
    let (here, server) = (machine(), Server::default());
    let (config, read) = switched(&server, Fate::Blocked, |verb, _| verb == Verb::Get);
    let live = Attempt::start(&here.process(), config, 6).mirrored_steps(1);
    let _starting = starting(&server, 6);
    let live = live.steps(1);
    until_held_up(&here);
    let before = object_keys(&server);
    let _live = live.steps(2);
    // Each try reads the head.
    read.set(true);
    read.wait_for_a_call();
    assert_eq!(object_keys(&server), before);
}

#[test]
fn rewind_reaches_the_mirror_as_the_first_step_begins() {
    let (here, server) = both_at(5, 8);
    rewind(&here, 4);
    let config = mirrored(&server).checks_after_start(true);
    let mut attempt = Attempt::start(&here.process(), config, 8);
    assert_eq!(held_by(&server), [4, 5]);
    attempt.run.next_step().unwrap();
    until(|| Mirror::open(store_of(&server)).unwrap().cursor() == Some(4));
}
