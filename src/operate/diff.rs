//! Where two roots differ.

use std::path::Path;

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use super::log::numbers::{Found, to_json};
use super::{pick, read_steadily, root_at};
use crate::checkpoint::{differences, job};
use crate::store::History;
use crate::testing::compare;
use crate::{Difference, Result};

/// What [`diff`] found. In each [`Difference`], `stored` is the first root's value, and `current`
/// the second's.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The cursors of the two generations that were compared.
    pub cursors: [usize; 2],
    /// How many steps' results each holds: more than its cursor while a fork has steps to replay.
    pub finished: [usize; 2],
    /// The paths of the identity and the plan.
    pub identity: Vec<Difference>,
    /// The artifacts, earliest step first.
    pub artifacts: Vec<Difference>,
    /// The paths of the state.
    pub state: Vec<Difference>,
    /// What either logged, earliest step first. These never make the roots differ.
    pub numbers: Vec<NumberPair>,
    #[serde(skip)]
    artifacts_only: bool,
}

/// One logged number in two roots.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct NumberPair {
    /// The step's position in the plan, counted from 0.
    pub step: usize,
    /// The step's name.
    pub step_name: String,
    /// The number's name.
    pub name: String,
    /// Its value in each root that has it, in JSON as in a [`LoggedNumber`](super::LoggedNumber).
    #[serde(serialize_with = "values")]
    pub values: [Option<f64>; 2],
}

fn values<S: Serializer>(values: &[Option<f64>; 2], serializer: S) -> Result<S::Ok, S::Error> {
    values.map(|value| value.map(to_json)).serialize(serializer)
}

impl Diff {
    /// Whether the two generations are the same in all that was compared.
    pub fn is_same(&self) -> bool {
        let lists = [&self.identity, &self.artifacts, &self.state];
        let is_as_far = self.cursors[0] == self.cursors[1] && self.finished[0] == self.finished[1];
        (is_as_far || self.artifacts_only) && lists.iter().all(|list| list.is_empty())
    }
}

/// Compares the generations of two roots at a cursor, or their newest ones. Artifacts are compared
/// by digest, and the states are read only if their digests differ.
///
/// # Errors
///
/// [`NotFound`](crate::Error::NotFound) if a root has no such generation,
/// [`Corrupt`](crate::Error::Corrupt) if what is read of it is damaged, and
/// [those of any root](crate::operate#errors).
pub fn diff(a: impl AsRef<Path>, b: impl AsRef<Path>, at: Option<usize>) -> Result<Diff> {
    of_roots([a.as_ref(), b.as_ref()], at, false)
}

/// Like [`diff`], but compares the artifacts alone, and reads no state.
///
/// # Errors
///
/// Those of [`diff`].
pub fn diff_artifacts(a: impl AsRef<Path>, b: impl AsRef<Path>, at: Option<usize>) -> Result<Diff> {
    of_roots([a.as_ref(), b.as_ref()], at, true)
}

fn of_roots([a, b]: [&Path; 2], at: Option<usize>, artifacts_only: bool) -> Result<Diff> {
    let (a, b) = (root_at(a)?, root_at(b)?);
    read_steadily(&a, |a| {
        read_steadily(&b, |b| {
            of([(a, pick(a, at)?), (b, pick(b, at)?)], artifacts_only)
        })
    })
}

fn of(sides: [(&History, u64); 2], artifacts_only: bool) -> Result<Diff> {
    let [a, b] = sides.map(|(history, cursor)| job::read_at(history, cursor));
    let ((a, a_notes), (b, b_notes)) = (a?, b?);
    let mut diff = Diff {
        cursors: sides.map(|(_, cursor)| cursor as usize),
        finished: [a_notes.finished(sides[0].1), b_notes.finished(sides[1].1)].map(|n| n as usize),
        identity: Vec::new(),
        artifacts: Vec::new(),
        state: Vec::new(),
        numbers: Vec::new(),
        artifacts_only,
    };
    if artifacts_only {
        let [a, b] = sides.map(|(history, cursor)| history.outline(cursor));
        diff.artifacts = compare::artifacts([&a?.table, &b?.table]);
        return Ok(diff);
    }
    diff.identity = differences::compare(&a.identity, &b.identity, &[]).refused;
    (diff.identity).extend(differences::compare_plans(&a.plan, &b.plan));
    let found = compare::generations(sides)?.into_iter();
    (diff.artifacts, diff.state) = found.partition(|d| d.path().starts_with("artifacts"));
    diff.numbers = pairs(sides)?;
    Ok(diff)
}

fn pairs(sides: [(&History, u64); 2]) -> Result<Vec<NumberPair>> {
    let mut pairs = IndexMap::<_, [_; 2]>::new();
    for (side, (history, cursor)) in sides.into_iter().enumerate() {
        for number in Found::at(history, &[cursor])?.warning_of_damage() {
            let key = (number.step, number.step_name, number.name);
            pairs.entry(key).or_default()[side] = Some(number.value);
        }
    }
    let pair = |((step, step_name, name), values)| NumberPair {
        step,
        step_name,
        name,
        values,
    };
    let mut pairs = Vec::from_iter(pairs.into_iter().map(pair));
    pairs.sort_by_key(|pair| pair.step);
    Ok(pairs)
}
