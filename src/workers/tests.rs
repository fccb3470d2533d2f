//! One process and a clock that is passed in. `tests/workers.rs` has real processes.

use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::process::{Member, now_ms};
use super::shared::slot::Record;
use super::*;
use crate::test_support::{assert_says, warnings};

const MINUTE: Duration = Duration::from_secs(60);

/// A watchdog for which only a process that is gone is dead.
fn patient(board: &Board) -> Watchdog {
    Watchdog::new(board)
        .stall_after(MINUTE)
        .dead_after(Duration::MAX)
}

fn check_in(watchdog: &Watchdog, seconds: u64) -> Vec<Report> {
    watchdog.check_with(&|| now_ms() + seconds * 1000, &|_| {})
}

fn change(worker: &Worker, change: impl FnOnce(&mut Record)) {
    let (slot, ticket) = worker.seat().unwrap().place();
    slot.update(ticket, change);
}

fn lock(worker: &Worker) -> Option<DeviceLock> {
    worker.lock_device(0, Duration::ZERO).unwrap()
}

#[test]
fn file_is_private_and_goes_with_its_owner() {
    let board = Board::create(2).unwrap();
    let (name, path) = (
        board.name().to_owned(),
        shared::file::path_of(board.name()).unwrap(),
    );
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_says(
        Board::create_named(&name, 2).unwrap_err(),
        &["belongs to pid"],
    );

    let attached = Board::attach(&name).unwrap();
    let worker = attached.register();
    attached.close();
    assert!(attached.is_open() && attached.slots() == 2);
    drop(board);
    assert!(!attached.is_open() && !path.exists());
    assert_eq!(worker.registration(), Registration::Ended);
    assert_says(Board::attach(&name).unwrap_err(), &["there is no board"]);
}

#[test]
fn bad_names_sizes_and_files_are_refused() {
    for name in ["", "../x", "a b", &"x".repeat(101)] {
        assert_says(Board::attach(name).unwrap_err(), &["cannot name a board"]);
    }
    for slots in [0, 4097] {
        assert_says(Board::create(slots).unwrap_err(), &["1 to 4096 slots"]);
    }
    let name = format!("foreign-{}", std::process::id());
    let path = tempfile::TempPath::try_from_path(shared::file::path_of(&name).unwrap()).unwrap();
    for len in [0, 100, shared::layout::SharedMemory::size(1)] {
        std::fs::write(&path, vec![1; len]).unwrap();
        assert_says(Board::attach(&name).unwrap_err(), &["is not a board"]);
        assert_says(
            Board::create_named(&name, 1).unwrap_err(),
            &["is not a board"],
        );
        assert_eq!(std::fs::read(&path).unwrap().len(), len);
    }
}

#[test]
fn with_no_board_every_call_does_nothing() {
    let board = Board::default();
    let worker = board.register();
    worker.start_job(1);
    worker.set_phase(board.phase("ours").unwrap());
    worker.tick();
    assert!(lock(&worker).unwrap().release());
    worker.clear();
    worker.leave();
    board.publish_device(0, 1, b"x").unwrap();
    board.reset();
    assert_eq!((board.is_open(), board.device(0)), (false, None));
    assert_eq!(worker.registration(), Registration::NoBoard);
    assert_eq!(Watchdog::new(&board).check(), []);
}

#[test]
fn each_thread_has_one_slot_until_it_ends() {
    let board = Board::create(3).unwrap();
    assert_eq!(board.register().registration(), Registration::Slot(0));
    let again = Board::attach(board.name()).unwrap().register();
    assert_eq!(again.registration(), Registration::Slot(0));
    let theirs = board.clone();
    let other = std::thread::spawn(move || theirs.register().registration());
    assert_eq!(other.join().unwrap(), Registration::Slot(1));
    assert_eq!(board.peek().len(), 1);
    again.leave();
    assert_eq!(
        (again.registration(), board.peek().len()),
        (Registration::Ended, 0)
    );
}

#[test]
fn phases_have_stable_numbers_and_shared_names() {
    let board = Board::create(1).unwrap();
    let names = [
        "running",
        "querying cache",
        "compiling",
        "capturing",
        "committing",
        "restoring",
    ];
    let phases = names.map(|name| board.phase(name).unwrap());
    assert_eq!(phases.map(Phase::number), [1, 2, 3, 4, 5, 6]);
    use Phase as P;
    assert_eq!(
        phases,
        [
            P::RUNNING,
            P::QUERYING_CACHE,
            P::COMPILING,
            P::CAPTURING,
            P::COMMITTING,
            P::RESTORING
        ]
    );

    let hessian = board.phase("Hessian ∇²").unwrap();
    assert_eq!(
        Board::attach(board.name())
            .unwrap()
            .phase("Hessian ∇²")
            .unwrap(),
        hessian
    );
    let worker = board.register();
    worker.start_job(1);
    worker.set_phase(hessian);
    worker.tick();
    let seen = || {
        board
            .peek()
            .into_iter()
            .map(|r| (r.job, r.phase, r.progress))
            .next()
            .unwrap()
    };
    assert_eq!(seen(), (Some(1), Some("Hessian ∇²".into()), Some(1)));
    worker.start_job(0);
    assert_eq!(seen(), (Some(0), Some("running".into()), Some(0)));
    worker.clear();
    assert_eq!(seen(), (None, None, None));

    assert_says(
        board.phase(&"x".repeat(65)).unwrap_err(),
        &["1 to 64 bytes"],
    );
    let refusal = (0..)
        .find_map(|n| board.phase(&n.to_string()).err().map(|e| (n, e)))
        .unwrap();
    assert_eq!(refusal.0, 127);
    assert_says(refusal.1, &["no room"]);
}

