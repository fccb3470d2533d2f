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
use crate::{Config, Plan, Tensor, Value};

pub(super) const STEPS: usize = 6;
const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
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
        Self::build(seed, false)
    }

    /// Also has a large tensor and a large artifact, which make every check slower.
    pub(super) fn with_large_data(seed: u64) -> Self {
        Self::build(seed, true)
    }

    fn build(seed: u64, large: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let len = |content| match content {
            0 if large => SMALL_BYTES,
            _ => 40 + 30 * content,
        };
        let stock: Vec<Bytes> = (0..STOCK).map(|c| noise(c as u64, len(c)).into()).collect();
        let mut edits: Vec<_> = (0..STEPS).map(|_| edits(&mut rng)).collect();
        if large {
            edits[2].push(("large", Some((0, Given::Bytes))));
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
            .background(self.background)
            .staging_bytes(self.staging_bytes)
    }

    /// The cursors that a finished root retains, if no commit failed.
    pub(super) fn retained(&self) -> Vec<usize> {
        let kept = |c: &usize| c + self.keep_last > STEPS || c.is_multiple_of(self.keep_every);
        (1..=STEPS).filter(kept).collect()
    }

    /// A machine with the stock on its disk, and no root.
    pub(super) fn machine(&self, locks: Locks) -> Machine {
        let machine = Machine::new(locks).oversleeping(Duration::from_millis(2500));
        // Large data would take thousands of the simulated disk's tiny blocks.
        let direct = match self.stock[0].len() < SMALL_BYTES {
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
