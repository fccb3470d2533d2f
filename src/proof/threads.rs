//! The crash search with the real threads: the background commit, the object writers, the hashers
//! and the thread that unlinks. A seed decides the job and the order of all their file calls.
//!
//! Each seed runs in a process of its own, as the scheduler requires. To run one again:
//!
//! ```text
//! STEPKEEP_PROOF_SEED=17 cargo test -p stepkeep --lib one_seed -- --ignored
//! ```

use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::process::Command;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::explorer::Explorer;
use super::failing_calls::fail_seeded_calls;
use super::scenarios::{NO_OMISSION, Omission, Scenario, busy, copied, eventful};
use super::script::Script;
use super::signature::Signature;
use super::{Outcome, report, states_wanted};
use crate::Digest;
use crate::sys::sim::{Op, Turn, run_scheduled};
use crate::test_support::assert_says;

const LOOP: &str = "loop";
const COMMIT: &str = "stepkeep-commit";
const WRITER: &str = "stepkeep-write";
const HASHER: &str = "stepkeep-hash";
const UNLINKER: &str = "stepkeep-unlink";

const CASE: &str = "STEPKEEP_PROOF_CASE";
/// Begins the line on which a child process reports.
const FINDINGS: &str = "findings: ";

/// Syncs to leave out, each only where a thread makes it that the search on one thread lacks.
const MUTATIONS: [(Scenario, Omission, &str); 4] = [
    (
        busy,
        |c, _| c.op == Op::Sync && is_on(WRITER),
        "is listed, but",
    ),
    (
        busy,
        |c, _| c.is(Op::SyncDir, "objects") && is_on(COMMIT),
        "is listed, but",
    ),
    (
        busy,
        |c, _| c.is(Op::Sync, "CURRENT") && is_on(COMMIT),
        "is refused",
    ),
    (
        copied,
        |c, _| c.op == Op::Sync && is_on(HASHER),
        "is listed, but",
    ),
];

