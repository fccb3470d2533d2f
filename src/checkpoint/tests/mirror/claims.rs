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
        assert!(matches!(live.finish(), Err(Error::Fenced { .. })));
        assert!(later.steps(3 - done).finish().unwrap().is_finished());
        assert_eq!(held_by(&server).pop(), Some(4));
    }
}

#[test]
fn reservation_of_a_run_that_hangs_runs_out_and_that_run_is_fenced() {
    let server = Server::default();
    let live = Attempt::start(&machine().process(), mirrored(&server), 4).mirrored_steps(1);
    let mut hung = starting(&server, 4);
    assert!(live.mirrored_steps(3).finish().unwrap().is_finished());
    let ended = (0..3).try_for_each(|_| hung.step());
    let ended = ended.and_then(|()| hung.finish());
    assert!(matches!(ended, Err(Error::Fenced { .. })));
    assert_eq!(held_by(&server), [3, 4]);
}
