//! The thread that keeps a mirror up with its root. Nobody waits for it unless they ask to.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::pace::Pace;
use crate::events::{self, Event};
use crate::mirror::address::Address;
use crate::mirror::connection::Store;
use crate::mirror::patience::Patience;
use crate::mirror::remote::Mirror;
use crate::store::{Generation, Journal, Listed, Pinned, Root, outline};
use crate::sys::sync;
use crate::sys::sync::lock;
use crate::{Error, Result};

/// How often an outage is reported.
const WARN_EVERY: Duration = Duration::from_secs(300);

/// Dropping it gives up the upload that is under way.
pub(crate) struct Uploader {
    store: Store,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The newest generation that is not uploaded, and what to record as agreed with it.
    next: Option<(Pinned, Vec<u64>)>,
    /// Generations that the root keeps for good. They take turns with the newest.
    backlog: Vec<Listed>,
    /// The cursor of the newest generation of this run's line in the mirror.
    mirrored: Option<u64>,
    /// Why the last try failed.
    failure: Option<String>,
    /// Whether the last upload was of the newest, so that it is the backlog's turn.
    owes_older: bool,
    /// Since when the run waits for it to end. The newest then comes first, and no reservation holds.
    awaited: Option<Instant>,
    pace: Pace,
    /// The cursor of the last generation that could not go up because it is damaged in the root.
    damaged: Option<u64>,
    /// Whether the run may claim the mirror, and whether it has. Nothing goes up before that.
    may_claim: bool,
    claimed: bool,
    fenced: bool,
    closed: bool,
}

enum Work {
    Claim,
    Newest(Pinned, Vec<u64>),
    Older(Listed),
}

