//! Making captures durable, one at a time, on the loop's thread or behind it.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::Duration;

use super::disk_forecast::Forecast;
use super::staging::Staging;
use super::{borrowing, retry};
use crate::checkpoint::adapter::Handover;
use crate::checkpoint::config::Config;
use crate::checkpoint::config::budget::Budget;
use crate::checkpoint::config::options::SnapshotMode;
use crate::checkpoint::damage::with_step_names;
use crate::checkpoint::progress::Progress;
use crate::checkpoint::reporter::Reporter;
use crate::checkpoint::stored::Stored;
use crate::events::Event;
use crate::looper::Plan;
use crate::state::{Value, codec};
use crate::store::{
    Blob, Changes, Draft, Format, Hashed, Journal, Pinned, Put, Root, Source, Table, Writer,
    artifact_file,
};
use crate::sys::host::Task;
use crate::sys::sync::lock;
use crate::{Error, Result, events};

/// A commit that neither succeeded nor failed leaves the writer in an unknown state.
const PANICKED: &str =
    "a commit panicked; run the job again, and it resumes from the last saved checkpoint";

/// Owns the writer, and the artifacts that wait for a commit. It has at most one commit in flight.
pub(crate) struct Committer {
    // First, so that a drop waits for the commit before it gives up the lease.
    in_flight: Option<(Receiver<Result<Duration>>, Task)>,
    staging: Staging,
    borrows: bool,
    shared: Arc<Shared>,
}

/// Hears of each durable commit, on its thread and with no lock taken. It gets the event for the
/// journal, and the new head.
pub(crate) type OnCommit = Box<dyn Fn(Event, Option<Pinned>) + Send + Sync>;

/// What the commit thread works with. Whoever needs both locks takes `writing` first.
struct Shared {
    // Before the writer, so that uploads end before the lease does.
    on_commit: OnCommit,
    root: Root,
    plan: Plan,
    journal: Arc<Journal>,
    progress: Arc<Progress>,
    budget: Budget,
    memory_may_move: bool,
    /// Changes to the artifacts that no commit has made durable or is working on.
    pending: Mutex<Changes>,
    /// Locked for the whole of a commit.
    writing: Mutex<Writing>,
}

struct Writing {
    writer: Writer,
    /// The commit that is about to be made.
    draft: Option<Draft>,
    forecast: Forecast,
}

/// A commit to make.
pub(crate) struct Request {
    pub(super) state: Value,
    pub(super) format: Format,
    pub(super) notes: serde_json::Value,
    pub(super) log: Vec<Hashed>,
    pub(super) reused: u64,
    /// Whether the run ends here, so that what it carries has to be checked.
    pub(super) closing: bool,
    pub(super) background: bool,
}

/// What led up to a commit.
#[derive(Clone)]
pub(crate) struct Timing {
    /// When the loop stopped for it.
    pub(crate) began: Duration,
    /// The seconds that the steps before it took.
    pub(crate) steps: Vec<f64>,
}

impl Committer {
    pub(crate) fn new(
        writer: Writer,
        plan: &Plan,
        config: &Config,
        reporter: &Reporter,
        on_commit: OnCommit,
    ) -> Self {
        let shared = Shared {
            on_commit,
            root: writer.root().clone(),
            plan: plan.clone(),
            journal: reporter.journal.clone(),
            progress: reporter.progress.clone(),
            budget: config.staging,
            memory_may_move: config.memory_may_move,
            pending: Mutex::default(),
            writing: Mutex::new(Writing {
                writer,
                draft: None,
                forecast: Forecast::new(plan.len(), config.retention.keep_every),
            }),
        };
        Self {
            in_flight: None,
            staging: Staging::new(config.staging),
            borrows: config.snapshot == SnapshotMode::Borrow,
            shared: Arc::new(shared),
        }
    }

    /// Commits the state with all pending artifacts. Returns the time until that was durable, or
    /// `None` if it is in flight. None may be in flight before.
    pub(crate) fn commit(
        &mut self,
        request: Result<Request>,
        cursor: usize,
        timing: Timing,
    ) -> Result<Option<Duration>> {
        let shared = self.shared.clone();
        let mut writing = lock(&shared.writing);
        if writing.draft.is_some() {
            return Err(Error::internal(PANICKED));
        }
        let drafted = request.and_then(|request| self.draft(&mut writing, request, cursor));
        let detached = drafted.map_err(|error| shared.failed(&mut writing, cursor, error))?;
        drop(writing);

        if detached {
            let (host, (sender, outcome)) = (&self.shared.root.host, mpsc::channel());
            let (blocked, timing) = (host.now().saturating_sub(timing.began), timing.clone());
            let work = move || drop(sender.send(shared.publish(&timing, Some(blocked))));
            // Without a thread, the commit is made here.
            if let Ok(thread) = host.spawn("stepkeep-commit", Box::new(work)) {
                self.in_flight = Some((outcome, thread));
                return Ok(None);
            }
        }
        self.shared.publish(&timing, None).map(Some)
    }