fn is_on(thread: &str) -> bool {
    std::thread::current().name() == Some(thread)
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Case {
    script: u64,
    schedule: u64,
    /// A position in [`MUTATIONS`].
    mutation: Option<usize>,
    /// Whether commits borrow the state, and resumes verify lazily.
    borrows: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Findings {
    outcome: Outcome,
    /// The digest of all file calls in their order, with the names of their threads.
    order: String,
    /// What a new hash map makes of a key. If that varied, so could the order.
    hashed: u64,
    calls: usize,
    /// How many calls were made while another thread stood before one.
    contested: usize,
    /// The thread of each such call, and one that it overtook.
    overlaps: BTreeSet<(String, String)>,
    /// The most object writers that were at a file call at once.
    writers: usize,
    points: usize,
    states: BTreeSet<Signature>,
}

impl Case {
    fn new(seed: u64) -> Self {
        Self {
            script: seed,
            schedule: seed,
            mutation: None,
            borrows: false,
        }
    }

    fn run_here(self) -> Findings {
        let explorer = Explorer::new(self.schedule, 1);
        let script = match self.borrows {
            true => Script::borrowing(self.script).verifying_lazily(),
            false => Script::for_threads(self.script),
        };
        let fails_calls = self.script % 8 >= 6;
        let mut hashed = 0;
        let (outcome, turns) = run_scheduled(self.schedule, LOOP, || {
            hashed = RandomState::new().hash_one(0);
            if let Some((scenario, omit, _)) = self.mutation.map(|position| MUTATIONS[position]) {
                return scenario(&Arc::new(script), &explorer, omit);
            }
            match self.script % 8 {
                _ if fails_calls => fail_seeded_calls(&Arc::new(script), &explorer),
                0..=2 => busy(&Arc::new(script), &explorer, NO_OMISSION),
                3 | 4 => busy(
                    &Arc::new(script.committing_every(2)),
                    &explorer,
                    NO_OMISSION,
                ),
                _ => eventful(&Arc::new(script), &explorer, NO_OMISSION),
            }
        });
        // A failed commit leaves a gap in the generations, which a recovery's check would refuse.
        let outcome = match fails_calls {
            true => outcome,
            false => outcome.and_then(|()| explorer.finish_all()),
        };
        let overlaps = turns.iter().flat_map(|turn| {
            (turn.overtaken.iter()).map(|other| (turn.thread.clone(), other.clone()))
        });
        let writers = |turn: &Turn| {
            let threads = turn.overtaken.iter().chain([&turn.thread]);
            threads.filter(|name| *name == WRITER).count()
        };
        let order: Vec<_> = turns.iter().map(|t| (&t.thread, &t.call)).collect();
        Findings {
            outcome,
            order: Digest::of(format!("{order:?}").as_bytes()).to_string(),
            hashed,
            calls: turns.len(),
            contested: turns.iter().filter(|t| !t.overtaken.is_empty()).count(),
            overlaps: overlaps.collect(),
            writers: turns.iter().map(writers).max().unwrap_or(0),
            points: explorer.points(),
            states: explorer.states().into_iter().collect(),
        }
    }

    fn run_in_child(self) -> Findings {
        let output = Command::new(std::env::current_exe().unwrap())
            .args([
                "--exact",
                "proof::threads::one_seed",
                "--ignored",
                "--nocapture",
            ])
            .env(CASE, serde_json::to_string(&self).unwrap())
            .output()
            .unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let line = out.lines().find_map(|line| line.split_once(FINDINGS));
        let (_, findings) = line.unwrap_or_else(|| panic!("{self:?}: {}: {err}", output.status));
        serde_json::from_str(findings).unwrap()
    }

    /// Runs a case that must keep every promise.
    fn check(self) -> Findings {
        let findings = self.run_in_child();
        assert_eq!(findings.outcome, Ok(()), "{self:?}");
        findings
    }
}

#[test]
#[ignore = "the other tests start it, in a process of its own"]
fn one_seed() {
    let seed = std::env::var("STEPKEEP_PROOF_SEED").map_or(0, |seed| seed.parse().unwrap());
    let case = std::env::var(CASE).map_or(Case::new(seed), |c| serde_json::from_str(&c).unwrap());
    let findings = case.run_here();
    println!("{FINDINGS}{}", serde_json::to_string(&findings).unwrap());
    assert_eq!(findings.outcome, Ok(()));
}

#[test]
fn power_cut_at_any_call_of_any_thread_loses_nothing() {
    let seeds = 24 + states_wanted() as u64 / 2000;
    let all: Vec<_> = (0..seeds).map(|seed| Case::new(seed).check()).collect();
    let sum = |figure: fn(&Findings) -> usize| all.iter().map(figure).sum::<usize>();
    let states: HashSet<_> = all.iter().flat_map(|findings| &findings.states).collect();
    report(format_args!(
        "{seeds} schedules of real threads: {} distinct crash states from {} crash points; \
         {} of {} file calls overtook another thread's",
        states.len(),
        sum(|findings| findings.points),
        sum(|findings| findings.contested),
        sum(|findings| findings.calls),
    ));

    let overlaps: HashSet<_> = all.iter().flat_map(|findings| &findings.overlaps).collect();
    for (one, other) in [
        (LOOP, COMMIT),
        (LOOP, WRITER),
        (LOOP, UNLINKER),
        (COMMIT, UNLINKER),
        (HASHER, HASHER),
    ] {
        for (first, second) in [(one, other), (other, one)] {
            let pair = (first.into(), second.into());
            assert!(overlaps.contains(&pair), "{first} never overtook {second}");
        }
    }
    assert_eq!(all.iter().map(|findings| findings.writers).max(), Some(4));
}

#[test]
fn power_cut_loses_nothing_under_a_borrowed_commit_or_a_late_check() {
    // These are a busy run, one of four writers, and one whose calls fail.
    let seeds = (0..states_wanted() as u64 / 80_000 + 1).flat_map(|n| [0, 5, 6].map(|s| 8 * n + s));
    let check = |seed| {
        let borrows = true;
        Case {
            borrows,
            ..Case::new(seed)
        }
        .check()
    };
    let all: Vec<_> = seeds.map(check).collect();
    let states: HashSet<_> = all.iter().flat_map(|findings| &findings.states).collect();
    report(format_args!(
        "{} schedules that borrow and resume lazily: {} distinct crash states",
        all.len(),
        states.len()
    ));
}

#[test]
fn schedule_repeats_exactly_and_another_seed_gives_the_same_job_another() {
    let orders = (0..4).map(|schedule| {
        let case = Case {
            schedule,
            ..Case::new(0)
        };
        let findings = case.check();
        assert_eq!(findings, case.check());
        findings.order
    });
    assert_eq!(HashSet::<_>::from_iter(orders).len(), 4);
}

#[test]
fn leaving_out_the_syncs_of_any_thread_loses_a_commit_and_does_so_again() {
    for (position, (.., symptom)) in MUTATIONS.into_iter().enumerate() {
        let case = Case {
            mutation: Some(position),
            ..Case::new(0)
        };
        let findings = case.run_in_child();
        assert_eq!(findings, case.run_in_child());
        let violation = findings.outcome.expect_err(&format!("{case:?}"));
        assert_says(violation, &["cut ", symptom]);
    }
}
