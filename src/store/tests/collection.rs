//! Retention, collection, and what a commit costs.

use std::sync::mpsc;

use super::*;
use crate::sys::sync::lock;

#[test]
fn retention_follows_current_alone() {
    let machine = Machine::new(Locks::Local);
    for cursor in 1..=12 {
        // The simulated disk has no mtimes at all, and the clock runs backwards.
        machine.set_wall_ms(1_000_000 - cursor * 1000);
        let retention = Retention {
            keep_last: 3,
            keep_every: Some(4),
        };
        let (mut writer, _) = open_keeping(&machine.process(), retention).unwrap();
        writer.commit(&draft(cursor)).unwrap();
        assert_eq!(whole_cursor(&machine), cursor);
        assert_exactly_reachable(&machine);
    }
    assert_eq!(listed(&machine), [12, 11, 10, 8, 4]);
}

#[test]
fn commit_after_a_rewind_is_the_head_and_is_kept() {
    let machine = Machine::new(Locks::Local);
    let (mut writer, _) = open_keeping(
        &machine.process(),
        Retention {
            keep_last: 9,
            ..KEEP_TWO
        },
    )
    .unwrap();
    (1..=7).for_each(|cursor| drop(writer.commit(&draft(cursor)).unwrap()));
    drop(writer);
    let mut current = inspect(&root(&machine)).unwrap().unwrap();
    current.generations.retain(|listed| listed.cursor <= 3);
    current.timeline += 1;
    machine.put_file(in_root("CURRENT"), &current.encode().unwrap());

    run_to(&machine, 4);
    assert_eq!((whole_cursor(&machine), listed(&machine)), (4, vec![4, 3]));
    assert_eq!(inspect(&root(&machine)).unwrap().unwrap().timeline, 1);
    assert_exactly_reachable(&machine);
}

#[test]
fn object_that_returns_while_it_is_being_collected_is_whole() {
    let machine = Machine::new(Locks::Local);
    let process = machine.process().with_threads();
    let (mut writer, _) = open(&process).unwrap();
    // Unlinking is held back until the fourth commit has put X in place again.
    let (x_is_back, held) = mpsc::sync_channel::<()>(0);
    let (x_is_back, held) = (
        std::sync::Mutex::new(Some(x_is_back)),
        std::sync::Mutex::new(held),
    );
    let mut commit = |cursor, seed| {
        writer
            .commit(&draft_of(cursor, &[("slot", &large(seed))]))
            .unwrap()
    };
    commit(1, 10);
    commit(2, 11);
    let (watched, x) = (machine.clone(), object_path(Digest::of(&large(10))));
    process.on_any_thread(move |call| {
        if call.is(Op::RemoveFile, "retired") {
            let _ = lock(&held).recv();
        } else if call.op == Op::SyncDir && listed(&watched)[0] == 4 {
            assert_eq!(watched.files(&x).len(), 1);
            lock(&x_is_back).take();
        }
        Fault::None
    });
    commit(3, 12);
    assert!(
        machine
            .files(object_path(Digest::of(&large(10))))
            .is_empty()
    );
    let table = commit(4, 10).table;
    drop(writer);
    assert!(artifacts(&machine, &table)["slot"] == large(10));
    assert_exactly_reachable(&machine);
}

#[test]
fn failed_retirement_is_a_warning_and_is_tried_again() {
    let machine = machine_at(2);
    let process = machine.process();
    let (mut writer, _) = open(&process).unwrap();
    process.fail_once(Fault::Fail(libc::EIO), |call| {
        call.is(Op::Rename, "retired")
    });
    let (_, warnings) = warnings(|| writer.commit(&draft(3)).unwrap());
    assert_says(&warnings[0], &["cannot retire", "tried again"]);
    writer.commit(&draft(4)).unwrap();
    assert_exactly_reachable(&machine);
}

#[test]
fn commit_reads_nothing_and_writes_new_bytes_once() {
    let machine = machine_at(2);
    let process = machine.process();
    let (mut writer, _) = open(&process).unwrap();
    let calls = process.record();
    let (new, known) = (large(1), large(2002));
    let small: Vec<_> = (0..100)
        .map(|i| (i.to_string(), noise(i + 500, 1000)))
        .collect();
    let mut puts = vec![("new", &*new), ("twin", &new), ("known", &known)];
    puts.extend(small.iter().map(|(name, bytes)| (&**name, &**bytes)));
    let receipt = writer.commit(&draft_of(3, &puts)).unwrap();

    let calls = lock(&calls);
    let count = |op| calls.iter().filter(|call| call.op == op).count();
    // The large object, the pack, the continuation, the index, the manifest and `CURRENT`.
    assert_eq!(
        [Op::Open, Op::Read, Op::Sync, Op::SyncDir].map(count),
        [0, 0, 6, 2]
    );
    let written: usize = calls.iter().map(|call| call.len).sum();
    let fresh = new.len() + 100_000;
    assert!((fresh..fresh + 8000).contains(&written), "{written}");
    assert!((fresh..written).contains(&(receipt.written as usize)));
    assert!((known.len()..known.len() + 1000).contains(&(receipt.reused as usize)));
}

