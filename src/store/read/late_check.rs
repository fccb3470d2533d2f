//! Verifying the artifacts of a resumed generation after the loop has gone on.
//!
//! No commit begins before this has ended. So every generation that a run adds is whole, and those
//! to fall back to stay until the resumed one is known to be.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};

use super::objects;
use super::objects::{Fsync, split_damage};
use crate::events::Event;
use crate::store::format::digest::{Digest, ObjectRef};
use crate::store::format::generation::{Generation, name_artifacts};
use crate::store::hashing;
use crate::store::journal::Journal;
use crate::store::root::Root;
use crate::sys::host::Task;
use crate::sys::sync::lock;
use crate::{Damage, Result, events};

/// The event that makes the next resume verify everything first, and so fall back.
const LATE_DAMAGE: &str = "checkpoint_late_damage";
/// How many objects are verified, and then fetched, at a time.
const GROUP: usize = 64;

/// Fetches objects into the root, and returns those that arrived. It gives up once the flag is set.
pub(crate) type Fetch =
    Arc<dyn Fn(&[ObjectRef], &Arc<AtomicBool>) -> Result<BTreeSet<Digest>> + Send + Sync>;

/// What a resume needs in order to put the artifacts off.
#[derive(Clone)]
pub(crate) struct Lazily {
    pub(crate) journal: Arc<Journal>,
    /// The objects that `fetch` can bring, which need not be in the root yet.
    pub(crate) fetchable: Arc<BTreeSet<Digest>>,
    pub(crate) fetch: Option<Fetch>,
}

pub(crate) struct LateCheck {
    /// It has a record of damage of its own, since a missing object is no damage here.
    root: Root,
    cancelled: Arc<AtomicBool>,
    generation: Generation,
    lazily: Lazily,
    /// The objects that nobody has hashed yet.
    left: Mutex<BTreeSet<ObjectRef>>,
    /// Locked while they are gone through.
    running: Mutex<()>,
    thread: Mutex<Option<Task>>,
    /// So that each outcome is reported once.
    passed: Once,
    failed: Once,
}

impl LateCheck {
    pub(super) fn new(
        root: &Root,
        generation: &Generation,
        objects: impl IntoIterator<Item = ObjectRef>,
        lazily: Lazily,
    ) -> Self {
        let cancelled = Arc::<AtomicBool>::default();
        Self {
            root: Root {
                disk: root.env().aborting_on(cancelled.clone()).disk,
                health: Arc::default(),
                ..root.clone()
            },
            cancelled,
            generation: generation.clone(),
            lazily,
            left: Mutex::new(objects.into_iter().collect()),
            running: Mutex::default(),
            thread: Mutex::default(),
            passed: Once::new(),
            failed: Once::new(),
        }
    }

    /// Whether such a check has found damage in this root since its last commit.
    pub(crate) fn has_failed_in(root: &Root) -> bool {
        let decides = |event: &serde_json::Value| {
            event["event"] == LATE_DAMAGE || event["event"] == "checkpoint_committed"
        };
        Journal::last(root, decides).is_some_and(|event| event["event"] == LATE_DAMAGE)
    }

    /// Begins the check in the background, unless it has begun. `on_damage` hears of each damaged
    /// object. Any error comes again from [`LateCheck::finish`].
    pub(crate) fn start(self: &Arc<Self>, on_damage: impl Fn(Digest) + Send + 'static) {
        lock(&self.thread).get_or_insert_with(|| {
            let check = self.clone();
            let work = move || {
                if let Ok(Err(_)) = split_damage(check.finish()) {
                    check.root.health.suspects().into_iter().for_each(on_damage);
                }
            };
            let thread = self.root.host.spawn("stepkeep-verify", Box::new(work));
            thread.unwrap_or_default()
        });
    }

    /// Ends the check, and waits for its thread.
    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
        let thread = lock(&self.thread).replace(Task::default());
        drop(thread);
    }

    /// Returns once every object is whole. It can be called again after an error.
    pub(crate) fn finish(&self) -> Result<()> {
        let _running = lock(&self.running);
        let left: Vec<_> = lock(&self.left).iter().copied().collect();
        let hashers = hashing::pool(self.root.host.cores())?;
        for group in left.chunks(GROUP) {
            let mut damaged = Vec::new();
            for (object, found) in group.iter().zip(hashers.map(group, |o| self.check(*o))) {
                damaged.extend(split_damage(found)?.err().map(|damage| (*object, damage)));
            }
            self.mend(damaged)?;
        }
        self.passed.call_once(|| {
            let cursor = self.generation.listed.cursor;
            let message = format!("verified the artifacts of {cursor} steps");
            (self.lazily.journal).record(&Event::new("checkpoint_verified", cursor, message));
        });
        Ok(())
    }

    fn check(&self, object: ObjectRef) -> Result<()> {
        if self.is_left(object) {
            objects::verify(&self.root, object, Fsync::No)?;
            self.note_whole(object);
        }
        Ok(())
    }

    fn is_left(&self, object: ObjectRef) -> bool {
        lock(&self.left).contains(&object)
    }

    pub(super) fn note_whole(&self, object: ObjectRef) {
        lock(&self.left).remove(&object);
    }

    /// For a reader that has met damage. Returns whether the object is worth reading again, and
    /// fails if it cannot be made whole.
    pub(super) fn heal(&self, object: ObjectRef, damage: Vec<Damage>) -> Result<bool> {
        if !self.is_left(object) || self.cancelled.load(Ordering::SeqCst) {
            return Ok(false);
        }
        self.mend(vec![(object, damage)]).map(|()| true)
    }

    fn mend(&self, mut damaged: Vec<(ObjectRef, Vec<Damage>)>) -> Result<()> {
        if let Some(fetch) = self.lazily.fetch.as_ref().filter(|_| !damaged.is_empty()) {
            let objects: Vec<_> = damaged.iter().map(|(object, _)| *object).collect();
            let arrived = fetch(&objects, &self.cancelled)?;
            for (object, damage) in damaged.extract_if(.., |(o, _)| arrived.contains(&o.digest)) {
                self.note_whole(object);
                self.root.health.forget(object.digest);
                for damage in damage.iter().filter(|d| d.problem != objects::MISSING) {
                    events::warn(&format!("{damage}, so the mirror's copy has replaced it"));
                }
            }
        }
        if damaged.is_empty() {
            return Ok(());
        }
        let mut damage: Vec<_> = damaged.into_iter().flat_map(|(_, damage)| damage).collect();
        name_artifacts(&mut damage, &self.generation.table);
        if self.lazily.fetch.is_some() {
            // Another machine will not have this root's journal.
            let nor = ", and the mirror has no whole copy (on a new machine, only a start with \
                       verify=\"eager\" can fall back)";
            damage.iter_mut().for_each(|d| d.problem.push_str(nor));
        }
        self.failed.call_once(|| {
            let message = format!(
                "{}; the next start in this root verifies everything first, and falls back to an \
                 older checkpoint if one is intact",
                events::list(&damage)
            );
            let event = Event::new(LATE_DAMAGE, self.generation.listed.cursor, message);
            self.lazily.journal.record(&event.warn_if(true));
        });
        Err(self.root.corrupt(damage))
    }
}
