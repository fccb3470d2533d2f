//! A seeded job, and what each of its generations must hold.
//!
//! Contents come from a small fixed stock. So objects are reused, and return after they were
//! collected, and a seed changes the history of a root but never merely its bytes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::ROOT;
use crate::limits::SMALL_BYTES;
use crate::sys::sim::{Direct, Locks, Loss, Machine};
use crate::test_support::noise;
use crate::{Config, Interval, Plan, SnapshotMode, Tensor, Value, Verify};

pub(super) const STEPS: usize = 6;
pub(super) const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const STOCK: usize = 7;

/// How an artifact is handed over.
#[derive(Clone, Copy)]
pub(super) enum Given {
    Bytes,
    File,
    FrozenFile,
    /// As the handle of a stored artifact with these bytes, if there is one.
    Handle,
}

/// A name, and the content from the stock that it gets. `None` removes it.
pub(super) type Edit = (&'static str, Option<(usize, Given)>);

pub(super) struct Script {
    pub(super) seed: u64,
    pub(super) plan: Plan,
    pub(super) locks: Locks,
    /// What each step does to the artifacts.
    pub(super) edits: Vec<Vec<Edit>>,
    pub(super) stock: Vec<Bytes>,
    /// The state and the artifacts at each cursor.
    pub(super) expected: Vec<(Value, BTreeMap<&'static str, Bytes>)>,
    /// Whether its writers have real threads. Those that recover from a power cut never do.
    pub(super) threads: bool,
    /// Whether artifacts are given by `hand_over`, and not by `capture`.
    pub(super) hands_over: bool,
    /// Whether commits borrow the state, which the job then changes at random.
    pub(super) borrows: bool,
    verify: Verify,
    /// The steps from one commit to the next.
    interval: usize,
    keep_last: usize,
    keep_every: usize,
    background: bool,
    staging_bytes: usize,
}

/// Where a content of the stock lies as a file.
pub(super) fn source(content: usize) -> String {
    format!("/stock/{content}")
}

impl Script {
    pub(super) fn new(seed: u64) -> Self {
        Self::build(seed, 0, 0)
    }

    /// Also has a large tensor and a large artifact, which make every check slower.
    pub(super) fn with_large_data(seed: u64) -> Self {
        Self::build(seed, 1, SMALL_BYTES)
    }

    /// Commits in the background, on real threads. One in seven has several large artifacts,
    /// since only those are hashed and written side by side.
    pub(super) fn for_threads(seed: u64) -> Self {
        let script = Self::build(seed, if seed % 7 == 1 { 4 } else { 0 }, SMALL_BYTES);
        // Room for a part of a large step, or of a small one, or for all.
        let budgets = [150, 2 * SMALL_BYTES + 8192, 16 * SMALL_BYTES];
        let mut rng = Rng::with_seed(!seed);
        Self {
            threads: true,
            hands_over: rng.bool(),
            background: true,
            staging_bytes: budgets[rng.usize(..3)],
            ..script
        }
    }

    /// Leaves steps between the commits, whose artifacts are handed over during a commit.
    pub(super) fn committing_every(self, interval: usize) -> Self {
        Self {
            interval,
            hands_over: true,
            keep_every: STEPS,
            ..self
        }
    }

    /// Has a pack in which only a tiny artifact stays alive.
    pub(super) fn with_dead_pack(seed: u64) -> Self {
        Self::build(seed, 3, SMALL_BYTES - 1)
    }

    /// Lends a large tensor to commits on real threads.
    pub(super) fn borrowing(seed: u64) -> Self {
        Self {
            threads: true,
            background: true,
            borrows: true,
            ..Self::with_large_data(seed)
        }
    }

    pub(super) fn verifying_lazily(self) -> Self {
        let verify = Verify::Lazy;
        Self { verify, ..self }
    }

    fn build(seed: u64, large_contents: usize, large_len: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let large = large_contents > 0 && large_len >= SMALL_BYTES;
        let len = |content| match content {
            _ if content < large_contents => large_len,
            _ => 40 + 30 * content,
        };
        let stock: Vec<Bytes> = (0..STOCK).map(|c| noise(c as u64, len(c)).into()).collect();
        let mut edits: Vec<_> = (0..STEPS).map(|_| edits(&mut rng)).collect();
        if large {
            edits[2].push(("large", Some((0, Given::Bytes))));
        } else if large_contents > 0 {
            let dead = [("dead 0", 0), ("dead 1", 1), ("dead 2", 2)];
            let given = dead.into_iter().chain([("alive", STOCK - 1)]);
            edits[0] =
                (given.map(|(name, content)| (name, Some((content, Given::Bytes))))).collect();
            edits[1] = dead.map(|(name, _)| (name, None)).into();
        }

        let mut expected = vec![(Value::Null, BTreeMap::new())];
        for (cursor, edits) in (1..).zip(&edits) {
            let mut artifacts = expected[cursor - 1].1.clone();
            for (name, content) in edits {
                match content {
                    Some((content, _)) => artifacts.insert(*name, stock[*content].clone()),
                    None => artifacts.remove(name),
                };
            }
            // The tensor changes at every second step, so that it is both reused and replaced.
            let len = if large { SMALL_BYTES } else { 16 };
            let tensor = Tensor::from_vec([len], noise(100 + cursor as u64 / 2, len)).unwrap();
            expected.push((vec![cursor.into(), tensor.into()].into(), artifacts));
        }
        Self {
            seed,
            plan: Plan::numbered("step", STEPS).unwrap(),
            locks: [Locks::ExcludeNobody, Locks::Local, Locks::Unsupported][seed as usize % 3],
            edits,
            stock,
            expected,
            threads: false,
            hands_over: false,
            borrows: false,
            verify: Verify::Eager,
            interval: 1,
            keep_last: [2, 2, 3][rng.usize(..3)],
            keep_every: [3, 4, STEPS][rng.usize(..3)],
            background: seed.is_multiple_of(2),
            // The small budget sends some artifacts to the disk ahead of their commit.
            staging_bytes: [150, 1 << 20][rng.usize(..2)],
        }
    }

    pub(super) fn config(&self) -> Config {
        (Config::new(ROOT).keep_last(self.keep_last))
            .keep_every(self.keep_every)
            .interval(Interval::steps(self.interval).unwrap())
            .background(self.background)
            .snapshot([SnapshotMode::Copy, SnapshotMode::Borrow][usize::from(self.borrows)])
            .verify(self.verify)
            .staging_bytes(self.staging_bytes)
    }

    /// The cursors that a finished root retains, if no commit failed.
    pub(super) fn retained(&self) -> Vec<usize> {
        let kept = |c: &usize| {
            c + self.keep_last * self.interval > STEPS || c.is_multiple_of(self.keep_every)
        };
        (self.interval..=STEPS)
            .step_by(self.interval)
            .filter(kept)
            .collect()
    }

    /// A machine with the stock on its disk, and no root.
    pub(super) fn machine(&self, locks: Locks) -> Machine {
        let machine = Machine::new(locks).oversleeping(Duration::from_millis(2500));
        // Large data would take thousands of the simulated disk's tiny blocks.
        let direct = match self.stock[0].len() < 1024 {
            true => [
                Direct::Works,
                Direct::Works,
                Direct::Absent,
                Direct::Refused,
                Direct::Works,
            ][self.seed as usize % 5],
            false => Direct::Absent,
        };
        let machine = machine.with_direct(direct);
        for (content, bytes) in self.stock.iter().enumerate() {
            machine.put_file(source(content), bytes);
        }
        machine.after_power_cut(Loss::Nothing)
    }
}

fn edits(rng: &mut Rng) -> Vec<Edit> {
    use Given::{Bytes, File, FrozenFile, Handle};
    let count = rng.usize(2..6);
    let edit = |_| {
        let given = [Bytes, Bytes, Bytes, File, FrozenFile, Handle][rng.usize(..6)];
        let content = (rng.u8(..6) > 0).then(|| (rng.usize(..STOCK), given));
        (NAMES[rng.usize(..NAMES.len())], content)
    };
    (0..count).map(edit).collect()
}
