//! Finding content whose object is gone. A handle may be older than the compaction of its pack.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use super::classify::inspect;
use super::outlines::changes;
use crate::Result;
use crate::store::format::current::Current;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::root::Root;
use crate::sys::sync::lock;

/// Remembers what the retained generations name, until `CURRENT` changes.
#[derive(Default)]
pub(crate) struct Locator(Mutex<Retained>);

#[derive(Default)]
struct Retained {
    current: Option<Current>,
    objects: HashSet<ObjectRef>,
    /// The newest place of each artifact's content.
    places: HashMap<ObjectRef, Location>,
    /// Whether a generation could not be read.
    has_gaps: bool,
}

impl Locator {
    /// Where a retained generation has the content that was at `at`. `None` if it is certain that
    /// none has it.
    pub(crate) fn locate(&self, root: &Root, at: Location) -> Result<Option<Location>> {
        let (mut retained, mut current) = (lock(&self.0), inspect(root)?);
        while retained.current != current || retained.has_gaps {
            *retained = Retained::read(root, current);
            // A generation may itself have been collected while it was read.
            current = inspect(root)?;
            if !retained.has_gaps || retained.current == current {
                break;
            }
        }
        let own = retained.objects.contains(&at.object).then_some(at);
        let moved = retained.places.get(&at.content).copied();
        Ok(own.or(moved).or(retained.has_gaps.then_some(at)))
    }
}

impl Retained {
    fn read(root: &Root, current: Option<Current>) -> Self {
        let mut retained = Self::default();
        let listed = current.as_ref().map_or(&[][..], |c| &c.generations);
        for change in changes(root, listed) {
            let Ok(change) = change else {
                retained.has_gaps = true;
                continue;
            };
            retained.objects.extend(change.added());
            let places = change.artifacts.iter().map(|at| (at.content, *at));
            retained.places.extend(places);
        }
        Self {
            current,
            ..retained
        }
    }
}
