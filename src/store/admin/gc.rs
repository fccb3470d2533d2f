//! Collecting garbage for an operator, also on a disk that is too full for a writer's folder.

use crate::Result;
use crate::error::IoContext;
use crate::store::format::layout::{LOCK, WORK};
use crate::store::read::history::History;
use crate::store::read::objects::split_damage;
use crate::store::read::scratch;
use crate::store::read::scratch::Strangers;
use crate::store::root::Root;
use crate::store::write::leased_root::Writer;
use crate::sys::disk::{Lock, optional};

impl Root {
    /// Removes dead writers' folders, abandoned scratch space and unreachable objects.
    pub(crate) fn collect_garbage(&self) -> Result<()> {
        let tidy = || Writer::for_upkeep(self)?.tidy();
        match tidy() {
            Err(error) if error.is_out_of_space() && self.reclaim()? => Ok(()),
            Err(error) if error.is_out_of_space() => tidy(),
            done => done,
        }
    }

    /// Removes abandoned scratch space, and unreachable objects where the file lock alone keeps
    /// every writer out. It writes nothing. Returns whether the objects were seen to.
    fn reclaim(&self) -> Result<bool> {
        for folder in scratch::abandoned(self, Strangers::Keep)? {
            self.disk.remove_tree(&folder).at("remove", &folder)?;
        }
        let path = self.join(LOCK);
        let lock = self.disk.lock(&path).at("lock", &path)?;
        // On a local file system, a writer without the lock has always made its folder while
        // another was there. So none can come while we hold the lock over an empty `work/`.
        let has_writer = || self.token_folders(WORK).map(|folders| !folders.is_empty());
        if !matches!(lock, Lock::Won { local: true, .. }) || has_writer()? {
            return Ok(false);
        }
        // Or a power cut could bring back a `CURRENT` that needs what is about to go.
        self.disk.sync_dir(&self.path).at("sync", &self.path)?;
        let history = History::open_existing(self.clone())?;
        let unreachable = split_damage(history.unreachable())?;
        for object in unreachable.into_iter().flatten().map(|d| self.object(d)) {
            // If this disk is exported, as over NFS, its clients do not see the lock.
            if has_writer()? || history.is_stale()? {
                return Ok(false);
            }
            optional(self.disk.remove_file(&object)).at("remove", &object)?;
        }
        Ok(true)
    }
}
