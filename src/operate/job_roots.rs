//! The roots that one command writes: the given one, those of its later jobs, and their ranks'.

use std::ffi::OsStr;
use std::path::Path;

use super::root_at;
use crate::store::{Holder, Root, Sighting, SignOfLife, Writers, member_roots};
use crate::sys::host::Liveness;
use crate::{Digest, Result};

/// A script with several of a plug-in's jobs gives the later ones `job-2`, `job-3` and so on.
pub(super) fn jobs(root: &Root) -> Vec<Root> {
    let later = (2..).map(|number| root.path.join(format!("job-{number}")));
    let later = later.map_while(|path| path.is_dir().then(|| root_at(&path).ok())?);
    std::iter::once(root.clone()).chain(later).collect()
}

/// Whether a folder of this name is a later job's or a rank's.
pub(super) fn is_member(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("job-") || crate::store::rank_of(&name).is_some()
}

/// The root that this one is a later job or a rank of.
pub(super) fn enclosing(root: &Root) -> Option<Root> {
    root.path.file_name().filter(|name| is_member(name))?;
    root_at(root.path.parent()?).ok()
}

/// Every root that has a writer of its own.
pub(super) fn members(root: &Root) -> Result<Vec<Root>> {
    let members: Result<Vec<_>> = jobs(root).iter().map(member_roots).collect();
    Ok(members?.concat())
}

/// The writers that have a folder, dead or alive.
pub(super) fn attempts(root: &Root) -> Vec<String> {
    let members = members(root).into_iter().flatten();
    (members.flat_map(|member| member.attempts().unwrap_or_default())).collect()
}

pub(super) fn writers(root: &Root) -> Result<Writers> {
    let mut all = Writers::default();
    let members = members(root)?;
    // All are sighted first, so that they share one wait.
    let sightings: Result<Vec<_>> = members.iter().map(Sighting::of).collect();
    for (member, mut sighting) in members.iter().zip(sightings?) {
        sighting.confirm(member, SignOfLife::Lease)?;
        let Writers { live, died } = sighting.writers();
        all.died |= died;
        // One on this machine, if there is any: the others are not ours to signal.
        let is_here = |holder: &Holder| root.host.liveness(&holder.process) == Liveness::Alive;
        all.live = all
            .live
            .filter(|known| live.is_none() || is_here(known))
            .or(live);
    }
    Ok(all)
}

/// A short name for a path.
pub(super) fn digest(path: &Path) -> String {
    format!("{:.16}", Digest::of(path.as_os_str().as_encoded_bytes()))
}
