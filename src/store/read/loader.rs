//! Loading a generation, and finding the newest one that is whole.

use std::collections::{BTreeSet, HashMap};

use super::classify::inspect;
use super::objects::{Settle, split_damage};
use crate::error::DamagedArtifact;
use crate::store::format::current::{Current, Listed};
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::index::{Level, Table};
use crate::store::format::layout::object_name;
use crate::store::format::manifest::Manifest;
use crate::store::format::version::Unreadable;
use crate::store::format::{index, manifest};
use crate::store::hashing;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::sys::pool::Pool;
use crate::{Damage, Error, Result, limits};

/// What a generation consists of, without the bytes.
#[derive(Clone)]
pub(crate) struct Generation {
    pub(crate) listed: Listed,
    pub(crate) manifest: Manifest,
    pub(crate) parts: Vec<ObjectRef>,
    pub(crate) levels: Vec<Level>,
    pub(crate) table: Table,
}

impl Generation {
    /// The objects that it names outside its table.
    pub(crate) fn frame(&self) -> impl Iterator<Item = ObjectRef> {
        let manifest = &self.manifest;
        [self.listed.manifest, manifest.job, manifest.continuation]
            .into_iter()
            .chain(self.parts.iter().copied())
            .chain(manifest.indexes.iter().copied())
    }

    /// Every object that it names, once for each time it is named.
    pub(crate) fn reach(&self) -> impl Iterator<Item = ObjectRef> {
        let artifacts = self.table.values().map(|entry| entry.at.object);
        self.frame().chain(artifacts)
    }
}

/// A generation of which every byte was verified.
pub(crate) struct Whole {
    pub(crate) generation: Generation,
    pub(crate) job: Buffer,
    /// The continuation's large parts.
    pub(crate) parts: Vec<Buffer>,
    continuation: Continuation,
}

impl Whole {
    /// The continuation, as it was given to the store.
    pub(crate) fn body(&self) -> &[u8] {
        &self.continuation.bytes[self.continuation.body_from..]
    }
}

struct Continuation {
    bytes: Buffer,
    body_from: usize,
}

/// Decides whether a generation belongs to this run, given its manifest and its job.
pub(crate) type Accept<'a> = &'a mut dyn FnMut(&Manifest, &[u8]) -> Result<()>;

