//! The numbers that a job logged with its steps.

use serde::{Serialize, Serializer};

use crate::checkpoint::{job, step_log};
use crate::operate::read_manifests;
use crate::store::{History, Root, rank_roots, split_damage};
use crate::{Damage, Result, events};

/// One number of one step.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct LoggedNumber {
    /// The step's position in the plan, counted from 0.
    pub step: usize,
    /// The step's name.
    pub step_name: String,
    /// The rank that logged it, if a group was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    /// Its name, such as `loss`.
    pub name: String,
    /// In JSON, one that is not finite is the string `NaN`, `inf` or `-inf`.
    #[serde(serialize_with = "number")]
    pub value: f64,
}

/// A number that keeps its meaning in JSON, where it would be null if it is not finite.
pub(in crate::operate) fn to_json(value: f64) -> serde_json::Value {
    match value.is_finite() {
        true => value.into(),
        false => value.to_string().into(),
    }
}

fn number<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    to_json(*value).serialize(serializer)
}

/// Numbers in the order of their steps, and the damage that kept others from being read.
#[derive(Default)]
pub(in crate::operate) struct Found {
    pub(in crate::operate) numbers: Vec<LoggedNumber>,
    damage: Vec<Damage>,
}

impl Found {
    /// Those of a root, or of all ranks of a group, each from its newest generation that has them whole.
    pub(in crate::operate) fn in_root(root: &Root) -> Result<Self> {
        let newest = |root| read_manifests(root, |history| Self::at(history, &history.cursors()));
        let ranks = rank_roots(root)?;
        if ranks.is_empty() {
            return newest(root);
        }
        let mut all = Self::default();
        for (rank, root) in &ranks {
            let found = split_damage(newest(root))?.unwrap_or_else(|damage| Self {
                damage,
                ..Self::default()
            });
            let rank = Some(*rank);
            (all.numbers).extend(
                found
                    .numbers
                    .into_iter()
                    .map(|n| LoggedNumber { rank, ..n }),
            );
            all.damage.extend(found.damage);
        }
        all.numbers.sort_by_key(|number| number.step);
        Ok(all)
    }

    /// Those of the last of these generations that has them whole.
    pub(in crate::operate) fn at(history: &History, cursors: &[u64]) -> Result<Self> {
        let mut found = Self::default();
        for &cursor in cursors.iter().rev() {
            match split_damage(read(history, cursor))? {
                Ok(numbers) => return Ok(Self { numbers, ..found }),
                Err(damage) if history.is_stale()? => return Err(history.root().corrupt(damage)),
                Err(damage) => found.damage.extend(damage),
            }
        }
        Ok(found)
    }

    pub(in crate::operate) fn warning_of_damage(self) -> Vec<LoggedNumber> {
        if let Some(damage) = self.damage.first() {
            events::warn(&format!("logged numbers may be missing: {damage}"));
        }
        self.numbers
    }
}

fn read(history: &History, cursor: u64) -> Result<Vec<LoggedNumber>> {
    let stored = step_log::read(history, cursor)?;
    if stored.is_empty() {
        // The plan may be large, and `top` asks twice a second.
        return Ok(Vec::new());
    }
    let (job, _) = job::read_at(history, cursor)?;
    let mut all = Vec::new();
    for (position, numbers) in stored {
        let step = job.plan.steps().get(position as usize);
        all.extend(numbers.into_iter().map(|(name, value)| LoggedNumber {
            step: position as usize,
            step_name: step.map(|step| step.name().into()).unwrap_or_default(),
            rank: None,
            name,
            value,
        }));
    }
    Ok(all)
}
