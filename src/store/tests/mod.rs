//! The store's guarantees, on the simulated disk.

mod collection;
mod damage;
mod failures;
mod foreign;
mod format;
mod lease;
mod shared;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::read::classify::inspect;
use super::*;
use crate::limits::SMALL_BYTES;
use crate::sys::sim::{Fault, Locks, Loss, Machine, Op, SimProcess};
use crate::test_support::{assert_says, noise, warnings};
use crate::{Error, Result};

const ROOT: &str = "/data/run";
const KEEP_TWO: Retention = Retention {
    keep_last: 2,
    keep_every: None,
};

/// Opens the root, and goes on from its newest whole generation.
fn resume_keeping(process: &SimProcess, retention: Retention) -> Result<(Writer, Option<Found>)> {
    let leased = LeasedRoot::open(ROOT.as_ref(), process.env())?;
    let (listing, mut verifier) = (leased.found.clone(), leased.verifier());
    let found = first_whole(&listing.generations, |listed| {
        split_damage(load(&mut verifier, listed, &mut |_, _| Ok(())))
    });
    let (loaded, passed_over) = leased.explain(found)?;
    if loaded.is_none() {
        leased.explain(refuse_damage(&leased.root, &passed_over))?;
    }
    let head = loaded.as_ref().map(|loaded| loaded.generation.clone());
    let run = RunSettings {
        job: "the job".into(),
        attempt: leased.workspace().token().into(),
        retention,
    };
    let found = loaded.map(|loaded| Found {
        loaded,
        passed_over,
    });
    Ok((Writer::begin(leased, listing, head, run)?, found))
}

fn open_keeping(process: &SimProcess, retention: Retention) -> Result<(Writer, u64)> {
    let (writer, found) = resume_keeping(process, retention)?;
    Ok((
        writer,
        found.map_or(0, |found| found.loaded.generation.manifest.cursor),
    ))
}

/// Opens and resumes the root, and says at which cursor.
fn open(process: &SimProcess) -> Result<(Writer, u64)> {
    open_keeping(process, KEEP_TWO)
}

fn bare_draft(cursor: u64) -> Draft {
    Draft {
        log: Vec::new(),
        reused: 0,
        format: Format::default(),
        cursor,
        notes: serde_json::Value::Null,
        body: format!("state {cursor}").into(),
        parts: Vec::new(),
        changes: Changes::default(),
        check_carried: false,
    }
}

/// A draft that puts these artifacts.
fn draft_of(cursor: u64, artifacts: &[(&str, &[u8])]) -> Draft {
    let mut draft = bare_draft(cursor);
    for (name, bytes) in artifacts {
        draft
            .changes
            .put(name, Source::Borrowed(bytes.to_vec().into()), cursor - 1);
    }
    draft
}

fn large(seed: u64) -> Vec<u8> {
    noise(seed, SMALL_BYTES)
}

/// The artifacts that the usual run puts at a cursor: two that are packed, and a large one that
/// replaces the last.
fn puts(cursor: u64) -> [(String, Vec<u8>); 3] {
    [
        (format!("a{cursor}"), noise(cursor, 100)),
        (format!("b{cursor}"), noise(cursor + 1000, 50)),
        ("latest".into(), large(cursor + 2000)),
    ]
}

fn draft(cursor: u64) -> Draft {
    let puts = puts(cursor);
    let mut draft = draft_of(cursor, &puts.each_ref().map(|(n, b)| (&**n, &**b)));
    draft
        .parts
        .push(Source::Borrowed(noise(cursor + 3000, 300).into()));
    draft
}

/// Commits the usual run up to `cursor`, in a process that then closes the root.
fn run_to(machine: &Machine, cursor: u64) {
    let (mut writer, start) = open(&machine.process()).unwrap();
    for cursor in start + 1..=cursor {
        writer.commit(&draft(cursor)).unwrap();
    }
}

fn machine_at(cursor: u64) -> Machine {
    let machine = Machine::new(Locks::Local);
    run_to(&machine, cursor);
    machine
}

fn root(machine: &Machine) -> Root {
    Root::new(ROOT.as_ref(), machine.process().env()).unwrap()
}

fn artifacts(machine: &Machine, table: &Table) -> BTreeMap<String, Vec<u8>> {
    let reader = ArtifactReader::new(&root(machine));
    let read = |entry: &Entry| reader.read(entry.at).unwrap().to_vec();
    table
        .iter()
        .map(|(name, entry)| (name.to_string(), read(entry)))
        .collect()
}

/// The cursor that a reader finds. It must need no fallback, and hold the usual run's bytes.
#[track_caller]
fn whole_cursor(machine: &Machine) -> u64 {
    let Some(Found {
        loaded: whole,
        passed_over,
    }) = load_newest(&root(machine)).unwrap()
    else {
        return 0;
    };
    assert!(passed_over.is_empty(), "{passed_over:?}");
    let cursor = whole.generation.manifest.cursor;
    assert_eq!(
        whole.continuation.body(),
        format!("state {cursor}").as_bytes()
    );
    assert_eq!(*whole.parts[0], noise(cursor + 3000, 300));
    let expected: BTreeMap<_, _> = (1..=cursor).flat_map(puts).collect();
    assert!(artifacts(machine, &whole.generation.table) == expected);
    cursor
}

fn listed(machine: &Machine) -> Vec<u64> {
    let current = inspect(&root(machine)).unwrap().unwrap();
    current
        .generations
        .iter()
        .map(|listed| listed.cursor)
        .collect()
}

fn generation(machine: &Machine, cursor: u64) -> Generation {
    History::open(root(machine))
        .unwrap()
        .outline(cursor)
        .unwrap()
}

fn in_root(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}

fn object_path(digest: Digest) -> PathBuf {
    in_root(&object_name(digest))
}

/// Asserts that `objects/` holds what the listed generations reach, whole, and nothing else.
#[track_caller]
fn assert_exactly_reachable(machine: &Machine) {
    let generations = listed(machine)
        .into_iter()
        .map(|cursor| generation(machine, cursor));
    let reached = generations.flat_map(|g| g.reach().collect::<Vec<_>>());
    let reached: BTreeSet<_> = reached.map(|object| object_path(object.digest)).collect();
    let files = machine.files(in_root("objects"));
    assert_eq!(files.keys().cloned().collect::<BTreeSet<_>>(), reached);
    assert!(
        files
            .iter()
            .all(|(path, bytes)| *path == object_path(Digest::of(bytes)))
    );
}

/// The objects and `CURRENT`: what a refusal must leave alone.
fn stored(machine: &Machine) -> BTreeMap<PathBuf, Vec<u8>> {
    machine.stored(ROOT)
}

/// The error of a call whose success cannot be printed.
#[track_caller]
fn refusal<T>(result: Result<T>) -> Error {
    result.err().expect("the call succeeded")
}
