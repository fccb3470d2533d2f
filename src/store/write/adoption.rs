//! Taking over artifacts from other roots, with no commit, as a rank does that was resharded.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;
use std::sync::Arc;

use super::batch::{Batch, Item};
use super::draft::{Changes, Source};
use super::leased_root::LeasedRoot;
use crate::Result;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::gaps::Gap;
use crate::store::format::index::Table;
use crate::store::read::objects;
use crate::store::root::Root;
use crate::store::transfer::share;

/// What takes the place of a head, as far as its artifacts go.
pub(super) struct Adopted {
    pub(super) cursor: u64,
    pub(super) table: Table,
    pub(super) gaps: Vec<Gap>,
}

/// Makes the artifacts durable in `objects/`, and says where each lies. `lender` names the root that
/// has the object of a handle.
pub(super) fn store<'a>(
    leased: &LeasedRoot,
    mut batch: Batch,
    changes: &mut Changes,
    lender: impl Fn(ObjectRef) -> Result<&'a Root>,
) -> Result<Vec<Location>> {
    let mut shared = HashMap::new();
    for source in changes.sources_mut() {
        if let Source::Placed { at, spool } = source
            && !batch.has(at.object.digest)
        {
            if let Vacant(slot) = shared.entry(at.object) {
                let temp = slot.insert(Arc::new(leased.workspace().reserve("shared")));
                share(lender(at.object)?, at.object, &temp.path)?;
            }
            *spool = shared.get(&at.object).cloned();
        }
    }
    let items = changes.puts.values().map(|put| Item {
        source: &put.source,
        artifact: true,
        before: None,
    });
    let places = batch.place(&items.collect::<Vec<_>>())?;
    for (digest, (_, temp)) in &batch.finish()? {
        temp.move_to(&leased.root.object(*digest))?;
    }
    for object in shared.into_keys() {
        objects::sync_unread(&leased.root, object)?;
    }
    leased.sync_objects().map(|()| places)
}