#[test]
fn late_commits_cost_what_early_ones_did() {
    let machine = Machine::new(Locks::Local);
    let process = machine.process();
    let (mut writer, _) = open(&process).unwrap();
    let calls = process.record();
    let mut costs = Vec::new();
    for cursor in 1..=256 {
        let name = cursor.to_string();
        writer
            .commit(&draft_of(cursor, &[(&name, &noise(cursor, 10_000))]))
            .unwrap();
        let calls = std::mem::take(&mut *lock(&calls));
        costs.push((
            calls.len(),
            calls.iter().map(|call| call.len).sum::<usize>(),
        ));
        assert!(generation(&machine, cursor).levels.len() <= cursor.ilog2() as usize + 1);
    }
    let total = |costs: &[(usize, usize)]| costs.iter().fold((0, 0), |a, c| (a.0 + c.0, a.1 + c.1));
    let (early, late) = (total(&costs[..64]), total(&costs[192..]));
    assert!(
        late.0 * 10 < early.0 * 11 && late.1 * 10 < early.1 * 11,
        "{early:?} {late:?}"
    );
}

/// Random puts, removals, complete maps, restarts and retention, against a plain model.
#[test]
fn random_histories_keep_exactly_what_the_retained_generations_need() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let machine = Machine::new(Locks::Local);
        let retention = Retention {
            keep_last: rng.usize(2..5),
            keep_every: rng.bool().then(|| rng.u64(1..7)),
        };
        let (mut writer, mut cursor) = (None, 0);
        let (mut model, mut history) = (BTreeMap::new(), BTreeMap::new());
        for _ in 0..25 {
            if rng.u8(..6) == 0 {
                writer = None;
            }
            let writer = writer
                .get_or_insert_with(|| open_keeping(&machine.process(), retention).unwrap().0);
            cursor += rng.u64(1..3);
            let mut draft = bare_draft(cursor);
            if rng.u8(..8) == 0 {
                draft.changes.start_over();
                model.clear();
            }
            for _ in 0..rng.usize(..4) {
                let (name, bytes) = (rng.u8(..6).to_string(), noise(rng.u64(..4), rng.usize(..3)));
                if rng.u8(..3) == 0 {
                    draft.changes.remove(&name);
                    model.remove(&name);
                } else {
                    draft
                        .changes
                        .put(&name, Source::Borrowed(bytes.clone().into()), cursor);
                    model.insert(name, bytes);
                }
            }
            writer.commit(&draft).unwrap();
            history.insert(cursor, model.clone());

            let pinned = |cursor: u64| {
                retention
                    .keep_every
                    .is_some_and(|n| cursor.is_multiple_of(n))
            };
            let kept = history.keys().rev().enumerate();
            let kept =
                kept.filter(|(newer, cursor)| *newer < retention.keep_last || pinned(**cursor));
            assert_eq!(
                listed(&machine),
                kept.map(|(_, c)| *c).collect::<Vec<_>>(),
                "seed {seed}"
            );
            assert_exactly_reachable(&machine);
            assert_eq!(
                artifacts(&machine, &generation(&machine, cursor).table),
                model,
                "seed {seed}"
            );
        }
        for cursor in listed(&machine) {
            assert_eq!(
                artifacts(&machine, &generation(&machine, cursor).table),
                history[&cursor]
            );
        }
    }
}

#[test]
fn old_scratch_goes_only_once_its_process_has() {
    let machine = Machine::new(Locks::Local);
    let attempt = || {
        let process = machine.process();
        let (writer, _) = open(&process).unwrap();
        let reader = ArtifactReader::for_run(writer.workspace(), process.env().disk);
        reader.remove_old_scratch(Strangers::Remove);
        let file = reader.scratch().unwrap().join("deep/offload.bin");
        machine.put_file(&file, b"kept");
        (process, file)
    };
    let (first, file) = attempt();
    machine.put_file(in_root("scratch/notes/mine.txt"), b"foreign");
    attempt();
    assert_eq!(machine.files(&file).len(), 1);
    first.kill();
    attempt();
    assert!(machine.files(&file).is_empty());
    assert_eq!(machine.files(in_root("scratch/notes")).len(), 1);
}

#[test]
fn journal_is_bounded_and_drops_a_torn_line() {
    let machine = machine_at(1);
    let path = in_root("journal.jsonl");
    machine.put_file(&path, br#"{"event":"checkpoint_prep"#);
    let (writer, _) = open(&machine.process()).unwrap();
    let journal = Journal::new(writer.workspace().clone());
    let cursors = || {
        let bytes = machine.files(&path).remove(&path).unwrap();
        assert!(bytes.len() as u64 <= journal::MAX_BYTES);
        let lines = serde_json::Deserializer::from_slice(&bytes).into_iter::<serde_json::Value>();
        lines
            .map(|line| line.unwrap()["cursor"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    for cursor in 0..50 {
        journal.record(&crate::events::Event::new(
            "checkpoint_x",
            cursor,
            "m".repeat(100_000),
        ));
        assert!(cursor > 0 || cursors() == [0]);
    }
    let kept = cursors();
    assert!(kept[0] > 0 && kept == (kept[0]..50).collect::<Vec<_>>());
}
