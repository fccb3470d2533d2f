//! Which generation a run with a mirror goes on from.

use super::*;

/// Starts an attempt, and returns its cursor and its warnings.
fn resume(machine: &Machine, server: &Server, steps: usize) -> (usize, Vec<String>) {
    warnings(|| {
        let attempt = Attempt::start(&machine.process(), mirrored(server), steps);
        let cursor = attempt.run.cursor();
        assert_durable(machine, cursor);
        assert!(
            attempt
                .steps(steps - cursor)
                .finish()
                .unwrap()
                .is_finished()
        );
        assert_durable(machine, steps);
        assert_eq!(held_by(server).pop(), Some(steps as u64));
        assert_no_leftovers(server);
        cursor
    })
}

#[test]
fn empty_or_older_root_resumes_from_the_mirror_and_a_newer_one_from_itself() {
    for (local, expected) in [(0, 4), (2, 4), (5, 5)] {
        let (_, server) = both_at(4, 7);
        assert_eq!(
            resume(&machine_at(local, 7), &server, 7),
            (expected, vec![])
        );
    }
}

#[test]
fn tie_between_different_manifests_goes_to_the_mirror() {
    let ((first, server), second) = (both_at(3, 7), machine());
    second.set_wall_ms(1);
    drop(Attempt::start(&second.process(), config(), 7).steps(3));
    let head = |machine| {
        History::open(root_on(machine))
            .unwrap()
            .manifest(3)
            .unwrap()
    };
    assert_ne!(head(&first), head(&second));
    drop(Attempt::start(&second.process(), mirrored(&server), 7));
    assert_eq!(head(&first), head(&second));
}

#[test]
fn mirror_does_not_undo_a_rewind_and_passes_it_on() {
    let (machine, server) = (machine(), Server::default());
    let config = || mirrored(&server).keep_every(2);
    drop(Attempt::start(&machine.process(), config(), 9).mirrored_steps(7));
    let stale = machine.after_power_cut(Loss::Nothing);
    rewind(&machine, 4);
    let attempt = Attempt::start(&machine.process(), config(), 9);
    assert_eq!(attempt.run.cursor(), 4);
    drop(attempt.mirrored_steps(1));
    assert_eq!(held_by(&server), [2, 4, 5]);

    let (attempt, warned) = warnings(|| Attempt::start(&stale.process(), config(), 9));
    assert_eq!(
        (attempt.run.cursor(), cursors_on(&stale)),
        (5, vec![2, 4, 5])
    );
    assert_says(
        &warned[0],
        &["giving up the checkpoints after 7; 6", "rewound"],
    );
}

#[test]
fn every_damaged_object_is_healed_before_any_fallback() {
    let (whole, server) = both_at(3, 5);
    let reached = History::open(root_on(&whole)).unwrap().outline(3).unwrap();
    for (object, missing) in reached.reach().flat_map(|o| [(o, true), (o, false)]) {
        let (machine, path) = (
            whole.after_power_cut(Loss::Nothing),
            object_path(object.digest),
        );
        match missing {
            true => machine.remove_file(path),
            false => machine.put_file(path, &noise(99, object.len as usize)),
        }
        let server = Server::holding(server.state().keys.clone());
        let (cursor, warned) = resume(&machine, &server, 5);
        assert_eq!((cursor, warned.len()), (3, 1), "{warned:?}");
        assert_says(&warned[0], &["fetched 1 object", "damaged"]);
    }
}

#[test]
fn damage_on_both_sides_falls_back_and_says_so() {
    for in_mirror in [
        Bytes::new(),
        noise(1, 9).into(),
        noise(1, SMALL_BYTES).into(),
    ] {
        let (machine, server) = both_at(3, 5);
        let digest = hidden_digest(&machine);
        machine.remove_file(object_path(digest));
        let key = key_of(&server, digest);
        server.state().keys.insert(key, in_mirror);
        let (cursor, warned) = resume(&machine, &server, 5);
        assert_eq!(cursor, 2);
        assert_says(
            &warned[0],
            &["so the one after 2 is used", "has no whole copy"],
        );
    }
}

#[test]
fn root_whose_generations_are_all_damaged_falls_back_to_an_older_mirror() {
    let (machine, server) = both_at(2, 7);
    drop(Attempt::start(&machine.process(), config(), 7).steps(3));
    machine.remove_file(object_path(
        snapshot(&machine)
            .artifacts()
            .get("layer.2")
            .unwrap()
            .digest(),
    ));
    assert_eq!(resume(&machine, &server, 7).0, 2);
}

#[test]
fn object_that_the_mirror_has_lost_is_uploaded_again() {
    let (machine, server) = both_at(3, 5);
    let key = key_of(
        &server,
        snapshot(&machine)
            .artifacts()
            .get("layer.0")
            .unwrap()
            .digest(),
    );
    server.state().keys.remove(&key);
    let error = refusal(&super::machine(), mirrored(&server), &mut Toy::new(), 5);
    assert!(matches!(error, Error::Corrupt { .. }));
    assert_says(error, &["layer.0", "has no whole copy"]);
    assert_eq!(resume(&machine, &server, 5), (3, vec![]));
}