    /// Builds the draft. Returns whether it can be committed after the boundary has returned.
    fn draft(&mut self, writing: &mut Writing, request: Request, cursor: usize) -> Result<bool> {
        let (Writing { writer, draft, .. }, root) = (writing, &self.shared.root);
        let encoded = codec::encode(&request.state)?;
        let borrows = self.borrows && request.background;
        let parts = encoded.parts.into_iter();
        let draft = draft.insert(Draft {
            cursor: cursor as u64,
            format: request.format,
            notes: request.notes,
            log: request.log,
            reused: request.reused,
            body: Blob(encoded.body),
            parts: parts.map(|part| borrowing::source(part, borrows)).collect(),
            changes: std::mem::take(&mut *lock(&self.shared.pending)),
            check_carried: request.closing,
        });
        root.check_abort()?;
        retry::refuse_changed(&mut draft.changes, root)?;
        writer.check(draft)?;
        if request.background && self.staging.detach(draft, writer)? {
            return Ok(true);
        }
        // Files go first, so that their copies outlive a commit that fails later on.
        let is_file = |source: &mut Source| matches!(source, Source::File { frozen: false, .. });
        let files: Vec<_> = draft.sources_mut().map(is_file).collect();
        writer.spool(draft, &files).map(|()| false)
    }

    pub(crate) fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    /// The result of the commit in flight, if there is one and it has ended or `wait` is set.
    pub(crate) fn poll(&mut self, wait: bool) -> Option<Result<Duration>> {
        let (receiver, _) = self.in_flight.as_ref()?;
        let outcome = match receiver.try_recv() {
            Err(TryRecvError::Empty) if !wait => return None,
            Err(_) => receiver.recv().ok(),
            Ok(outcome) => Some(outcome),
        };
        self.in_flight = None;
        Some(outcome.unwrap_or_else(|| Err(Error::internal(PANICKED))))
    }

    /// Turns what a job handed over into changes. If it has paths, no commit may be in flight.
    pub(crate) fn changes(&self, handover: Handover, step: usize) -> Changes {
        let Shared {
            progress,
            root,
            writing,
            ..
        } = &*self.shared;
        let of_path = |path, frozen| {
            let writer = &lock(writing).writer;
            (progress.reader).source(path, frozen, |digest| writer.present(digest))
        };
        handover.into_changes(step, of_path, &|| root.check_abort())
    }

    /// Refuses now what the next commit would refuse. Handles wait for the commit in flight.
    pub(crate) fn check(&self, changes: &Changes) -> Result<()> {
        let root = &self.shared.root;
        root.check_abort()?;
        changes.check()?;
        for (name, put) in &changes.puts {
            if let Source::File {
                path, frozen: true, ..
            } = &put.source
                && let Err(error) = artifact_file::check(root, path)
            {
                events::warn(&format!(
                    "{error}; unless that changes, the commit of {name:?} will fail"
                ));
            }
        }
        match (changes.puts.values()).any(|put| put.source.handle().is_some()) {
            true => lock(&self.shared.writing).writer.check_handles(changes),
            false => Ok(()),
        }
    }

    /// Changes the artifacts that wait for the next commit. `change` also gets the durable ones.
    pub(super) fn update_pending<T>(&self, change: impl FnOnce(&mut Changes, &Table) -> T) -> T {
        let durable = self.shared.progress.table();
        change(&mut lock(&self.shared.pending), &durable)
    }

    /// Copies changes into memory for a later commit, or returns them if some do not fit.
    pub(crate) fn keep_in_memory(&mut self, mut changes: Changes) -> Option<Changes> {
        self.staging.keep(&mut changes, &self.shared.root);
        if changes.sources_mut().any(|source| source.is_borrowed()) {
            return Some(changes);
        }
        lock(&self.shared.pending).extend(changes);
        None
    }

    /// Keeps `changes` for a later commit, and writes out what still does not fit into memory. No
    /// commit may be in flight.
    pub(crate) fn keep_anywhere(&mut self, changes: Changes) -> Result<()> {
        let Some(changes) = self.keep_in_memory(changes) else {
            return Ok(());
        };
        let mut draft = Draft {
            changes,
            ..Draft::default()
        };
        let borrowed: Vec<_> = draft.sources_mut().map(|s| s.is_borrowed()).collect();
        let writer = &mut lock(&self.shared.writing).writer;
        let spooled = writer.spool(&mut draft, &borrowed);
        lock(&self.shared.pending).extend(draft.changes);
        spooled.inspect_err(|_| self.shared.secure_pending(writer))
    }

