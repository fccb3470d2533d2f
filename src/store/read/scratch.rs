//! `scratch/<token>/`: files that a run hands to its caller, and that outlive the run.

use std::path::{Path, PathBuf};

use super::uncached::read_latest;
use crate::error::IoContext;
use crate::store::format::envelope::to_json;
use crate::store::format::layout::{OWNER, SCRATCH, WORK};
use crate::store::root::Root;
use crate::sys::disk::{Create, optional};
use crate::sys::host::{Liveness, Process};
use crate::{Result, events};

/// Creates the folder `part` of a run's scratch space, unless it exists.
pub(super) fn ensure(root: &Root, token: &str, part: &str) -> Result<PathBuf> {
    let all = root.join(SCRATCH);
    let ours = all.join(token);
    let (owner, folder) = (ours.join(OWNER), ours.join(part));
    if optional(root.disk.stat(&folder))
        .at("look at", &folder)?
        .is_none()
    {
        root.disk.ensure_dir(&all).at("create", &all)?;
        root.disk.ensure_dir(&ours).at("create", &ours)?;
        if read_owner(root, &ours)?.is_none() {
            let record = to_json(&root.host.process())?;
            optional(root.disk.remove_file(&owner)).at("replace", &owner)?;
            (root.disk.write(&owner, Create::New, &record)).at("write", &owner)?;
            // That is how another host can tell that the folder is no longer in use.
            root.host.remove_at_exit(&owner);
        }
        root.disk.ensure_dir(&folder).at("create", &folder)?;
    }
    Ok(folder)
}

/// What becomes of the folder of a process on another host or in another container, if it has
/// not exited. It was killed or is still exporting, and nothing here can tell which.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strangers {
    Keep,
    /// For a run that has steps left: no earlier attempt has a result to export.
    Remove,
}

/// Each folder, with its owner unless that is known to have ended.
pub(crate) fn folders(
    root: &Root,
    strangers: Strangers,
) -> Result<Vec<(PathBuf, Option<Process>)>> {
    let may_live = |owner: &Process| match root.host.liveness(owner) {
        Liveness::Unknown => strangers == Strangers::Keep,
        known => known == Liveness::Alive,
    };
    let with_owner = |folder: PathBuf| {
        let owner = read_owner(root, &folder)?.filter(may_live);
        Ok((folder, owner))
    };
    root.token_folders(SCRATCH)?
        .into_iter()
        .map(with_owner)
        .collect()
}

pub(crate) fn abandoned(root: &Root, strangers: Strangers) -> Result<Vec<PathBuf>> {
    let folders = folders(root, strangers)?.into_iter();
    Ok(folders
        .filter_map(|(folder, owner)| owner.is_none().then_some(folder))
        .collect())
}

/// Removes the abandoned folders. A failure is a warning.
pub(crate) fn remove_old(root: &Root, own_token: &str, strangers: Strangers) {
    let remove = |folder: PathBuf| {
        if folder.ends_with(own_token) {
            return Ok(());
        }
        // Through our own folder: a writer that was replaced must not remove its successor's.
        let retired = root.join(WORK).join(own_token).join(root.new_token()?);
        root.disk.rename(&folder, &retired).at("remove", &folder)?;
        root.disk.remove_tree(&retired).at("remove", &retired)
    };
    let outcomes = match abandoned(root, strangers) {
        Ok(folders) => folders.into_iter().map(remove).collect(),
        Err(error) => vec![Err(error)],
    };
    for error in outcomes.into_iter().filter_map(Result::err) {
        events::warn(&format!("{error}; the next run tries again"));
    }
}

fn read_owner(root: &Root, folder: &Path) -> Result<Option<Process>> {
    let path = folder.join(OWNER);
    let bytes = (read_latest(root, &path, |file| file.prefix(4096))).at("read", &path)?;
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}
