//! The small numbers that a job logs with its steps, such as each layer's loss.
//!
//! They are stored as rows, in a few objects. Each has at least twice the bytes of the next, so a
//! commit rewrites little. A later row overrides an earlier one of the same step and name.

use std::collections::BTreeMap;

use bytes::Bytes;
use indexmap::IndexMap;

use crate::store::{Hashed, History, Magic, Manifest, Root, Unreadable, object_name, read_whole};
use crate::{Error, Result, limits, wire};

/// By each step's position in the plan, the numbers in the order in which they were first logged.
pub(crate) type Numbers = BTreeMap<u64, IndexMap<String, f64>>;

/// A running job's log.
#[derive(Default)]
pub(super) struct StepLog {
    /// The position of the step that runs, while the run does.
    pub(super) position: Option<u64>,
    /// The steps before this one have their numbers from the root that was forked.
    pub(super) reused: u64,
    pub(super) parts: Vec<Hashed>,
    waiting: Numbers,
}

impl StepLog {
    /// `position` is that of a step other than the one that runs.
    pub(super) fn add(&mut self, position: Option<u64>, name: &str, value: f64) -> Result<()> {
        limits::check_name("the name of a logged number", name)?;
        let Some(running) = self.position else {
            return Err(Error::invalid(format!(
                "{name:?} cannot be logged, since no step is running; log it inside a step"
            )));
        };
        let position = position.unwrap_or(running);
        if position >= self.reused {
            (self.waiting.entry(position).or_default()).insert(name.into(), value);
        }
        Ok(())
    }

    /// The objects that hold the numbers of the first `cursor` steps.
    pub(super) fn up_to(&mut self, cursor: u64) -> Result<Vec<Hashed>> {
        if let Some(mut bytes) = encode(&self.waiting, cursor)? {
            while let Some(older) = self.parts.pop_if(|part| part.bytes.len() < 2 * bytes.len()) {
                bytes = [&older.bytes, &bytes[Magic::LOG.header().len()..]]
                    .concat()
                    .into();
            }
            self.parts.push(bytes.into());
            self.waiting = self.waiting.split_off(&cursor);
        }
        Ok(self.parts.clone())
    }
}

/// One object with the numbers of the first `cursor` steps, if they have any.
pub(super) fn encode(numbers: &Numbers, cursor: u64) -> Result<Option<Bytes>> {
    let mut bytes = None;
    for (position, numbers) in numbers.range(..cursor) {
        let bytes = bytes.get_or_insert_with(|| Magic::LOG.header());
        (numbers.iter())
            .try_for_each(|(name, value)| wire::encode(&(position, name, value), bytes))?;
    }
    Ok(bytes.map(Bytes::from))
}

pub(crate) fn decode(bytes: &[u8], numbers: &mut Numbers) -> Result<(), Unreadable> {
    let mut rows = Magic::LOG.strip(bytes)?;
    while !rows.is_empty() {
        let ((position, name, value), rest) = wire::decode::<(u64, &str, f64)>(rows)?;
        (numbers.entry(position).or_default()).insert(name.into(), value);
        rows = rest;
    }
    Ok(())
}

pub(super) fn read_parts(root: &Root, manifest: &Manifest) -> Result<Vec<Hashed>> {
    let read = |&object| {
        let bytes = Bytes::from_owner(read_whole(root, object)?);
        Ok(Hashed { object, bytes })
    };
    manifest.log.iter().map(read).collect()
}

/// The numbers of a retained generation.
pub(crate) fn read(history: &History, cursor: u64) -> Result<Numbers> {
    let (root, mut numbers) = (history.root(), Numbers::new());
    for Hashed { object, bytes } in read_parts(root, &history.manifest(cursor)?)? {
        let unreadable = |why| root.unreadable(&object_name(object.digest), why);
        decode(&bytes, &mut numbers).map_err(unreadable)?;
    }
    Ok(numbers)
}
