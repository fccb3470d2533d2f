//! What a root takes on the disk, and how much of that no generation needs.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::IoContext;
use crate::store::format::digest::Digest;
use crate::store::format::layout::{CURRENT, JOURNAL, OBJECTS, SCRATCH, WORK};
use crate::store::read::history::History;
use crate::store::read::objects::split_damage;
use crate::store::read::outlines::changes;
use crate::store::read::scratch;
use crate::store::read::scratch::Strangers;
use crate::store::root::Root;
use crate::sys::disk::{Kind, optional, unless_vanished};
use crate::sys::host::Process;

/// A number of files, and their bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub(crate) files: u64,
    pub(crate) bytes: u64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, more: Self) {
        self.files += more.files;
        self.bytes = self.bytes.saturating_add(more.bytes);
    }
}

pub(crate) struct Leftovers {
    /// `None` if a listed generation cannot be read, so that none can be proved unreachable.
    pub(crate) objects: Option<Amount>,
    pub(crate) work: Amount,
    pub(crate) scratch: Amount,
    /// The scratch folders of processes that may be alive, with the process and the folder's bytes.
    pub(crate) in_use: Vec<(PathBuf, Process, u64)>,
}

/// The bytes under our names, and whether only a sample of the objects was measured. What
/// vanishes meanwhile counts as nothing.
pub(crate) fn size_on_disk(root: &Root) -> Result<(u64, bool)> {
    const SAMPLE: usize = 4096;
    let dir = root.join(OBJECTS);
    let objects = optional(root.disk.list(&dir))
        .at("list", &dir)?
        .unwrap_or_default();
    // Names are digests, so every nth is a fair sample.
    let nth = objects.len().div_ceil(SAMPLE).max(1);
    let sample = objects.iter().step_by(nth);
    let sample = sum(sample.map(|(name, kind)| measure(root, &dir.join(name), *kind)))?;
    let files = [CURRENT, JOURNAL].map(|name| measure(root, &root.join(name), Kind::File));
    let folders = [WORK, SCRATCH].map(|name| measure(root, &root.join(name), Kind::Dir));
    let rest = sum(files.into_iter().chain(folders))?.bytes;
    Ok((
        sample.bytes.saturating_mul(nth as u64).saturating_add(rest),
        nth > 1,
    ))
}

fn measure(root: &Root, path: &Path, kind: Kind) -> Result<Amount> {
    Ok(match kind {
        Kind::Dir => {
            let entries = unless_vanished(root.disk.list(path))
                .at("list", path)?
                .unwrap_or_default();
            sum(entries
                .into_iter()
                .map(|(name, kind)| measure(root, &path.join(name), kind)))?
        }
        Kind::File => match unless_vanished(root.disk.stat(path)).at("look at", path)? {
            Some(stat) => Amount {
                files: 1,
                bytes: stat.len,
            },
            None => Amount::default(),
        },
        Kind::Other => Amount { files: 1, bytes: 0 },
    })
}

/// It is true only of a root that has no live writer.
pub(crate) fn leftovers(history: &History) -> Result<Leftovers> {
    let root = &history.root;
    let (mut scratch, mut in_use) = (Amount::default(), Vec::new());
    for (folder, owner) in scratch::folders(root, Strangers::Keep)? {
        let amount = measure(root, &folder, Kind::Dir)?;
        match owner {
            Some(owner) => in_use.push((folder, owner, amount.bytes)),
            None => scratch += amount,
        }
    }
    let objects = |all: Vec<_>| {
        sum(all
            .into_iter()
            .map(|d| measure(root, &root.object(d), Kind::File)))
    };
    let work = root.token_folders(WORK)?;
    Ok(Leftovers {
        objects: split_damage(unreachable(history).and_then(objects))?.ok(),
        work: sum(work.iter().map(|folder| measure(root, folder, Kind::Dir)))?,
        scratch,
        in_use,
    })
}

pub(crate) fn unreachable(history: &History) -> Result<Vec<Digest>> {
    let mut reached = HashSet::new();
    for change in changes(&history.root, &history.current.generations) {
        reached.extend(change?.added().map(|object| object.digest));
    }
    let mut objects = history.root.objects()?;
    objects.retain(|digest| !reached.contains(digest));
    Ok(objects)
}

fn sum(amounts: impl Iterator<Item = Result<Amount>>) -> Result<Amount> {
    let mut total = Amount::default();
    for amount in amounts {
        total += amount?;
    }
    Ok(total)
}