#[test]
fn only_the_blocked_worker_is_flagged_and_only_once() {
    let board = Board::create(3).unwrap();
    let [idle, slow, blocked] = [(); 3].map(|()| board.join());
    idle.start_job(0);
    idle.clear();
    slow.start_job(1);
    blocked.start_job(2);
    blocked.set_phase(Phase::COMPILING);
    let flagged = Arc::new(Mutex::new(Vec::new()));
    let record = flagged.clone();
    let watchdog = patient(&board).on_trouble(move |r| record.lock().unwrap().push(r.job));
    let health = |seconds| Vec::from_iter(check_in(&watchdog, seconds).iter().map(|r| r.health));
    assert_eq!(health(0), [Health::Idle, Health::Working, Health::Working]);

    change(&slow, |record| record.advanced += 90_000);
    let (seen, warned) = warnings(|| [health(100), health(101)]);
    assert_eq!(seen, [[Health::Idle, Health::Slow, Health::Stalled]; 2]);
    assert_eq!(
        (warned.len(), &flagged.lock().unwrap()[..]),
        (1, &[Some(2)][..])
    );
    assert_says(
        &warned[0],
        &[
            &format!("pid {}", std::process::id()),
            "stalled",
            "job 2",
            "compiling",
        ],
    );
}

#[test]
fn full_board_says_so_and_reports_that_job_by_duration_alone() {
    let board = Board::create(1).unwrap();
    let (first, second) = (board.join(), board.join());
    assert_eq!(second.registration(), Registration::Full);
    first.start_job(1);
    second.start_job(9);
    second.start_job(2);
    second.set_phase(Phase::COMPILING);
    let reports = check_in(&patient(&board), 100);
    let seen: Vec<_> = reports
        .iter()
        .map(|r| (r.job, r.health, r.phase.as_deref(), r.pid.is_some()))
        .collect();
    assert_eq!(
        seen,
        [
            (Some(1), Health::Stalled, Some("running"), true),
            (Some(2), Health::Slow, None, false)
        ]
    );
    assert!(reports[1].job_s.unwrap() >= 100.0);
    assert_says(
        second.lock_device(0, MINUTE).unwrap_err(),
        &["the board is full"],
    );
    second.clear();
    assert_eq!(board.peek().len(), 1);
}

#[test]
fn worker_of_an_old_generation_cannot_write_or_register() {
    let board = Board::create(1).unwrap();
    let old_handle = Board::attach(board.name()).unwrap();
    let old = old_handle.register();
    let held = lock(&old).unwrap();
    board.reset();
    for handle in [Board::attach(&old_handle.address()).unwrap(), old_handle] {
        assert_eq!(handle.register().registration(), Registration::Ended);
    }
    let new = board.register();
    new.start_job(2);
    old.start_job(1);
    old.clear();
    old.leave();
    assert_eq!(
        (new.registration(), board.peek()[0].job),
        (Registration::Slot(0), Some(2))
    );
    assert!(!held.release() && lock(&new).unwrap().was_taken_over());
}

#[test]
fn reused_pid_fools_nobody_and_changes_of_membership_are_told() {
    let board = Board::create(2).unwrap();
    let changes = Arc::new(Mutex::new(Vec::new()));
    let record = changes.clone();
    let slots = |live: &[Report]| Vec::from_iter(live.iter().filter_map(|r| r.slot));
    let watchdog = patient(&board).on_change(move |live| record.lock().unwrap().push(slots(live)));
    let first = board.join();
    watchdog.check();
    watchdog.check();

    let mut namesake = Member::current();
    namesake.started += 1;
    board.memory().unwrap().all_slots()[1]
        .claim(1, namesake, 1, now_ms())
        .unwrap();
    assert_eq!(watchdog.check()[1].health, Health::Dead);
    let _second = board.join();
    watchdog.check();
    drop(first);
    watchdog.check();
    assert_eq!(*changes.lock().unwrap(), [vec![0], vec![0, 1], vec![1]]);
}

#[test]
fn silence_is_death_unless_the_watchdog_was_paused_too() {
    let board = Board::create(1).unwrap();
    let slot = &board.memory().unwrap().all_slots()[0];
    let ticket = slot.claim(0, Member::current(), 1, 1000).unwrap();
    let watchdog = Watchdog::new(&board);
    let health = |now, sleep: &dyn Fn(Duration)| watchdog.check_with(&|| now, sleep)[0].health;
    assert_eq!(health(11_000, &|_| {}), Health::Idle);
    assert_eq!(
        health(50_000, &|_| assert!(slot.beat(ticket, 50_100))),
        Health::Idle
    );
    assert_eq!(health(60_101, &|_| {}), Health::Dead);
    assert!(!slot.beat(ticket, 60_200));
}

