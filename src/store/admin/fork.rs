//! Making new roots from the generations of others, whose objects they share.
//!
//! Objects are replaced but never changed, so two roots can hold one file under two names.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use indexmap::IndexSet;

use crate::error::IoContext;
use crate::store::format::current::{Current, Listed};
use crate::store::format::digest::ObjectRef;
use crate::store::format::generation::Generation;
use crate::store::format::index::Table;
use crate::store::format::layout::{CURRENT, OBJECTS, STAGING_MARK, is_token};
use crate::store::format::manifest::Manifest;
use crate::store::format::{index, manifest};
use crate::store::read::objects;
use crate::store::root::Root;
use crate::store::transfer::share;
use crate::store::write::leased_root::{create_folders, sync_parents};
use crate::sys::disk::{Create, Kind, is_unsupported, optional};
use crate::{Error, Result};

/// The one generation of a root that is yet to be made.
pub(crate) struct Seed {
    generation: Generation,
    /// The objects of it that its source does not have.
    new: Vec<Bytes>,
    /// Whether it is a rank's. Ranks that have lost it must then not start at 0.
    pub(crate) is_agreed: bool,
}

/// The state of a [`Seed`].
pub(crate) enum SeedState {
    /// The manifest's own continuation, which has these parts.
    Kept(Vec<ObjectRef>),
    New {
        body: Vec<u8>,
        parts: Vec<Bytes>,
    },
}

impl Seed {
    pub(crate) fn copy_of(generation: Generation) -> Self {
        Self {
            generation,
            new: Vec::new(),
            is_agreed: false,
        }
    }

    /// A generation with the fields of `manifest`, but for its artifacts, its state and its log.
    pub(crate) fn new(
        mut manifest: Manifest,
        table: Table,
        state: SeedState,
        log: Option<Bytes>,
    ) -> Result<Self> {
        let mut new = Vec::new();
        let mut add = |bytes: Bytes| ObjectRef::of(new.push_mut(bytes));
        let parts = match state {
            SeedState::Kept(parts) => parts,
            SeedState::New { body, parts } => {
                let parts: Vec<_> = parts.into_iter().map(&mut add).collect();
                manifest.continuation =
                    add([manifest::encode_parts(&parts)?, body].concat().into());
                parts
            }
        };
        let mut names: Vec<_> = table.keys().cloned().collect();
        names.sort();
        manifest.indexes = match names.is_empty() {
            true => Vec::new(),
            false => vec![add(index::encode(&names, &table)?.into())],
        };
        manifest.log = log.into_iter().map(&mut add).collect();
        manifest.timeline = 0;
        let listed = Listed {
            cursor: manifest.cursor,
            manifest: add(manifest.encode()?.into()),
        };
        let generation = Generation {
            listed,
            manifest,
            parts,
            levels: Vec::new(),
            table,
        };
        Ok(Self {
            new,
            ..Self::copy_of(generation)
        })
    }

    /// Makes the empty folder `to` a durable root, and returns how many bytes had to be copied.
    /// Lengths are checked, and digests are left to the run that resumes it.
    pub(crate) fn plant(&self, from: &Root, to: &Root) -> Result<u64> {
        let (
            Generation {
                listed, manifest, ..
            },
            folder,
        ) = (&self.generation, to.join(OBJECTS));
        to.disk.create_dir(&folder).at("create", &folder)?;
        // The state comes first, since a live run is about to collect it.
        let mut shared: IndexSet<_> = self.generation.reach().collect();
        for bytes in &self.new {
            let object = ObjectRef::of(bytes);
            if shared.shift_remove(&object) {
                write_synced(to, &to.object(object.digest), Create::ReadOnly, bytes)?;
            }
        }
        let mut copied = 0;
        for &object in &shared {
            copied += share(from, object, &to.object(object.digest))?;
        }
        for &object in &shared {
            // The source may be a copy that is not on the disk yet.
            objects::sync_unread(to, object)?;
        }
        sync_dir(to, &folder)?;
        let current = Current {
            version: manifest.version,
            timeline: manifest.timeline,
            generations: vec![*listed],
            agreed: Vec::from_iter(self.is_agreed.then_some(listed.cursor)),
            ..Current::default()
        };
        write_synced(to, &to.join(CURRENT), Create::New, &current.encode()?)?;
        sync_dir(to, &to.path).map(|()| copied)
    }
}

/// A folder that is filled under another name, and then appears whole. Dropping it removes it.
pub(crate) struct Staging {
    target: Root,
    path: PathBuf,
    /// The folders in it that hold roots, and are none themselves.
    folders: IndexSet<PathBuf>,
}

impl Staging {
    /// Refuses a target that holds anything, and removes what killed forks to it have left.
    pub(crate) fn begin(target: &Root) -> Result<Self> {
        let (disk, path) = (&target.disk, &*target.path);
        let is_free = match optional(disk.stat(path)).at("look at", path)? {
            Some(stat) => stat.kind == Kind::Dir && disk.list(path).at("list", path)?.is_empty(),
            None => true,
        };
        let (Some(parent), Some(name), true) = (path.parent(), path.file_name(), is_free) else {
            return Err(Error::invalid(format!(
                "{} exists already; a fork needs a new or empty folder",
                path.display()
            )));
        };
        create_folders(target, parent)?;
        let prefix = format!(".{:.40}{STAGING_MARK}", name.to_string_lossy());
        let new_name = || Ok::<_, Error>(parent.join(format!("{prefix}{}", target.new_token()?)));
        for (name, _) in disk.list(parent).at("list", parent)? {
            if (name.to_str().and_then(|name| name.strip_prefix(&prefix))).is_some_and(is_token) {
                // Renamed first: a fork that is still at work must not publish what is left of it.
                let doomed = new_name()?;
                let removed = optional(disk.rename(&parent.join(name), &doomed));
                (removed.and_then(|_| disk.remove_tree(&doomed))).at("remove", &doomed)?;
            }
        }
        let staging = Self {
            target: target.clone(),
            path: new_name()?,
            folders: IndexSet::new(),
        };
        disk.create_dir(&staging.path).at("create", &staging.path)?;
        Ok(staging)
    }

    /// The empty folder at this path inside it.
    pub(crate) fn folder(&mut self, inside: &Path) -> Result<Root> {
        let mut path = self.path.clone();
        for name in inside {
            self.folders.insert(path.clone());
            path.push(name);
            // Never the staging folder itself, which a later fork may have taken away.
            self.target.disk.ensure_dir(&path).at("create", &path)?;
        }
        Root::new(&path, self.target.env())
    }

    pub(crate) fn publish(self) -> Result<()> {
        let Self { target, path, .. } = &self;
        (self.folders.iter()).try_for_each(|folder| sync_dir(target, folder))?;
        (target.disk.rename(path, &target.path)).at("put in place", &target.path)?;
        sync_parents(target)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be removed now goes with the next fork to this target.
        let _ = self.target.disk.remove_tree(&self.path);
    }
}

fn write_synced(root: &Root, path: &Path, mode: Create, bytes: &[u8]) -> Result<()> {
    let mut file = root.disk.create(path, mode).at("create", path)?;
    (file.write(bytes).and_then(|()| file.sync()))
        .and_then(|()| file.close())
        .at("write", path)
}

fn sync_dir(root: &Root, dir: &Path) -> Result<()> {
    match root.disk.sync_dir(dir) {
        Err(error) if is_unsupported(&error) => Ok(()),
        other => other.at("sync", dir),
    }
}
