//! Making an earlier generation the head.

use std::path::Path;

use serde::Serialize;

use super::root_at;
use crate::Result;
use crate::events::Event;
use crate::store::{History, Journal, LeasedRoot, NewHead};

/// A rewind, before or after it is made.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Rewind {
    /// The cursor of the head before.
    pub from: usize,
    /// The cursor of the head after.
    pub to: usize,
    /// The cursors of the generations that go, for good.
    pub dropped: Vec<usize>,
}

/// Makes the retained generation at `to` the head, and removes the later ones.
///
/// `confirm` is called under the lease, once that generation is verified, unless it is the head
/// already. If it returns `false`, nothing changes and the result is `None`.
///
/// # Errors
///
/// [`NotFound`](crate::Error::NotFound) if that generation is not retained,
/// [`Corrupt`](crate::Error::Corrupt) if it is damaged, and [`Busy`](crate::Error::Busy) while a
/// run has the root.
pub fn rewind(
    root: impl AsRef<Path>,
    to: usize,
    confirm: impl FnOnce(&Rewind) -> bool,
) -> Result<Option<Rewind>> {
    let root = root_at(root.as_ref())?;
    History::open_existing(root.clone())?;
    let leased = LeasedRoot::open(&root.path, root.env())?;
    // Read under the lease, and only to refuse a cursor that is not retained.
    History::open_existing(root)?.listed(to as u64)?;
    let dropped: Vec<_> = leased
        .found
        .cursors()
        .map(|c| c as usize)
        .take_while(|c| *c > to)
        .collect();
    let rewind = Rewind {
        from: dropped.first().copied().unwrap_or(to),
        to,
        dropped,
    };
    if rewind.dropped.is_empty() {
        return Ok(Some(rewind));
    }
    let head = NewHead::by_rewind(&leased, to as u64)?;
    if !confirm(&rewind) {
        return Ok(None);
    }
    head.publish(&leased)?;
    let message = format!("rewound from {} to {to}", rewind.from);
    let event = Event::new("checkpoint_rewound", to as u64, message).with("from", rewind.from);
    Journal::new(leased.workspace().clone()).record(&event);
    Ok(Some(rewind))
}
