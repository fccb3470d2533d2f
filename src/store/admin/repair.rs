//! An operator's changes to a root. Each holds the lease, and publishes as a resume does.

use std::cmp::Reverse;

use bytes::Bytes;

use crate::error::IoContext;
use crate::store::format::current::{Listed, Rewound};
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::manifest;
use crate::store::format::manifest::Manifest;
use crate::store::gc::retention::Retention;
use crate::store::lease::refuse_locked;
use crate::store::read::artifact_reader::Shelf;
use crate::store::read::classify::{inspect, inspect_as_writer};
use crate::store::read::loader::Loader;
use crate::store::read::objects::{Settle, split_damage};
use crate::store::read::scratch::Strangers;
use crate::store::root::Root;
use crate::store::write::leased_root::{Standing, Writer};
use crate::{Damage, Digest, Error, Result};

/// No commit follows, so retention never acts.
const KEEP_ALL: Retention = Retention {
    keep_last: usize::MAX,
    keep_every: None,
};

/// A generation that a search of `objects/` found.
pub(crate) struct Candidate {
    listed: Listed,
    pub(crate) manifest: Manifest,
    /// Empty if it is whole.
    pub(crate) damage: Vec<Damage>,
}

impl Candidate {
    pub(crate) fn digest(&self) -> Digest {
        self.listed.manifest.digest
    }
}

impl Writer {
    /// Takes the lease of a root that exists.
    pub(crate) fn for_operator(root: &Root) -> Result<Self> {
        Self::open(&root.path, root.env(), KEEP_ALL)
    }

    /// Takes it for routine work, as from cron, which must not cost a suspended job its place.
    pub(crate) fn for_upkeep(root: &Root) -> Result<Self> {
        refuse_locked(root)?;
        Self::for_operator(root)
    }

    /// Takes the lease of a root whose `CURRENT` is damaged.
    pub(crate) fn for_repair(root: &Root) -> Result<Self> {
        let check = |current| match split_damage(current)? {
            Err(_) => Ok(()),
            Ok(None) => Err(root.absent()),
            Ok(Some(_)) => Err(Error::invalid(format!(
                "{} needs no repair: its CURRENT is whole",
                root.path.display()
            ))),
        };
        check(inspect(root))?;
        let mut writer = Self::with_lease(root.clone(), KEEP_ALL)?;
        // Again behind the fence: another repair may have come first.
        check(inspect_as_writer(writer.workspace()))?;
        writer.sync_root_and_parents()?;
        Ok(writer)
    }

    /// Removes unreachable objects and old scratch space. Taking the lease removed the rest.
    pub(crate) fn tidy(&mut self) -> Result<()> {
        Shelf::for_writer(self).remove_old_scratch(Strangers::Keep);
        if let Some(&(head, _)) = self.retained.first() {
            let loader = Loader::new(&self.root, &self.hashers, Settle::No);
            match split_damage(loader.outline(head))? {
                Ok(head) => self.count_generations(0, head),
                Err(_) => return Ok(()),
            }
        }
        self.begin(Bytes::new())
    }

    /// Verifies the generation at `cursor`, for [`Writer::publish_as_head`].
    pub(crate) fn prepare_rewind(&mut self, cursor: u64) -> Result<()> {
        self.retained.retain(|(listed, _)| listed.cursor <= cursor);
        self.note_rewind(cursor);
        self.verify_head()
    }

    fn note_rewind(&mut self, to: u64) {
        let timeline = self.timeline.saturating_add(1);
        self.rewinds.push(Rewound { timeline, to });
        // Never emptied, or the ranks could start at 0.
        let agreed = &mut self.pins.agreed;
        agreed
            .iter_mut()
            .for_each(|cursor| *cursor = to.min(*cursor));
        agreed.dedup();
    }

    /// Every generation in `objects/`, the most recent first.
    pub(crate) fn candidates(&self) -> Result<Vec<Candidate>> {
        let mut loader = Loader::new(&self.root, &self.hashers, Settle::No);
        let mut found = Vec::new();
        for digest in self.root.objects()? {
            if let Some(mut candidate) = self.as_manifest(digest)? {
                let whole = split_damage(loader.whole(candidate.listed, &mut |_, _| Ok(())))?;
                candidate.damage = whole.err().unwrap_or_default();
                found.push(candidate);
            }
        }
        found.sort_by_key(|Candidate { manifest: m, .. }| {
            Reverse((m.timeline, m.cursor, m.time_ms))
        });
        Ok(found)
    }

    fn as_manifest(&self, digest: Digest) -> Result<Option<Candidate>> {
        let (path, disk) = (self.root.object(digest), &self.root.disk);
        if !manifest::begins(&disk.read_prefix(&path, 64).at("read", &path)?) {
            return Ok(None);
        }
        let object = ObjectRef {
            digest,
            len: disk.stat(&path).at("look at", &path)?.len,
        };
        let bytes = split_damage(self.root.read(Location::whole(object), Settle::No))?;
        let manifest = bytes.ok().and_then(|bytes| Manifest::decode(&bytes).ok());
        Ok(manifest.map(|manifest| {
            let listed = Listed {
                cursor: manifest.cursor,
                manifest: object,
            };
            Candidate {
                listed,
                manifest,
                damage: Vec::new(),
            }
        }))
    }

    /// Lists the picked one of the whole candidates and, to fall back to, those that came before it.
    pub(crate) fn prepare_repair(&mut self, candidates: &[Candidate], picked: usize) -> Result<()> {
        self.timeline = candidates
            .iter()
            .map(|c| c.manifest.timeline)
            .max()
            .unwrap_or(0);
        // The record of rewinds is lost. The last went at least as far back as its commits show.
        let timeline = self.timeline;
        let since = candidates
            .iter()
            .filter(|c| timeline > 0 && c.manifest.timeline == timeline);
        let to = since.map(|c| c.listed.cursor.saturating_sub(1)).min();
        self.rewinds.extend(to.map(|to| Rewound { timeline, to }));
        // To take the newest that is left gives nothing up: a mirror may still be ahead.
        if let Some(older) = candidates.get(picked).filter(|_| picked > 0) {
            self.note_rewind(older.listed.cursor);
        }
        for Candidate { listed, .. } in candidates.iter().skip(picked) {
            if self
                .retained
                .last()
                .is_none_or(|(newer, _)| listed.cursor < newer.cursor)
            {
                self.retained.push((*listed, Standing::Unread));
            }
        }
        self.verify_head()
    }

    fn verify_head(&mut self) -> Result<()> {
        let found = self
            .resume(&mut |_, _| Ok(()))?
            .ok_or_else(|| self.root.absent())?;
        match found.passed_over.into_iter().next() {
            Some((_, damage)) => Err(self.root.corrupt(damage)),
            None => Ok(()),
        }
    }

    /// Publishes what was prepared on a new timeline, and collects the rest.
    pub(crate) fn publish_as_head(&mut self) -> Result<()> {
        // While a damaged one is listed, nothing would be collected.
        self.retained
            .retain(|(_, standing)| *standing != Standing::PassedOver);
        self.timeline = self.timeline.saturating_add(1);
        self.begin(Bytes::new())
    }
}
