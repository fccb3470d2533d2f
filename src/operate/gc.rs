//! Removing what killed runs left.

use std::path::Path;

use serde::Serialize;

use super::root_at;
use crate::Result;
use crate::store::{Amount, History, Writers, collect_garbage, leftovers};

/// What [`gc`] freed, or would.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Gc {
    /// Objects that no retained generation reaches. `None` if a generation cannot be read: then
    /// none can be proved unreachable, and all stay.
    pub objects: Option<Freed>,
    /// The temporary files of dead writers.
    pub work: Freed,
    /// The scratch space of processes that have ended.
    pub scratch: Freed,
    /// The size of all these.
    pub bytes: u64,
    /// Whether all was left in place.
    pub dry_run: bool,
    /// The scratch space that stays, because its process may still be using it.
    pub kept: Vec<KeptScratch>,
}

/// The scratch folder of a process that is alive, or that ran elsewhere and was not seen to exit.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct KeptScratch {
    /// The folder's path. It can be removed by hand once the process has ended.
    pub path: String,
    /// The host of the process.
    pub host: String,
    /// Its id there.
    pub pid: u32,
    /// The folder's size.
    pub bytes: u64,
}

/// Some files.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Freed {
    /// How many.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
}

/// Removes a root's leftovers, and no generation, also on a full disk. With `dry_run` it only
/// measures them.
///
/// # Errors
///
/// [`Busy`](crate::Error::Busy) while a run has the root, [`NotFound`](crate::Error::NotFound) if
/// the folder is no root, and [`Corrupt`](crate::Error::Corrupt) if its `CURRENT` is damaged.
pub fn gc(root: impl AsRef<Path>, dry_run: bool) -> Result<Gc> {
    let root = root_at(root.as_ref())?;
    let measure = || leftovers(&History::open_existing(root.clone())?);
    let before = measure()?;
    let after = if dry_run {
        // What a live run is about to publish looks like leftovers.
        Writers::of(&root)?
            .live
            .map_or(Ok(None), |holder| Err(holder.busy(&root)))?
    } else {
        collect_garbage(&root)?;
        Some(measure()?)
    };
    let freed = |before: Amount, after: Option<Amount>| Freed {
        files: before
            .files
            .saturating_sub(after.map_or(0, |left| left.files)),
        bytes: before
            .bytes
            .saturating_sub(after.map_or(0, |left| left.bytes)),
    };
    let after = after.as_ref();
    let objects = before
        .objects
        .map(|all| freed(all, after.and_then(|left| left.objects)));
    let work = freed(before.work, after.map(|left| left.work));
    let scratch = freed(before.scratch, after.map(|left| left.scratch));
    let bytes = objects
        .iter()
        .chain([&work, &scratch])
        .map(|freed| freed.bytes)
        .sum();
    let kept = before
        .in_use
        .into_iter()
        .map(|(path, owner, bytes)| KeptScratch {
            path: path.display().to_string(),
            host: owner.host,
            pid: owner.pid,
            bytes,
        });
    Ok(Gc {
        kept: kept.collect(),
        objects,
        work,
        scratch,
        bytes,
        dry_run,
    })
}
