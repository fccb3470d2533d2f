//! Finding the roots below some folders.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::fs::{self, FileType};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::checkpoint::job::Notes;
use crate::error::IoContext;
use crate::store::{History, Root, STAGING_MARK, is_reserved, rank_name, rank_of, rank_roots};
use crate::sys::env::Env;
use crate::{Error, Result};

/// Every root and every group below `folders`, each once, and every folder that cannot be listed.
pub(super) fn roots(folders: Vec<PathBuf>) -> Vec<(PathBuf, Result<Root>)> {
    let mut search = Search {
        folders: folders.into(),
        ..Search::default()
    };
    while let Some(folder) = search.folders.pop_front() {
        match search.visit(&folder, false) {
            // It was removed meanwhile.
            Err(Error::Storage { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(error) => search.found.push((folder, Err(error))),
            Ok(()) => {}
        }
        // Last, so that a root which has a path of its own is listed under that.
        if search.folders.is_empty() {
            search.folders.extend(search.links.pop_front());
        }
    }
    search.found.sort_by(|(a, _), (b, _)| a.cmp(b));
    search.found
}

#[derive(Default)]
struct Search {
    folders: VecDeque<PathBuf>,
    links: VecDeque<PathBuf>,
    /// The device and inode of every folder that was visited.
    seen: HashSet<(u64, u64)>,
    found: Vec<(PathBuf, Result<Root>)>,
}

impl Search {
    /// A rank's root is not listed by itself, but may hold other roots.
    fn visit(&mut self, folder: &Path, is_rank: bool) -> Result<()> {
        let meta = fs::metadata(folder).at("look at", folder)?;
        if !meta.is_dir() || !self.seen.insert((meta.dev(), meta.ino())) {
            return Ok(());
        }
        let mut entries = entries(folder).at("list", folder)?;
        let root = || Root::new(folder, Env::real());
        let has_rank = |(name, _): &(OsString, _)| name.to_str().and_then(rank_of).is_some();
        let mut ranks = match entries.iter().any(has_rank) {
            true => rank_roots(&root()?)?,
            false => Vec::new(),
        };
        // A sweep over the ranks of an adapter has such names too.
        if ranks.iter().any(|(_, root)| ran_alone(root)) {
            ranks.clear();
        }
        let is_own = |(name, _): &(OsString, _)| is_reserved(name.as_ref());
        let is_root = entries.iter().any(is_own) && is_root(root()?);
        if is_root {
            entries.retain(|entry| !is_own(entry));
        }
        if !is_rank && (is_root || !ranks.is_empty()) {
            self.found.push((folder.into(), root()));
        }
        for (rank, _) in ranks {
            let name = rank_name(rank);
            entries.retain(|(other, _)| *other != *name);
            // What is wrong with it shows in its group's line.
            let _ = self.visit(&folder.join(name), true);
        }
        for (name, kind) in entries {
            let path = folder.join(&name);
            let is_passed_by =
                name == "lost+found" || name.to_string_lossy().contains(STAGING_MARK);
            if kind.is_dir() && !is_passed_by {
                self.folders.push_back(path);
            } else if kind.is_symlink() && leads_onward(&path, folder) {
                self.links.push_back(path);
            }
        }
        Ok(())
    }
}

fn entries(folder: &Path) -> io::Result<Vec<(OsString, FileType)>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // A file that has no type was removed meanwhile.
        entries.extend(entry.file_type().map(|kind| (entry.file_name(), kind)));
    }
    entries.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(entries)
}

/// One that is damaged or cannot be read counts.
fn is_root(root: Root) -> bool {
    let opened = History::open_serial(root);
    !matches!(opened, Err(Error::NotFound { .. } | Error::Foreign { .. }))
}

fn ran_alone(root: &Root) -> bool {
    let notes = History::open_serial(root.clone())
        .ok()
        .and_then(|history| Notes::of(&history.manifest(history.cursors().pop()?).ok()?));
    notes.is_some_and(|notes| notes.world_size.is_none())
}

/// Whether a link leads to a folder, and not to one above, which would take in its neighbours.
fn leads_onward(link: &Path, folder: &Path) -> bool {
    let is_above = |target| fs::canonicalize(folder).is_ok_and(|here| here.starts_with(target));
    link.is_dir() && fs::canonicalize(link).is_ok_and(|target| !is_above(target))
}