/// Reads generations, and hashes an artifact that several of them share only once.
pub(crate) struct Loader<'a> {
    root: &'a Root,
    hashers: &'a Pool,
    settle: Settle,
    verified: BTreeSet<ObjectRef>,
    /// The generations that the last search passed over, and why.
    pub(crate) passed_over: Vec<(u64, Vec<Damage>)>,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(root: &'a Root, hashers: &'a Pool, settle: Settle) -> Self {
        Self {
            root,
            hashers,
            settle,
            verified: BTreeSet::new(),
            passed_over: Vec::new(),
        }
    }

    /// The newest whole generation, or `None` if none is listed. Only proof of damage makes it
    /// try an older one.
    pub(crate) fn newest(&mut self, current: &Current, accept: Accept) -> Result<Option<Whole>> {
        self.passed_over.clear();
        for &listed in &current.generations {
            match split_damage(self.whole(listed, accept))? {
                Ok(whole) => return Ok(Some(whole)),
                Err(damage) => self.passed_over.push((listed.cursor, damage)),
            }
        }
        self.refuse_damage(&self.passed_over).map(|()| None)
    }

    /// Fails with all that is wrong with these generations, if anything is.
    pub(crate) fn refuse_damage(&self, passed_over: &[(u64, Vec<Damage>)]) -> Result<()> {
        let mut files = BTreeSet::new();
        let all = passed_over.iter().flat_map(|(_, damage)| damage);
        let damage: Vec<_> = all.filter(|d| files.insert(&d.file)).cloned().collect();
        match damage.is_empty() {
            true => Ok(()),
            false => Err(self.root.corrupt(damage)),
        }
    }

    /// Reads what a generation consists of, without verifying its data.
    pub(crate) fn outline(&self, listed: Listed) -> Result<Generation> {
        Ok(self.expand(listed, self.manifest(listed)?)?.0)
    }

    /// A generation's manifest and its job, which say whose it is.
    pub(crate) fn label(&self, listed: Listed) -> Result<(Manifest, Buffer)> {
        let manifest = self.manifest(listed)?;
        let (job, ()) = self.parse(manifest.job, "the identity and the plan", |_| Ok(()))?;
        Ok((manifest, job))
    }

    pub(crate) fn whole(&mut self, listed: Listed, accept: Accept) -> Result<Whole> {
        let (manifest, job) = self.label(listed)?;
        accept(&manifest, &job)?;
        let (generation, continuation) = self.expand(listed, manifest)?;

        let objects = generation.table.values().map(|entry| entry.at.object);
        let objects: BTreeSet<_> = objects.filter(|o| !self.verified.contains(o)).collect();
        let (root, settle) = (self.root, self.settle);
        let read = |part: &ObjectRef| root.read(Location::whole(*part), settle);
        let verify = |object: &ObjectRef| (*object, root.verify(*object, settle));
        let parts = self.hashers.map(&generation.parts, read);
        let checks = self.hashers.map(&Vec::from_iter(objects), verify);

        let (mut buffers, mut damage) = (Vec::new(), Vec::new());
        for part in parts {
            match split_damage(in_role(part, "part of the continuation"))? {
                Ok(buffer) => buffers.push(buffer),
                Err(found) => damage.extend(found),
            }
        }
        for (object, check) in checks {
            match split_damage(check)? {
                Ok(()) => drop(self.verified.insert(object)),
                Err(found) => damage.extend(found),
            }
        }
        if !damage.is_empty() {
            name_artifacts(&mut damage, &generation.table);
            return Err(root.corrupt(damage));
        }
        Ok(Whole {
            generation,
            job,
            parts: buffers,
            continuation,
        })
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

    fn expand(&self, listed: Listed, manifest: Manifest) -> Result<(Generation, Continuation)> {
        let (bytes, (parts, body_len)) =
            self.parse(manifest.continuation, "the continuation", |bytes| {
                manifest::decode_parts(bytes).map(|(parts, body)| (parts, body.len()))
            })?;
        let body_from = bytes.len() - body_len;

        let (mut table, mut levels) = (Table::new_sync(), Vec::new());
        for &object in &manifest.indexes {
            let apply = |bytes: &[u8]| index::apply(bytes, &mut table);
            let (_, names) = self.parse(object, "an index of artifacts", apply)?;
            levels.push(Level { object, names });
        }
        if table.size() > limits::ARTIFACTS {
            let problem = "names more artifacts than the limit";
            return Err(self.root.damaged(listed.manifest.digest, problem));
        }
        let generation = Generation {
            listed,
            manifest,
            parts,
            levels,
            table,
        };
        Ok((generation, Continuation { bytes, body_from }))
    }

    fn parse<T>(
        &self,
        object: ObjectRef,
        role: &str,
        parse: impl FnOnce(&[u8]) -> Result<T, Unreadable>,
    ) -> Result<(Buffer, T)> {
        let read = self.root.read(Location::whole(object), self.settle);
        let parsed = read.and_then(|bytes| match parse(&bytes) {
            Ok(parsed) => Ok((bytes, parsed)),
            Err(why) => Err(self.root.unreadable(&object_name(object.digest), why)),
        });
        in_role(parsed, role)
    }
}

/// Says what a damaged file is to its generation.
fn in_role<T>(mut result: Result<T>, role: &str) -> Result<T> {
    if let Err(Error::Corrupt { damage, .. }) = &mut result {
        for damage in damage {
            damage.role = Some(role.to_owned());
        }
    }
    result
}

/// Lists with each damaged object the artifacts that lie in it, earliest step first.
pub(crate) fn name_artifacts(damage: &mut [Damage], table: &Table) {
    let files = damage.iter().map(|damage| damage.file.clone());
    let positions: HashMap<_, _> = files.zip(0..).collect();
    for (name, entry) in table {
        if let Some(&position) = positions.get(&object_name(entry.at.object.digest)) {
            let damage: &mut Damage = &mut damage[position];
            damage.artifacts.push(DamagedArtifact {
                name: name.to_string(),
                step: entry.step,
                step_name: None,
            });
        }
    }
    for damage in damage.iter_mut() {
        (damage.artifacts).sort_by(|a, b| (a.step, &a.name).cmp(&(b.step, &b.name)));
    }
    damage.sort_by_key(|damage| damage.artifacts.first().map(|artifact| artifact.step));
}

/// What a search for the newest whole generation found.
pub(crate) struct Found {
    pub(crate) whole: Whole,
    /// The newer generations that are damaged, newest first.
    pub(crate) passed_over: Vec<(u64, Vec<Damage>)>,
}

/// Reads the newest whole generation without a lease, while a writer may be at work.
pub(crate) fn read_newest(root: &Root) -> Result<Option<Found>> {
    let hashers = hashing::pool(root.host.cores())?;
    let mut loader = Loader::new(root, &hashers, Settle::No);
    let mut listed = inspect(root)?;
    while let Some(current) = listed {
        let found = loader.newest(&current, &mut |_, _| Ok(()));
        if found.is_err() || !loader.passed_over.is_empty() {
            // What looks like damage may be a writer collecting what it has since replaced.
            listed = inspect(root)?;
            if listed.as_ref() != Some(&current) {
                continue;
            }
        }
        let passed_over = loader.passed_over;
        return Ok(found?.map(|whole| Found { whole, passed_over }));
    }
    Ok(None)
}