#[test]
fn slot_that_disagrees_with_the_record_is_logged_and_freed() {
    for word in 0..2 {
        let board = Board::create(1).unwrap();
        let (worker, watchdog) = (board.register(), patient(&board));
        watchdog.check();
        worker.seat().unwrap().place().0.member[word].fetch_add(1, Ordering::Relaxed);
        let (reports, warned) = warnings(|| watchdog.check());
        assert_eq!(
            (reports, worker.registration()),
            (vec![], Registration::Ended)
        );
        assert_says(&warned[0], &["slot 0", "is freed"]);
        assert_eq!(board.register().registration(), Registration::Slot(0));
    }
}

#[test]
fn writer_that_is_paused_halfway_holds_up_no_reader_and_shares_with_no_one() {
    let board = Board::create(1).unwrap();
    let worker = board.join();
    worker.start_job(1);
    change(&worker, |record| {
        record.job = Some(2);
        assert_eq!(board.peek()[0].job, Some(1));
        board.reset();
        patient(&board).check();
        assert_eq!(board.join().registration(), Registration::Full);
    });
    let next = board.join();
    assert_eq!(
        (next.registration(), board.peek()[0].job),
        (Registration::Slot(0), None)
    );
}

#[test]
fn slot_of_a_writer_that_died_halfway_comes_back() {
    let board = Board::create(1).unwrap();
    let slot = &board.memory().unwrap().all_slots()[0];
    let mut gone = Member::current();
    gone.started += 1;
    let ticket = slot.claim(0, gone, 1, now_ms()).unwrap();
    let dying = || slot.update(ticket, |_| std::panic::resume_unwind(Box::new(())));
    std::panic::catch_unwind(dying).unwrap_err();
    assert_eq!(patient(&board).check()[0].health, Health::Dead);
    assert_eq!(board.join().registration(), Registration::Slot(0));
}

#[test]
fn readers_never_see_a_torn_slot() {
    let board = Board::create(1).unwrap();
    let (worker, done) = (board.join(), AtomicBool::new(false));
    let of = |n: u64| Record {
        job: Some(n),
        phase: n as u16,
        job_began: n,
        phase_began: n,
        progress: n,
        advanced: n,
    };
    change(&worker, |record| *record = of(0));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    change(&worker, |record| *record = of(record.progress + 1));
                }
            });
        }
        let slot = worker.seat().unwrap().place().0;
        let mut seen = std::iter::repeat_with(|| slot.view(0).unwrap().record)
            .take_while(|r| r.progress < 500_000);
        let torn = seen.find(|record| *record != of(record.progress));
        done.store(true, Ordering::Relaxed);
        assert_eq!(torn, None);
    });
}

#[test]
fn device_goes_to_whoever_asked_first() {
    let board = Board::create(2).unwrap();
    let (first, second) = (board.join(), board.join());
    let held = lock(&first).unwrap();
    assert_says(first.lock_device(0, MINUTE).unwrap_err(), &["already"]);
    assert_says(
        first.lock_device(32, MINUTE).unwrap_err(),
        &["devices 0 to 31"],
    );
    assert!(second.lock_device(1, Duration::ZERO).unwrap().is_some());
    assert!(lock(&second).is_none());
    // However long this thread takes, the second has only just looked.
    let look =
        || second.seat().unwrap().place().0.waiting[2].store(now_ms() + 190, Ordering::Relaxed);
    assert!(held.release());
    look();
    assert!(lock(&first).is_none());
    look();
    assert!(
        !second
            .lock_device(0, MINUTE)
            .unwrap()
            .unwrap()
            .was_taken_over()
    );
}

#[test]
fn published_device_is_read_through_another_handle() {
    let board = Board::create(1).unwrap();
    let other = Board::attach(board.name()).unwrap();
    assert_eq!(other.device(3), None);
    for handle in [vec![7; 256], vec![0; 64], vec![]] {
        board.publish_device(3, 1 << 40, &handle).unwrap();
        assert_eq!(
            other.device(3),
            Some(SharedDevice {
                size: 1 << 40,
                handle
            })
        );
    }
    assert_says(
        board.publish_device(3, 0, &[0; 257]).unwrap_err(),
        &["256 bytes"],
    );
}

#[test]
fn loop_of_a_run_keeps_its_slot_through_a_reset_and_a_silence() {
    let board = Board::create(1).unwrap();
    let own = board.reside();
    board.reset();
    own.start_job(3);
    assert_eq!(check_in(&Watchdog::new(&board), 100)[0].job, Some(3));
    assert_eq!(own.registration(), Registration::Slot(0));
    board.close();
    assert_eq!(own.registration(), Registration::Ended);
}
