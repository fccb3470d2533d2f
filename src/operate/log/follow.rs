//! Reading a journal as it grows.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;

use super::event::{LoggedEvent, merge};
use crate::operate::root_at;
use crate::store::{History, Journal, Root, member_roots, rank_roots};
use crate::{Digest, Error, Result};

/// How much of a journal's end is read to find where the last poll left off.
const PEEK_BYTES: u64 = 16 << 10;
/// More lines than a journal holds. Beyond that, those that it has dropped are forgotten.
const REMEMBERED: usize = 100_000;

/// Gives the events of a root, or of all ranks of a group, as they come.
pub struct Follower {
    root: Root,
    /// By rank. Lines are known by their digests and not by their offsets, since a writer replaces
    /// its journal to drop the older half or a torn line.
    seen: HashMap<Option<usize>, HashSet<Digest>>,
}

/// Starts to follow a root's journal.
///
/// # Errors
///
/// [`Error::NotFound`] or [`Error::Foreign`] if the folder is neither a root nor a group's. A
/// damaged root can be followed.
pub fn follow(root: impl AsRef<Path>) -> Result<Follower> {
    let root = root_at(root.as_ref())?;
    for member in member_roots(&root)? {
        match History::open_serial(member) {
            Ok(_) | Err(Error::Corrupt { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    let seen = HashMap::new();
    Ok(Follower { root, seen })
}

impl Follower {
    /// The events that no earlier call gave, oldest first. It does not wait for any.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if a journal cannot be read. One that is absent has no events.
    pub fn poll(&mut self) -> Result<Vec<LoggedEvent>> {
        // Each time, since the ranks of a job open their roots one by one.
        let ranks = rank_roots(&self.root)?;
        if ranks.is_empty() {
            return unseen(&self.root, self.seen.entry(None).or_default());
        }
        let mut journals = Vec::new();
        for (rank, root) in ranks {
            journals.push((
                rank,
                unseen(&root, self.seen.entry(Some(rank)).or_default())?,
            ));
        }
        Ok(merge(journals))
    }
}

fn unseen(root: &Root, seen: &mut HashSet<Digest>) -> Result<Vec<LoggedEvent>> {
    let mut tail = Journal::tail(root, PEEK_BYTES)?;
    // The first line may be cut.
    let overlaps = (whole_lines(&tail).nth(1)).is_some_and(|line| seen.contains(&Digest::of(line)));
    let is_full = seen.len() > REMEMBERED && !tail.is_empty();
    if !overlaps || is_full {
        tail = Journal::tail(root, u64::MAX)?;
    }
    let new = whole_lines(&tail).filter(|line| !seen.contains(&Digest::of(line)));
    let events = new.filter_map(|line| serde_json::from_slice(line).ok());
    let events = events.collect();
    if is_full {
        seen.clear();
    }
    seen.extend(whole_lines(&tail).map(Digest::of));
    Ok(events)
}

/// The last one may still be being written.
fn whole_lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    (bytes.split_inclusive(|byte| *byte == b'\n')).filter(|line| line.ends_with(b"\n"))
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Follower").field(&self.root.path).finish()
    }
}
