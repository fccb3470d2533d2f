//! Two writers on one mirror, and calls whose outcome is not what they report.

use super::*;

fn is_head(verb: Verb, key: &str) -> bool {
    verb == Verb::Put && key == HEAD
}

#[test]
fn new_writer_fences_the_old_one_which_keeps_its_own_commits() {
    let (old_machine, server) = (machine(), Server::default());
    let mut old = Attempt::start(&old_machine.process(), mirrored(&server), 4).mirrored_steps(2);
    let new = Attempt::start(&machine().process(), mirrored(&server), 4);
    assert_eq!(new.run.cursor(), 2);
    let error = old
        .step()
        .and_then(|()| old.step())
        .and_then(|()| old.finish().map(drop))
        .unwrap_err();
    assert!(matches!(error, Error::Fenced { .. }));
    assert_says(error, &[URL]);
    assert!(snapshot(&old_machine).cursor() >= 3);
    assert_eq!(held_by(&server), [1, 2]);
    assert!(new.mirrored_steps(2).finish().unwrap().is_finished());
    assert_eq!(held_by(&server), [3, 4]);
}

#[test]
fn another_job_is_refused_and_fences_nobody() {
    let server = Server::default();
    let running = Attempt::start(&machine().process(), mirrored(&server), 4).mirrored_steps(2);
    let (before, mut other) = (server.state().keys.clone(), Toy::new());
    other.identity = Identity::new().with("quantization.bits", &8).unwrap();
    let error = refusal(&machine(), mirrored(&server), &mut other, 4);
    assert_says(
        error,
        &["checkpoint has 4, this run has 8", URL, "another mirror"],
    );
    // This job's mirror, beside another job's root.
    assert_says(
        refusal(&machine_at(1, 9), mirrored(&server), &mut Toy::new(), 4),
        &["plan.steps", ROOT],
    );
    assert_eq!(server.state().keys, before);
    assert!(running.steps(2).finish().unwrap().is_finished());
}

#[test]
fn head_that_landed_but_reported_a_failure_is_no_fence() {
    for fate in [Fate::AnswerLost, Fate::Repeated] {
        let server = Server::default();
        let (config, switch) = switched(&server, fate, is_head);
        switch.set(true);
        let (outcome, warned) = warnings(|| {
            Attempt::start(&machine().process(), config, 4)
                .mirrored_steps(4)
                .finish()
        });
        assert!(
            outcome.unwrap().is_finished() && warned.is_empty(),
            "{warned:?}"
        );
        assert_eq!(held_by(&server), [3, 4]);
        assert_no_leftovers(&server);
    }
}

#[test]
fn head_that_lands_late_finds_its_objects() {
    let server = Server::default();
    let (config, late) = switched(&server, Fate::Late, is_head);
    let attempt = Attempt::start(&machine().process(), config, 6).mirrored_steps(1);
    late.set(true);
    let attempt = attempt.steps(1);
    late.wait_for_a_call();
    let attempt = attempt.steps(3);
    until(|| server.deliver_late() > 0);
    assert!(held_by(&server).pop() >= Some(2));
    late.set(false);
    assert!(attempt.steps(1).finish().unwrap().is_finished());
    server.deliver_late();
    assert_eq!(held_by(&server).pop(), Some(6));
    assert_no_leftovers(&server);
}

#[test]
fn late_delete_misses_the_same_object_uploaded_again() {
    let server = Server::default();
    let (config, late) = switched(&server, Fate::Late, |verb, _| verb == Verb::Delete);
    late.set(true);
    drop(Attempt::start(&machine().process(), config, 9).mirrored_steps(5));

    // A rewound root needs the very objects that the old writer is still deleting.
    let rewound = machine_at(2, 9);
    rewind(&rewound, 1);
    drop(Attempt::start(&rewound.process(), mirrored(&server), 9).mirrored_steps(1));
    assert!(server.deliver_late() > 0);
    assert_eq!(held_by(&server).pop(), Some(2));
}

#[test]
fn writer_that_wakes_after_a_takeover_deletes_no_later_key() {
    let (server, slow) = (Server::default(), Switch::default());
    let (Switch { on, hit }, mut failed, mut listed) = (slow.clone(), false, false);
    // After a failure it looks for leftovers, and gets the list once the next writer has added its keys.
    let config = mirrored_with(&server, move |verb, _| match verb {
        _ if !on.load(Ordering::SeqCst) => Fate::Done,
        Verb::Put if !std::mem::replace(&mut failed, true) => Fate::Refused,
        // The first list comes before its next try.
        Verb::List if std::mem::replace(&mut listed, true) => {
            hit.store(true, Ordering::SeqCst);
            Fate::Blocked
        }
        _ => Fate::Done,
    });
    let old = Attempt::start(&machine().process(), config, 9).mirrored_steps(1);
    slow.set(true);
    let old = old.steps(1);
    slow.wait_for_a_call();
    drop(Attempt::start(&machine().process(), mirrored(&server), 9).mirrored_steps(3));
    slow.set(false);
    until(|| old.handle.stats().mirrored() == 2);
    assert_eq!(held_by(&server), [4, 5]);
}

#[test]
fn writers_that_overlap_on_a_failing_server_never_leave_a_head_without_its_objects() {
    const STEPS: usize = 8;
    for seed in 0..12 {
        let (server, mut rng, mut attempts) = (
            Server::default(),
            fastrand::Rng::with_seed(seed),
            Vec::new(),
        );
        for _ in 0..40 {
            match rng.u8(..8) {
                0 => drop(server.deliver_late()),
                1 | 2 => {
                    let (mut rng, mut toy) = (rng.fork(), Toy::new());
                    let fates = [Fate::Refused, Fate::AnswerLost, Fate::Repeated, Fate::Late];
                    let fate = move |_, _: &str| *fates.get(rng.usize(..60)).unwrap_or(&Fate::Done);
                    let run = looper(&machine().process(), mirrored_with(&server, fate), STEPS);
                    attempts.extend(
                        run.and_then(|l| l.start(&mut toy))
                            .ok()
                            .map(|run| (run, toy)),
                    );
                }
                _ => attempts.retain_mut(|(run, toy)| {
                    run.next_step().is_some_and(|step| {
                        toy.step(&step)
                            .and_then(|()| run.boundary(toy, &step))
                            .is_ok()
                    })
                }),
            }
            std::thread::sleep(Duration::from_millis(rng.u64(..8)));
        }
        drop(attempts);
        server.deliver_late();
        let mut history = server.state().history.clone();
        // Adding a key does no harm, so it is enough to look just before each new head.
        history.reverse();
        history.dedup_by(|a, b| a.get(HEAD) == b.get(HEAD));
        let newest: Vec<_> = history
            .into_iter()
            .map(|keys| held_by(&Server::holding(keys)).pop())
            .collect();
        assert!(newest.iter().rev().is_sorted(), "seed {seed}: {newest:?}");
    }
}
