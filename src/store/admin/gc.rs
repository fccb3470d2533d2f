//! Collecting garbage for an operator, also on a disk that is too full for a writer's folder.

use crate::Result;
use crate::error::IoContext;
use crate::store::format::layout::{LOCK, WORK};
use crate::store::gc::catalog::Catalog;
use crate::store::gc::disk_usage::unreachable;
use crate::store::read::history::History;
use crate::store::read::metadata::outline;
use crate::store::read::objects::split_damage;
use crate::store::read::scratch;
use crate::store::read::scratch::Strangers;
use crate::store::root::Root;
use crate::store::write::leased_root::LeasedRoot;
use crate::sys::disk::{Lock, optional};

/// Removes dead writers' folders, abandoned scratch space and unreachable objects.
pub(crate) fn collect_garbage(root: &Root) -> Result<()> {
    let tidy = || tidy(&LeasedRoot::open_unless_locked(root)?);
    match tidy() {
        Err(error) if error.is_out_of_space() && reclaim(root)? => Ok(()),
        Err(error) if error.is_out_of_space() => tidy(),
        done => done,
    }
}

/// Removes unreachable objects and old scratch space. Taking the lease removed the rest.
fn tidy(leased: &LeasedRoot) -> Result<()> {
    let LeasedRoot { root, found, .. } = leased;
    scratch::remove_old(root, leased.workspace().token(), Strangers::Keep);
    let head = found.generations.first().map(|head| outline(root, *head));
    let Ok(head) = split_damage(head.transpose())? else {
        return Ok(());
    };
    let catalog = Catalog::count(root, found.clone(), head.as_ref());
    catalog.publish(leased).map(drop)
}

/// Removes abandoned scratch space, and unreachable objects where the file lock alone keeps
/// every writer out. It writes nothing. Returns whether the objects were seen to.
fn reclaim(root: &Root) -> Result<bool> {
    for folder in scratch::abandoned(root, Strangers::Keep)? {
        root.disk.remove_tree(&folder).at("remove", &folder)?;
    }
    let path = root.join(LOCK);
    let lock = root.disk.lock(&path).at("lock", &path)?;
    // On a local file system, a writer without the lock has always made its folder while
    // another was there. So none can come while we hold the lock over an empty `work/`.
    let has_writer = || root.token_folders(WORK).map(|folders| !folders.is_empty());
    if !matches!(lock, Lock::Won { local: true, .. }) || has_writer()? {
        return Ok(false);
    }
    // Or a power cut could bring back a `CURRENT` that needs what is about to go.
    root.disk.sync_dir(&root.path).at("sync", &root.path)?;
    let history = History::open_existing(root.clone())?;
    let unreachable = split_damage(unreachable(&history))?;
    for object in unreachable.into_iter().flatten().map(|d| root.object(d)) {
        // If this disk is exported, as over NFS, its clients do not see the lock.
        if has_writer()? || history.has_changed()? {
            return Ok(false);
        }
        optional(root.disk.remove_file(&object)).at("remove", &object)?;
    }
    Ok(true)
}
