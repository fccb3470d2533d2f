//! A generation: the objects that one commit names.

use std::collections::HashMap;

use super::current::Listed;
use super::digest::ObjectRef;
use super::index::{Level, Table};
use super::layout::object_name;
use super::manifest::Manifest;
use crate::Damage;
use crate::error::DamagedArtifact;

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
        frame(self.listed, &self.manifest, &self.parts)
    }

    /// Every object that it names, once for each time it is named.
    pub(crate) fn reach(&self) -> impl Iterator<Item = ObjectRef> {
        let artifacts = self.table.values().map(|entry| entry.at.object);
        self.frame().chain(artifacts)
    }
}

/// The objects that a generation names outside its table.
pub(crate) fn frame(
    listed: Listed,
    manifest: &Manifest,
    parts: &[ObjectRef],
) -> impl Iterator<Item = ObjectRef> {
    [listed.manifest, manifest.job, manifest.continuation]
        .into_iter()
        .chain(parts.iter().copied())
        .chain(manifest.indexes.iter().chain(&manifest.log).copied())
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