    /// After a failure, makes what is pending safe from a caller that goes on.
    pub(super) fn secure_pending(&self) {
        (self.shared).secure_pending(&lock(&self.shared.writing).writer);
    }

    /// See [`Writer::check_head`].
    pub(crate) fn check_head(&self, list_all: bool) -> Result<()> {
        let checked = lock(&self.shared.writing).writer.check_head(list_all);
        checked.map_err(|error| with_step_names(error, &self.shared.plan))
    }

    /// See [`Writer::await_late_check`].
    pub(crate) fn await_late_check(&self) -> Result<()> {
        let checked = lock(&self.shared.writing).writer.await_late_check();
        checked.map_err(|error| with_step_names(error, &self.shared.plan))
    }

    /// See [`Writer::pin_head`].
    pub(crate) fn pin_head(&self) -> Option<Pinned> {
        lock(&self.shared.writing).writer.pin_head()
    }

    /// See [`Writer::agree_on_head`].
    pub(crate) fn agree_on_head(&self) {
        lock(&self.shared.writing).writer.agree_on_head();
    }

    /// See [`Writer::record_agreed`].
    pub(crate) fn record_agreed(&self) -> Result<()> {
        lock(&self.shared.writing).writer.record_agreed()
    }

    pub(crate) fn root(&self) -> &Root {
        &self.shared.root
    }

    pub(crate) fn pending_artifacts(&self) -> PendingArtifacts {
        PendingArtifacts(Arc::downgrade(&self.shared))
    }
}

impl Shared {
    /// Commits the draft, and returns the time until it was durable. `blocked` is the loop's
    /// time, if it has gone on already.
    fn publish(&self, timing: &Timing, blocked: Option<Duration>) -> Result<Duration> {
        let mut writing = lock(&self.writing);
        let Writing {
            writer,
            draft: Some(draft),
            ..
        } = &mut *writing
        else {
            return Err(Error::internal("there is no capture to commit"));
        };
        let cursor = draft.cursor as usize;
        let receipt = writer.commit(draft);
        let receipt = receipt.map_err(|error| self.failed(&mut writing, cursor, error))?;
        writing.draft = None;

        let durable = self.root.host.now().saturating_sub(timing.began);
        let message = format!("committed {cursor}");
        let event = Event::new("checkpoint_committed", cursor as u64, message)
            .with("continuation", receipt.continuation)
            .with("artifacts", receipt.table.size())
            .with("bytes_written", receipt.written)
            .with("bytes_reused", receipt.reused)
            .with("blocked_s", blocked.unwrap_or(durable).as_secs_f64())
            .with("durable_s", durable.as_secs_f64())
            .with("steps_s", &timing.steps);
        let free = || self.root.disk.free_space(&self.root.path).ok();
        let shortage = writing.forecast.check(cursor as u64, &receipt, free);
        self.progress.note_committed(cursor, receipt);
        let head = writing.writer.pin_head();
        drop(writing);
        (self.on_commit)(event, head);
        if let Some(shortage) = shortage {
            let root = self.root.path.display();
            events::warn(&format!(
                "{root} may fill up: {shortage}; free some space, or a later commit may fail"
            ));
        }
        Ok(durable)
    }

    /// Keeps the artifacts of a failed commit for the next one, and reports the failure.
    fn failed(&self, writing: &mut Writing, cursor: usize, error: Error) -> Error {
        if let Some(Draft { changes, .. }) = writing.draft.take() {
            let mut pending = lock(&self.pending);
            let since = std::mem::replace(&mut *pending, changes);
            pending.extend(since);
        }
        self.secure_pending(&writing.writer);
        let error = with_step_names(error, &self.plan);
        let event = Event::failure("checkpoint_commit_failed", cursor as u64, &error);
        self.journal.record(&event);
        error
    }

    fn secure_pending(&self, writer: &Writer) {
        let budget = self.budget.bytes();
        retry::secure(
            &mut lock(&self.pending),
            budget,
            self.memory_may_move,
            writer,
        );
    }
}

/// A view of the artifacts that are not durable yet. It does not keep the run alive.
pub(crate) struct PendingArtifacts(Weak<Shared>);

impl PendingArtifacts {
    /// What the next commit makes of this name, if it changes it. The inner `None` is a removal.
    pub(crate) fn get(&self, name: &str) -> Option<Result<Option<Stored>>> {
        let shared = self.0.upgrade()?;
        let stored = |put: Option<&Put>| {
            (put.map(|put| Stored::uncommitted(&shared.progress.reader, put))).transpose()
        };
        // Looked at first on its own, to spare the wait for a commit in flight.
        if let Some(put) = lock(&shared.pending).get(name) {
            return Some(stored(put));
        }
        let (writing, pending) = (lock(&shared.writing), lock(&shared.pending));
        let in_draft = || writing.draft.as_ref()?.changes.get(name);
        pending.get(name).or_else(in_draft).map(stored)
    }
}
