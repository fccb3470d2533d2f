//! Where two roots differ.

use std::path::Path;

use serde::Serialize;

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
    /// The paths of the identity and the plan.
    pub identity: Vec<Difference>,
    /// The artifacts, earliest step first.
    pub artifacts: Vec<Difference>,
    /// The paths of the state.
    pub state: Vec<Difference>,
}

impl Diff {
    /// Whether the two generations are the same in all of these.
    pub fn is_same(&self) -> bool {
        let lists = [&self.identity, &self.artifacts, &self.state];
        self.cursors[0] == self.cursors[1] && lists.iter().all(|list| list.is_empty())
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
    let (a, b) = (root_at(a.as_ref())?, root_at(b.as_ref())?);
    read_steadily(&a, |a| {
        read_steadily(&b, |b| of([(a, pick(a, at)?), (b, pick(b, at)?)]))
    })
}

fn of(sides: [(&History, u64); 2]) -> Result<Diff> {
    let [a, b] = sides.map(|(history, cursor)| job::read_at(history, cursor));
    let ((a, _), (b, _)) = (a?, b?);
    let mut identity = differences::compare(&a.identity, &b.identity, &[]).refused;
    identity.extend(differences::compare_plans(&a.plan, &b.plan));
    let found = compare::generations(sides)?.into_iter();
    let (artifacts, state) = found.partition(|d| d.path().starts_with("artifacts"));
    Ok(Diff {
        cursors: sides.map(|(_, cursor)| cursor as usize),
        identity,
        artifacts,
        state,
    })
}