impl State {
    /// It stays in the state until it is done.
    fn work(&self) -> Option<Work> {
        if !self.claimed {
            return self.may_claim.then_some(Work::Claim);
        }
        let newest = self
            .next
            .clone()
            .map(|(new, agreed)| Work::Newest(new, agreed));
        // Never ahead of the newest, which ranks choose together.
        let is_due = |listed: &&Listed| Some(listed.cursor) <= self.mirrored;
        let older = self.backlog.iter().find(is_due).copied().map(Work::Older);
        match self.owes_older && self.awaited.is_none() {
            true => older.or(newest),
            false => newest.or(older),
        }
    }
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    fn wait(&self, most: Duration, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = (self.changed).wait_timeout_while(lock(&self.state), most, |s| !until(s));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Uploader {
    /// The mirror must be reserved or claimed, and settled. `tell` hears each cursor that it comes to hold.
    pub(crate) fn start(
        mut mirror: Mirror,
        root: Root,
        journal: Arc<Journal>,
        tell: impl Fn(u64) + Send + 'static,
    ) -> Result<Self> {
        // It has a loop of its own, which lasts as long as the run.
        *mirror.patience() = Patience::default();
        let (store, shared) = (mirror.store.clone(), Arc::<Shared>::default());
        shared.change(|state| {
            (state.mirrored, state.claimed) = (mirror.cursor(), mirror.reservation.is_none());
        });
        let counted = shared.clone();
        mirror.store.progress =
            Arc::new(move |bytes| lock(&counted.state).pace.sent(bytes, Instant::now()));
        mirror.cursor().into_iter().for_each(&tell);
        let upload = UploadThread {
            shared: shared.clone(),
            tell: Box::new(tell),
            mirror,
            root,
            journal,
        };
        let thread = sync::spawn("stepkeep-mirror", move || upload.run());
        let thread = thread.map_err(|cause| Error::system("start the mirror's thread", cause))?;
        let thread = Some(thread);
        Ok(Self {
            store,
            shared,
            thread,
        })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.store.address
    }

    /// Lets a run that has only reserved the mirror become its writer.
    pub(crate) fn claim(&self) {
        self.shared.change(|state| state.may_claim = true);
    }

    /// Makes this the next generation to upload, in place of any that has not begun.
    pub(crate) fn offer(&self, newest: Pinned, agreed: Vec<u64>) {
        self.shared
            .change(|state| state.next = Some((newest, agreed)));
    }

    /// Makes sure that a generation which the root never drops is uploaded, even if it is skipped.
    pub(crate) fn keep(&self, listed: Listed) {
        self.shared.change(|state| state.backlog.push(listed));
    }

    pub(crate) fn mirrored(&self) -> Option<u64> {
        lock(&self.shared.state).mirrored
    }

    /// Whether the last generation that was offered is in the mirror.
    pub(crate) fn has_caught_up(&self) -> bool {
        lock(&self.shared.state).next.is_none()
    }

    /// Whether it never will be, since it is damaged.
    pub(crate) fn is_stuck(&self) -> bool {
        let state = lock(&self.shared.state);
        (state.next.as_ref()).is_some_and(|(next, _)| state.damaged == Some(next.listed.cursor))
    }

    /// The time to allow for the upload of one generation.
    pub(crate) fn upload_time(&self) -> Duration {
        lock(&self.shared.state).pace.upload_time()
    }

    /// For how long a run has waited with no progress. What moves after a failure does not count,
    /// since it may be the same bytes again and again.
    pub(crate) fn stalled_for(&self) -> Duration {
        let state = lock(&self.shared.state);
        let moved = state.pace.last_moved().filter(|_| state.failure.is_none());
        let since = state.awaited.map(|since| since.max(moved.unwrap_or(since)));
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn failure(&self) -> Option<String> {
        lock(&self.shared.state).failure.clone()
    }

    /// Fails once another writer has taken the mirror over.
    pub(crate) fn check(&self) -> Result<()> {
        let root = || self.address().as_path();
        match lock(&self.shared.state).fenced {
            true => Err(Error::Fenced { root: root() }),
            false => Ok(()),
        }
    }

    /// For a run that is ending. Waits until nothing is left to do, and returns whether that is so.
    pub(crate) fn wait(&self, most: Duration) -> Result<bool> {
        let is_done = |state: &State| state.fenced || state.work().is_none();
        self.shared.change(|state| {
            state.may_claim = true;
            state.awaited.get_or_insert_with(Instant::now);
        });
        let done = is_done(&self.shared.wait(most, is_done));
        self.check().map(|()| done)
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        self.shared.change(|state| state.closed = true);
        // Else nothing is under way, and the reservation has to be given back.
        if lock(&self.shared.state).work().is_some() {
            self.store.bucket.hang_up();
        }
        // A listener may end the very thread that calls it.
        let is_other = |t: &JoinHandle<()>| t.thread().id() != std::thread::current().id();
        if let Some(thread) = self.thread.take().filter(is_other) {
            let _ = thread.join();
        }
    }
}

struct UploadThread {
    shared: Arc<Shared>,
    tell: Box<dyn Fn(u64) + Send>,
    mirror: Mirror,
    root: Root,
    journal: Arc<Journal>,
}

impl UploadThread {
    fn run(mut self) {
        let tuning = self.mirror.store.bucket.tuning();
        let (mut pause, mut warned) = (tuning.first_pause, None::<Instant>);
        while let Some(work) = self.next_work() {
            let awaited = lock(&self.shared.state).awaited;
            self.mirror.is_ending = awaited.is_some();
            let error = match self.carry_out(work) {
                Ok(()) => {
                    (pause, warned) = (tuning.first_pause, None);
                    continue;
                }
                Err(error) if error.is_interruption() => return,
                Err(Error::Fenced { .. }) => return self.shared.change(|s| s.fenced = true),
                Err(error) => error.to_string(),
            };
            if warned.is_none_or(|last| last.elapsed() >= WARN_EVERY) {
                warned = Some(Instant::now());
                let message = format!("{error}; the run goes on, and the mirror is tried again");
                let event = self.event("checkpoint_mirror_failed", self.mirror.cursor(), message);
                self.journal
                    .record(&event.with("reason", &error).warn_if(true));
            }
            self.shared.change(|state| state.failure = Some(error));
            drop(
                self.shared
                    .wait(pause, |s| s.closed || s.awaited != awaited),
            );
            pause = tuning.longest_pause.min(pause * 2);
        }
    }

    fn next_work(&self) -> Option<Work> {
        let state = self
            .shared
            .wait(Duration::MAX, |s| s.closed || s.work().is_some());
        state.work().filter(|_| !state.closed)
    }

    fn carry_out(&mut self, work: Work) -> Result<()> {
        match work {
            Work::Claim => {
                self.mirror.claim()?;
                self.shared.change(|state| state.claimed = true);
            }
            Work::Newest(newest, agreed) => {
                self.mirror.agree(agreed.clone());
                self.add(&newest).inspect_err(|error| {
                    if matches!(error, Error::Corrupt { .. }) {
                        lock(&self.shared.state).damaged = Some(newest.listed.cursor);
                    }
                })?;
                self.shared.change(|state| {
                    state
                        .next
                        .take_if(|(n, a)| n.listed == newest.listed && *a == agreed);
                    (state.mirrored, state.failure) = (Some(newest.listed.cursor), None);
                    // Needless if this was the one.
                    state.backlog.retain(|listed| *listed != newest.listed);
                    state.owes_older = true;
                    state.pace.end_newest(Instant::now());
                });
                (self.tell)(newest.listed.cursor);
            }
            Work::Older(listed) => {
                // Also if it fails, so that it cannot hold up the newest.
                lock(&self.shared.state).owes_older = false;
                let added =
                    outline(&self.root, listed).and_then(|older| match self.mirror.has(&older) {
                        true => Ok(()),
                        false => self.add(&older),
                    });
                match added {
                    Err(error @ Error::Corrupt { .. }) => events::warn(&format!(
                        "the checkpoint after {} steps is not mirrored: {error}",
                        listed.cursor
                    )),
                    other => other?,
                }
                self.shared.change(|state| {
                    state.backlog.retain(|other| *other != listed);
                    state.failure = None;
                });
            }
        }
        Ok(())
    }

    fn add(&mut self, new: &Generation) -> Result<()> {
        let (began, cursor) = (Instant::now(), new.listed.cursor);
        let lacking = self.mirror.lacking_bytes(new);
        lock(&self.shared.state).pace.begin(lacking, began);
        let sent = self.mirror.add(&self.root, new, &[])?;
        let event = self.event(
            "checkpoint_mirrored",
            Some(cursor),
            format!("mirrored {cursor}"),
        );
        let event = event.with("bytes_uploaded", sent);
        self.journal
            .record(&event.with("upload_s", began.elapsed().as_secs_f64()));
        Ok(())
    }

    fn event(&self, name: &'static str, cursor: Option<u64>, message: String) -> Event {
        let event = Event::new(name, cursor.unwrap_or(0), message);
        self.mirror.address().stamp(event, self.mirror.cursor())
    }
}
