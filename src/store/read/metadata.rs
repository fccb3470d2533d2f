//! Reading what a generation consists of: its manifest, its job, its continuation and its indexes.
//! Each of these is checked against its digest. The data that they name is not read.

use super::objects;
use super::objects::Fsync;
use crate::store::format::current::Listed;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::generation::Generation;
use crate::store::format::index::{Level, Table};
use crate::store::format::layout::object_name;
use crate::store::format::manifest::Manifest;
use crate::store::format::version::Unreadable;
use crate::store::format::{index, manifest};
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::{Error, Result, limits};

/// A generation's manifest and its job, which say whose it is.
pub(crate) struct Label {
    pub(crate) manifest: Manifest,
    pub(crate) job: Buffer,
}

/// A continuation object: a list of large parts, and then a body.
pub(crate) struct Continuation {
    pub(super) parts: Vec<ObjectRef>,
    bytes: Buffer,
    body_from: usize,
}

impl Continuation {
    pub(crate) fn part_lens(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.len as usize).collect()
    }

    /// The body, as it was given to the store.
    pub(crate) fn body(&self) -> &[u8] {
        &self.bytes[self.body_from..]
    }
}

/// What a listed generation consists of.
pub(crate) fn outline(root: &Root, listed: Listed) -> Result<Generation> {
    let reader = MetadataReader::new(root, Fsync::No);
    Ok(reader.expand(listed, reader.manifest(listed)?)?.0)
}

#[derive(Clone, Copy)]
pub(crate) struct MetadataReader<'a> {
    pub(super) root: &'a Root,
    pub(super) fsync: Fsync,
}

impl<'a> MetadataReader<'a> {
    pub(crate) fn new(root: &'a Root, fsync: Fsync) -> Self {
        Self { root, fsync }
    }

    pub(crate) fn manifest(&self, listed: Listed) -> Result<Manifest> {
        let role = format!("the manifest after {} steps", listed.cursor);
        let parsed = self.parse(listed.manifest, &role, |bytes| {
            let manifest = Manifest::decode(bytes)?;
            match manifest.cursor == listed.cursor {
                true => Ok(manifest),
                false => Err(format!("has cursor {}", manifest.cursor).into()),
            }
        })?;
        Ok(parsed.1)
    }

    pub(crate) fn label(&self, listed: Listed) -> Result<Label> {
        let manifest = self.manifest(listed)?;
        let (job, ()) = self.parse(manifest.job, "the identity and the plan", |_| Ok(()))?;
        Ok(Label { manifest, job })
    }

    pub(super) fn continuation(&self, manifest: &Manifest) -> Result<Continuation> {
        let (bytes, (parts, body_len)) =
            self.parse(manifest.continuation, "the continuation", |bytes| {
                manifest::decode_parts(bytes).map(|(parts, body)| (parts, body.len()))
            })?;
        Ok(Continuation {
            parts,
            body_from: bytes.len() - body_len,
            bytes,
        })
    }

    /// Follows a manifest to its continuation and its indexes.
    pub(super) fn expand(
        &self,
        listed: Listed,
        manifest: Manifest,
    ) -> Result<(Generation, Continuation)> {
        let continuation = self.continuation(&manifest)?;
        let (mut table, mut levels) = (Table::new_sync(), Vec::new());
        for &object in &manifest.indexes {
            levels.push(self.apply_index(object, &mut table)?);
        }
        self.check_count(listed, &table)?;
        let generation = Generation {
            listed,
            manifest,
            parts: continuation.parts.clone(),
            levels,
            table,
        };
        Ok((generation, continuation))
    }

    pub(super) fn apply_index(&self, object: ObjectRef, table: &mut Table) -> Result<Level> {
        let apply = |bytes: &[u8]| index::apply(bytes, table);
        let (_, names) = self.parse(object, "an index of artifacts", apply)?;
        Ok(Level { object, names })
    }

    pub(super) fn check_count(&self, listed: Listed, table: &Table) -> Result<()> {
        if table.size() > limits::ARTIFACTS {
            let problem = "names more artifacts than the limit";
            return Err(self.root.damaged(listed.manifest.digest, problem));
        }
        Ok(())
    }

    fn parse<T>(
        &self,
        object: ObjectRef,
        role: &str,
        parse: impl FnOnce(&[u8]) -> Result<T, Unreadable>,
    ) -> Result<(Buffer, T)> {
        let read = objects::read(self.root, Location::whole(object), self.fsync);
        let parsed = read.and_then(|bytes| match parse(&bytes) {
            Ok(parsed) => Ok((bytes, parsed)),
            Err(why) => Err(self.root.unreadable(&object_name(object.digest), why)),
        });
        in_role(parsed, role)
    }
}

/// Says what a damaged file is to its generation.
pub(super) fn in_role<T>(mut result: Result<T>, role: &str) -> Result<T> {
    if let Err(Error::Corrupt { damage, .. }) = &mut result {
        for damage in damage {
            damage.role = Some(role.to_owned());
        }
    }
    result
}