#[test]
fn outage_while_healing_is_an_error_and_no_reason_to_fall_back() {
    let (machine, server) = both_at(3, 5);
    let digest = hidden_digest(&machine).to_string();
    machine.remove_file(object_path(hidden_digest(&machine)));
    let fate = move |_, key: &str| {
        if key.ends_with(&digest) {
            Fate::Refused
        } else {
            Fate::Done
        }
    };
    let error = refusal(&machine, mirrored_with(&server, fate), &mut Toy::new(), 5);
    assert!(matches!(error, Error::Storage { .. }));
    assert_eq!(cursors_on(&machine), [2, 3]);
}

#[test]
fn power_cut_anywhere_in_a_resume_from_the_mirror_loses_nothing() {
    let keys = both_at(3, 4).1.state().keys.clone();
    for survives in 0.. {
        let (machine, server) = (machine_at(1, 4), Server::holding(keys.clone()));
        let (process, mut calls) = (machine.process(), 0..);
        process.fail_once(Fault::Kill, move |call| {
            call.changes() && calls.next() == Some(survives)
        });
        drop(looper(&process, mirrored(&server), 4).and_then(|l| l.start(&mut Toy::new())));
        let machine = machine.after_power_cut(Loss::Seeded(survives));
        assert!([1, 3].contains(&snapshot(&machine).cursor()));
        assert_eq!(resume(&machine, &server, 4).0, 3);
        if !process.is_dead() {
            return assert!(survives > 20);
        }
    }
}

#[test]
fn resume_policies_count_the_mirror() {
    let ((_, server), machine) = (both_at(2, 5), machine());
    let error = refusal(
        &machine,
        mirrored(&server).resume(Resume::Never),
        &mut Toy::new(),
        5,
    );
    assert!(matches!(error, Error::Exists { cursor: 2, .. }));
    let required = |server| mirrored(server).resume(Resume::Required);
    let (empty, toy) = (Server::default(), &mut Toy::new());
    assert_says(
        refusal(&machine, required(&empty), toy, 5),
        &["nor does its mirror"],
    );
    assert_eq!(machine.names(ROOT), None);
    assert_eq!(
        Attempt::start(&machine.process(), required(&server), 5)
            .run
            .cursor(),
        2
    );
}

#[test]
fn mirror_with_a_lost_or_damaged_head_is_refused_untouched() {
    let whole = both_at(2, 5).1.state().keys.clone();
    let flipped = String::from_utf8_lossy(&whole[HEAD]).replace(r#""epoch":1"#, r#""epoch":3"#);
    for (head, says) in [
        (None, "HEAD is missing"),
        (Some(String::new()), "HEAD is empty"),
        (Some(flipped), "checksum"),
        (Some("ref: refs/heads/main".into()), "another tool"),
    ] {
        let mut keys: Keys = whole.clone();
        keys.remove(HEAD);
        keys.extend(head.map(|head| (HEAD.into(), head.into())));
        let server = Server::holding(keys.clone());
        assert_says(
            refusal(&machine(), mirrored(&server), &mut Toy::new(), 5),
            &[URL, says],
        );
        assert_eq!(server.state().keys, keys);
    }
}

#[test]
fn rewind_spares_older_generations_that_only_the_mirror_has() {
    let (second, server) = (machine(), Server::default());
    let kept = || mirrored(&server).keep_every(2);
    drop(Attempt::start(&machine().process(), kept(), 12).mirrored_steps(5));
    drop(Attempt::start(&second.process(), kept(), 12).mirrored_steps(2));
    rewind(&second, 6);
    drop(Attempt::start(&second.process(), config(), 12).steps(3));
    let (_, warned) = warnings(|| {
        Attempt::start(&second.process(), kept(), 12)
            .steps(3)
            .finish()
    });
    assert_says(
        &warned[0],
        &["giving up the checkpoints after 7", "this root was rewound"],
    );
    assert_eq!(held_by(&server)[..3], [2, 4, 6]);
}

#[test]
fn repair_yields_to_a_mirror_that_is_ahead_unless_it_went_back_on_purpose() {
    for (picked, expected) in [(0, 6), (1, 2)] {
        let (stale, (_, server)) = (machine_at(3, 7), both_at(6, 7));
        stale.put_file(Path::new(ROOT).join("CURRENT"), b"");
        let leased = store::LeasedRoot::open_damaged(&root_on(&stale)).unwrap();
        let candidates = store::find_candidates(&leased).unwrap();
        let head = store::prepare_repair(&leased, &candidates, picked).unwrap();
        head.publish(&leased).unwrap();
        drop(leased);
        assert_eq!(resume(&stale, &server, 7).0, expected);
    }
}
