//! Reading any retained generation of a root, not only the newest.

use super::classify::{inspect, inspect_after_damage};
use super::metadata::{MetadataReader, outline};
use super::objects;
use super::objects::Fsync;
use crate::store::format::current::{Current, Listed};
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::generation::Generation;
use crate::store::format::index::Table;
use crate::store::format::layout::object_name;
use crate::store::format::manifest::Manifest;
use crate::store::hashing;
use crate::store::ranks::no_root;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::sys::pool::Pool;
use crate::{Error, Result, events};

/// The generations that a root listed when it was opened. It takes no lease, so a generation
/// that a writer has collected since reads as damaged.
pub(crate) struct History {
    pub(crate) root: Root,
    pub(crate) hashers: Pool,
    pub(crate) current: Current,
}

/// Whether the large parts of a continuation are read, or stand as zeros.
#[derive(Clone, Copy)]
pub(crate) enum Parts {
    Read,
    Blank,
}

impl History {
    /// A folder that is absent or new has an empty history.
    pub(crate) fn open(root: Root) -> Result<Self> {
        Self::of(inspect(&root)?.unwrap_or_default(), root)
    }

    /// A folder that is no root is an error.
    pub(crate) fn open_existing(root: Root) -> Result<Self> {
        Self::of(inspect(&root)?.ok_or_else(|| no_root(&root))?, root)
    }

    /// Like [`History::open_existing`], but it starts no threads: for a reader of manifests alone.
    pub(crate) fn open_serial(root: Root) -> Result<Self> {
        Ok(Self {
            current: inspect(&root)?.ok_or_else(|| no_root(&root))?,
            hashers: hashing::pool(0)?,
            root,
        })
    }

    fn of(current: Current, root: Root) -> Result<Self> {
        Ok(Self {
            current,
            hashers: hashing::pool(root.host.cores())?,
            root,
        })
    }

    pub(crate) fn root(&self) -> &Root {
        &self.root
    }

    /// The cursors of the generations, oldest first.
    pub(crate) fn cursors(&self) -> Vec<u64> {
        self.current.cursors().rev().collect()
    }

    /// Whether it records a generation that all ranks held.
    pub(crate) fn has_agreed(&self) -> bool {
        !self.current.agreed.is_empty()
    }

    /// Whether it records that all ranks held this cursor, or a later one.
    pub(crate) fn is_agreed(&self, cursor: u64) -> bool {
        self.current.agreed.first() >= Some(&cursor)
    }

    /// What a generation consists of. Its artifacts and large parts are not read.
    pub(crate) fn outline(&self, cursor: u64) -> Result<Generation> {
        outline(&self.root, self.listed(cursor)?)
    }

    pub(crate) fn manifest(&self, cursor: u64) -> Result<Manifest> {
        MetadataReader::new(&self.root, Fsync::No).manifest(self.listed(cursor)?)
    }

    /// The artifacts of a generation, which can be read though its state is damaged.
    pub(crate) fn table(&self, manifest: &Manifest) -> Result<Table> {
        let (reader, mut table) = (
            MetadataReader::new(&self.root, Fsync::No),
            Table::new_sync(),
        );
        for &index in &manifest.indexes {
            reader.apply_index(index, &mut table)?;
        }
        Ok(table)
    }

    pub(crate) fn job(&self, manifest: &Manifest) -> Result<Buffer> {
        objects::read(&self.root, Location::whole(manifest.job), Fsync::No)
    }

    /// Gives a continuation's body and parts to `decode`, whose error says what is malformed.
    pub(crate) fn continuation<T>(
        &self,
        manifest: &Manifest,
        wanted: Parts,
        decode: impl FnOnce(&[u8], Vec<Buffer>) -> Result<T, String>,
    ) -> Result<T> {
        let read =
            |object: &ObjectRef| objects::read(&self.root, Location::whole(*object), Fsync::No);
        let continuation = MetadataReader::new(&self.root, Fsync::No).continuation(manifest)?;
        let parts = &continuation.parts;
        let parts = match wanted {
            Parts::Read => self.hashers.map(parts, read),
            // Pages that are never touched cost nothing.
            Parts::Blank => parts
                .iter()
                .map(|part| Buffer::zeroed(part.len as usize))
                .collect(),
        };
        let file = object_name(manifest.continuation.digest);
        decode(
            continuation.body(),
            parts.into_iter().collect::<Result<_>>()?,
        )
        .map_err(|why| self.root.unreadable(&file, why.into()))
    }

    /// Whether `CURRENT` has changed since the history was opened, which explains a failed read.
    pub(crate) fn is_stale(&self) -> Result<bool> {
        let now = inspect_after_damage(&self.root, &self.current)?;
        Ok(now.unwrap_or_default() != self.current)
    }

    /// Like [`History::is_stale`], when no read has failed. It does not wait for a cache.
    pub(crate) fn has_changed(&self) -> Result<bool> {
        Ok(inspect(&self.root)?.unwrap_or_default() != self.current)
    }

    pub(crate) fn listed(&self, cursor: u64) -> Result<Listed> {
        let all = &self.current.generations;
        let position = all.binary_search_by(|listed| cursor.cmp(&listed.cursor));
        position.map(|position| all[position]).map_err(|_| {
            let root = self.root.path.display();
            let retained: Vec<_> = self.current.cursors().collect();
            let retained = if retained.is_empty() {
                "none".into()
            } else {
                events::list(&retained)
            };
            Error::not_found(format!(
                "{root} holds no checkpoint after {cursor} steps; it retains {retained}"
            ))
        })
    }
}
