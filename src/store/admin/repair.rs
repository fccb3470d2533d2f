//! Finding the generations of a root that has lost its `CURRENT`.

use std::cmp::Reverse;

use super::rewind::{NewHead, note_rewind};
use crate::error::IoContext;
use crate::store::format::current::{Current, Listed, Rewound};
use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::format::manifest;
use crate::store::format::manifest::Manifest;
use crate::store::read::objects;
use crate::store::read::objects::{Fsync, split_damage};
use crate::store::read::verify::Verifier;
use crate::store::root::Root;
use crate::store::write::leased_root::LeasedRoot;
use crate::{Damage, Result};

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

/// Every generation in `objects/`, the most recent first.
pub(crate) fn find_candidates(leased: &LeasedRoot) -> Result<Vec<Candidate>> {
    let mut verifier = Verifier::new(&leased.root, &leased.hashers, Fsync::No);
    let mut found = Vec::new();
    for digest in leased.root.objects()? {
        if let Some(mut candidate) = as_manifest(&leased.root, digest)? {
            let verified = split_damage(verifier.verify(candidate.listed))?;
            candidate.damage = verified.err().unwrap_or_default();
            found.push(candidate);
        }
    }
    found.sort_by_key(|Candidate { manifest: m, .. }| Reverse((m.timeline, m.cursor, m.time_ms)));
    Ok(found)
}

fn as_manifest(root: &Root, digest: Digest) -> Result<Option<Candidate>> {
    let (path, disk) = (root.object(digest), &root.disk);
    if !manifest::begins(&disk.read_prefix(&path, 64).at("read", &path)?) {
        return Ok(None);
    }
    let object = ObjectRef {
        digest,
        len: disk.stat(&path).at("look at", &path)?.len,
    };
    let bytes = split_damage(objects::read(root, Location::whole(object), Fsync::No))?;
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

/// The picked one of the whole candidates as the head and, to fall back to, those that came before it.
pub(crate) fn prepare_repair(
    leased: &LeasedRoot,
    candidates: &[Candidate],
    picked: usize,
) -> Result<NewHead> {
    let timeline = candidates.iter().map(|c| c.manifest.timeline).max();
    let timeline = timeline.unwrap_or(0);
    // The record of rewinds is lost. The last went at least as far back as its commits show.
    let since = (candidates.iter()).filter(|c| timeline > 0 && c.manifest.timeline == timeline);
    let to = since.map(|c| c.listed.cursor.saturating_sub(1)).min();
    let mut listing = Current {
        timeline,
        rewinds: Vec::from_iter(to.map(|to| Rewound { timeline, to })),
        ..Current::default()
    };
    // To take the newest that is left gives nothing up: a mirror may still be ahead.
    if let Some(older) = candidates.get(picked).filter(|_| picked > 0) {
        note_rewind(&mut listing, older.listed.cursor);
    }
    for Candidate { listed, .. } in candidates.iter().skip(picked) {
        if (listing.generations.last()).is_none_or(|newer| listed.cursor < newer.cursor) {
            listing.generations.push(*listed);
        }
    }
    NewHead::verify(leased, listing)
}
