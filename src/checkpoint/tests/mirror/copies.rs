//! `push` and `pull`.

use super::*;

fn yes<'a>() -> operate::CopyOptions<'a> {
    operate::CopyOptions::default().confirm(|_| true)
}

fn push(machine: &Machine, server: &Server) -> Result<operate::Copied> {
    operate::push::push_to(&root_on(machine), &store_of(server), yes()).map(Option::unwrap)
}

fn pull(machine: &Machine, server: &Server) -> Result<operate::Copied> {
    operate::pull::pull_from(&root_on(machine), &store_of(server), yes()).map(Option::unwrap)
}

#[test]
fn push_uploads_what_is_lacking_and_with_nothing_to_do_fences_nobody() {
    let (machine, server) = (machine_at(3, 9), Server::default());
    let first = push(&machine, &server).unwrap();
    assert_eq!((first.cursor, held_by(&server)), (3, vec![2, 3]));
    drop(Attempt::start(&machine.process(), config(), 9).steps(1));
    assert!(push(&machine, &server).unwrap().bytes < first.bytes * 2 / 3);
    assert_eq!(held_by(&server), [3, 4]);
    assert_no_leftovers(&server);

    let running = Attempt::start(&super::machine().process(), mirrored(&server), 9);
    assert_eq!(push(&machine, &server).unwrap().bytes, 0);
    assert!(running.steps(5).finish().unwrap().is_finished());
}

#[test]
fn push_keeps_what_the_last_run_kept_in_the_mirror_alone() {
    let (second, server) = (machine(), Server::default());
    drop(
        Attempt::start(&machine().process(), mirrored(&server).keep_every(2), 9).mirrored_steps(5),
    );
    drop(Attempt::start(
        &second.process(),
        mirrored(&server).keep_every(2),
        9,
    ));
    drop(Attempt::start(&second.process(), config(), 9).steps(2));
    push(&second, &server).unwrap();
    assert_eq!(held_by(&server), [2, 4, 6, 7]);
}

#[test]
fn push_refuses_a_mirror_that_is_ahead_another_job_and_a_damaged_root() {
    let (damaged, server) = both_at(3, 9);
    damaged.remove_file(object_path(hidden_digest(&damaged)));
    let before = server.state().keys.clone();
    assert_says(
        push(&machine_at(2, 9), &server).unwrap_err(),
        &["is at 3 steps", "pull it"],
    );
    assert_says(
        push(&machine_at(4, 8), &server).unwrap_err(),
        &["plan.steps", "another job"],
    );
    assert_says(push(&damaged, &server).unwrap_err(), &["is missing"]);
    assert_says(
        push(&machine_at(0, 9), &server).unwrap_err(),
        &["no checkpoint"],
    );
    assert_eq!(server.state().keys, before);
}

#[test]
fn pull_heals_keeps_a_root_that_is_ahead_and_writes_nothing_to_the_mirror() {
    let (machine, server) = both_at(3, 9);
    let before = server.state().keys.clone();
    drop(Attempt::start(&machine.process(), config(), 9).steps(2));
    machine.remove_file(object_path(
        snapshot(&machine)
            .artifacts()
            .get("layer.0")
            .unwrap()
            .digest(),
    ));
    assert_eq!(pull(&machine, &server).unwrap().cursor, 5);
    assert_durable(&machine, 5);
    assert_eq!(server.state().keys, before);
}

#[test]
fn pull_asks_before_it_drops_a_generation() {
    let (rewound, server) = both_at(3, 9);
    let stale = rewound.after_power_cut(Loss::Nothing);
    rewind(&rewound, 2);
    let unconfirmed =
        operate::push::push_to(&root_on(&rewound), &store_of(&server), Default::default());
    assert!(unconfirmed.unwrap().is_none() && held_by(&server) == [2, 3]);
    push(&rewound, &server).unwrap();
    let (before, mut asked) = (stored(&stale), Vec::new());
    let decline = |lost: &[usize]| {
        asked = lost.to_vec();
        false
    };
    assert!(
        operate::pull::pull_from(&root_on(&stale), &store_of(&server), yes().confirm(decline))
            .unwrap()
            .is_none()
    );
    assert_eq!((asked, stored(&stale)), (vec![3], before));
    assert_eq!(pull(&stale, &server).unwrap().cursor, 2);
}

#[test]
fn pull_refuses_another_job_and_makes_no_root_for_an_empty_mirror() {
    let (other, empty) = (machine_at(2, 8), machine());
    let before = stored(&other);
    assert_says(
        pull(&other, &both_at(3, 9).1).unwrap_err(),
        &["another job"],
    );
    assert_eq!(stored(&other), before);
    assert_says(
        pull(&empty, &Server::default()).unwrap_err(),
        &[URL, "no checkpoint"],
    );
    assert_eq!(empty.names(ROOT), None);
}

#[test]
fn pull_follows_a_writer_that_moves_on_under_it() {
    let (source, server, copy) = (machine(), Server::default(), machine());
    let attempt = Attempt::start(&source.process(), mirrored(&server), 9).mirrored_steps(2);
    let (digest, mut attempt) = (hidden_digest(&source).to_string(), Some(attempt));
    let client = server.client(move |_, key| {
        drop(
            attempt
                .take_if(|_| key.ends_with(&digest))
                .map(|a| a.mirrored_steps(3)),
        );
        Fate::Done
    });
    let store = Store::new(URL.parse().unwrap(), client);
    let (pulled, warned) =
        warnings(|| operate::pull::pull_from(&root_on(&copy), &store, Default::default()));
    assert_eq!((pulled.unwrap().unwrap().cursor, warned), (5, vec![]));
    assert_durable(&copy, 5);
}

#[test]
fn push_passes_on_a_rewind_that_takes_nothing_from_the_mirror() {
    let (machine, server) = both_at(2, 9);
    drop(Attempt::start(&machine.process(), config().keep_every(2), 9).steps(3));
    let stale = machine.after_power_cut(Loss::Nothing);
    rewind(&machine, 2);
    push(&machine, &server).unwrap();
    assert_eq!(
        Attempt::start(&stale.process(), mirrored(&server), 9)
            .run
            .cursor(),
        2
    );
}
