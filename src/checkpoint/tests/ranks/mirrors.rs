//! Ranks with a mirror.

use std::collections::BTreeSet;

use super::*;
use crate::checkpoint::tests::mirror::{
    Fate, Server, Verb, mirrored, mirrored_with, root_on, store_of, until,
};
use crate::mirror::Mirror;

fn cursors_in(server: &Server, rank: usize) -> BTreeSet<u64> {
    let mirror = Mirror::open(store_of(server).of_rank(rank)).unwrap();
    mirror
        .generations()
        .iter()
        .map(|held| held.listed.cursor)
        .collect()
}

fn stopped_at(cursor: usize) -> (Vec<Machine>, Server) {
    let (machines, server) = (machines(), Server::default());
    let ended = run_all(&machines, |rank| {
        rank.config = mirrored(&server);
        rank.stop_in(cursor - 1);
    });
    assert_stopped(&ended, cursor);
    (machines, server)
}

#[test]
fn one_lost_disk_or_all_resume_from_the_mirror() {
    for lost in [1..2, 0..SIZE] {
        let (mut machines, server) = stopped_at(3);
        machines[lost].fill_with(machine);
        assert_eq!(
            finish_all(&machines, |rank| rank.config = mirrored(&server)),
            3
        );
        assert!((0..SIZE).all(|rank| cursors_in(&server, rank).last() == Some(&6)));
    }
}

#[test]
fn all_disks_lost_at_any_moment_leave_a_generation_in_common() {
    let server = Server::default();
    finish_all(&machines(), |rank| {
        rank.config = mirrored(&server);
        let (server, own) = (server.clone(), rank.number);
        // Often enough for several rounds, and unevenly.
        rank.before_step = Box::new(move |step, _, _| {
            until(|| step < 3 || own != step % SIZE || !cursors_in(&server, own).is_empty());
            Ok(())
        });
    });
    let mut history = server.state().history.clone();
    history.reverse();
    let heads = |keys: &mirror::Keys| {
        Vec::from_iter(
            keys.iter()
                .filter(|(key, _)| key.ends_with("HEAD"))
                .map(|(_, head)| head.clone()),
        )
    };
    history.dedup_by_key(|keys| heads(keys));
    let resumed = history.into_iter().rev().map(Server::holding);
    let resumed: Vec<_> = resumed
        .map(|server| finish_all(&machines(), |rank| rank.config = mirrored(&server)))
        .collect();
    assert!(
        resumed.is_sorted() && resumed[0] == 0 && resumed.last() == Some(&STEPS),
        "{resumed:?}"
    );
}

#[test]
fn generation_that_all_mirrors_hold_stays_however_far_some_get_ahead() {
    let (machines, server) = stopped_at(1);
    for cursor in 2..5 {
        // Each attempt resumes one step further on, and chooses that generation to upload.
        assert_stopped(&run_all(&machines, |rank| rank.stop_in(cursor - 1)), cursor);
        run_all(&machines, |rank| {
            let is_slow = rank.number == 1;
            rank.config = mirrored_with(&server, move |verb, key| {
                let is_held = is_slow && verb == Verb::Put && key.matches('/').count() == 3;
                if is_held { Fate::Blocked } else { Fate::Done }
            });
            let server = server.clone();
            rank.before_step = Box::new(move |_, _, handle| {
                until(|| {
                    [0, 2]
                        .iter()
                        .all(|&fast| cursors_in(&server, fast).contains(&(cursor as u64)))
                });
                assert_eq!(handle.stats().mirrored(), 1);
                Err(Error::job("preempted"))
            });
        });
    }
    assert_eq!(Vec::from_iter(cursors_in(&server, 0)), [1, 3, 4]);
    assert_eq!(
        finish_all(&super::machines(), |rank| rank.config = mirrored(&server)),
        1
    );
}

#[test]
fn generation_that_one_rank_cannot_upload_is_skipped_by_all() {
    let (machines, server) = (machines_at(2), Server::default());
    let continuation = history_of(&machines, 1).manifest(2).unwrap().continuation;
    let path = root_of(1).join(store::object_name(continuation.digest));
    let ended = run_all(&machines, |rank| {
        rank.config = mirrored(&server);
        let (machine, path, mut restored) = (machines[1].clone(), path.clone(), false);
        // Once it is verified, and before the upload begins.
        rank.process.on_call(move |call| {
            if call.is(Op::Rename, "rank-1/CURRENT") && !std::mem::replace(&mut restored, true) {
                machine.remove_file(&path);
            }
            Fault::None
        });
    });
    assert!(ended.iter().all(|(outcome, _)| outcome.is_ok()));
    assert!((0..SIZE).all(|rank| cursors_in(&server, rank).last() == Some(&6)));
    assert!(!cursors_in(&server, 1).contains(&2));
}

#[test]
fn rank_that_has_lost_its_disk_and_its_mirror_is_an_error() {
    let (_, server) = stopped_at(1);
    server
        .state()
        .keys
        .retain(|key, _| !key.starts_with("run/rank-2/"));
    for (outcome, _) in run_all(&machines(), |rank| rank.config = mirrored(&server)) {
        assert_says(outcome.unwrap_err(), &["rank-2 holds no checkpoint"]);
    }
}

#[test]
fn ranks_are_pushed_from_their_machines_and_pulled_into_one_folder() {
    let (machines, server, shared) = (machines_at(3), Server::default(), machine());
    for (rank, machine) in machines.iter().enumerate() {
        assert_eq!(
            operate::push::push_to(&root_on(machine), &store_of(&server), Default::default())
                .unwrap()
                .unwrap()
                .ranks,
            [rank]
        );
    }
    let alone = open_in(mirrored(&server), shared.process().env());
    assert_says(alone.unwrap_err(), &["checkpoint has a group of ranks"]);
    let pulled =
        operate::pull::pull_from(&root_on(&shared), &store_of(&server), Default::default())
            .unwrap()
            .unwrap();
    assert_eq!((pulled.cursor, pulled.ranks), (3, vec![0, 1, 2]));
    assert_eq!(finish_all(&vec![shared; SIZE], |_| {}), 3);
}
