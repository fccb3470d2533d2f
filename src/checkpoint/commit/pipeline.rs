//! The loop's side of a commit: taking what the job hands over, and starting the publisher.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use super::committer::{Core, Publisher, Timing};
use super::staging;
use super::staging::Staging;
use crate::checkpoint::adapter::Handover;
use crate::monitor::Watch;
use crate::state::{Value, codec};
use crate::store::{Blob, Changes, Draft, Format, Source};
use crate::sys::host::Task;
use crate::{Error, Result, events};

/// A commit that neither succeeded nor failed leaves the writer in an unknown state.
const PANICKED: &str = "a commit panicked; start again from the last durable one";

/// Has at most one commit in flight.
pub(crate) struct Pipeline {
    // First, so that a drop waits for the commit before it gives up the lease.
    in_flight: Option<InFlight>,
    staging: Staging,
    // Before the publisher, so that its last words reach the journal under the lease.
    pub(crate) watch: Watch,
    pub(crate) publisher: Arc<Publisher>,
}

struct InFlight {
    outcome: Receiver<Result<Duration>>,
    _thread: Task,
}

/// A commit to make.
pub(crate) struct Request {
    pub(crate) state: Value,
    pub(crate) format: Format,
    pub(crate) notes: serde_json::Value,
    /// Whether the run ends here, so that what it carries has to be checked.
    pub(crate) closing: bool,
    pub(crate) background: bool,
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        let durable = self.publisher.handle.stats().durable();
        self.publisher.journal.end(durable as u64);
    }
}

impl Pipeline {
    pub(crate) fn new(publisher: Arc<Publisher>, watch: Watch) -> Self {
        Self {
            in_flight: None,
            staging: Staging::new(publisher.budget),
            watch,
            publisher,
        }
    }

    /// Turns what a job handed over into changes. If it has paths, no commit may be in flight.
    pub(crate) fn take(&self, handover: Handover, step: usize) -> Changes {
        let Publisher { handle, root, .. } = &*self.publisher;
        let of_path = |path, frozen| {
            handle
                .shelf()
                .source(&self.publisher.core().writer, path, frozen)
        };
        let mut changes = Changes::default();
        if handover.complete {
            changes.start_over();
        }
        for (name, artifact) in handover.changes {
            let Some(artifact) = artifact else {
                changes.remove(&name);
                continue;
            };
            // A refusal is remembered, so that no later commit can succeed without the artifact.
            let refused = |error: Error| Source::Refused(error.to_string());
            changes.put(
                &name,
                artifact
                    .into_source(of_path, &|| root.check_abort())
                    .unwrap_or_else(refused),
                step as u64,
            );
        }
        changes
    }

    /// Refuses now what the next commit would refuse. Handles wait for the commit in flight.
    pub(crate) fn check(&self, changes: &Changes) -> Result<()> {
        let root = &self.publisher.root;
        root.check_abort()?;
        changes.check()?;
        for (name, put) in &changes.puts {
            if let Source::File {
                path, frozen: true, ..
            } = &put.source
                && let Err(error) = root.check_plain_file(path)
            {
                events::warn(&format!(
                    "{error}; unless that changes, the commit of {name:?} will fail"
                ));
            }
        }
        match changes
            .puts
            .values()
            .any(|put| put.source.handle().is_some())
        {
            true => self.publisher.core().writer.check_handles(changes),
            false => Ok(()),
        }
    }

    /// Copies changes for a later commit into memory. Returns whether that was all of them.
    pub(crate) fn hold_in_memory(&mut self, changes: &mut Changes) -> bool {
        self.staging.hold(changes, &self.publisher.root);
        !changes.sources_mut().any(|source| source.is_borrowed())
    }

    /// Writes out what `changes` still borrow, and keeps them for a later commit. No commit may
    /// be in flight.
    pub(crate) fn hold_on_disk(&self, changes: Changes) -> Result<()> {
        let mut draft = Draft {
            changes,
            ..Draft::default()
        };
        let borrowed: Vec<_> = draft.sources_mut().map(|s| s.is_borrowed()).collect();
        let mut core = self.publisher.core();
        let spooled = core.writer.spool(&mut draft, &borrowed);
        self.publisher.pending().extend(draft.changes);
        spooled.inspect_err(|_| self.publisher.secure_pending(&core))
    }

    /// Commits the state with all pending artifacts. Returns the time until that was durable, or
    /// `None` if it is in flight. None may be in flight before.
    pub(crate) fn commit(
        &mut self,
        request: Result<Request>,
        cursor: usize,
        timing: Timing,
    ) -> Result<Option<Duration>> {
        let publisher = self.publisher.clone();
        let mut core = publisher.core();
        if core.draft.is_some() {
            return Err(Error::invalid(PANICKED));
        }
        let prepared = request.and_then(|request| self.prepare(&mut core, request, cursor));
        let detached = prepared.map_err(|error| publisher.failed(&mut core, cursor, error))?;
        drop(core);

        if detached {
            let (host, (sender, outcome)) = (&self.publisher.root.host, mpsc::channel());
            let (blocked, timing) = (host.now().saturating_sub(timing.began), timing.clone());
            let work = move || drop(sender.send(publisher.publish(&timing, Some(blocked))));
            // Without a thread, the commit is made here.
            if let Ok(_thread) = host.spawn("stepkeep-commit", Box::new(work)) {
                self.in_flight = Some(InFlight { outcome, _thread });
                return Ok(None);
            }
        }
        self.publisher.publish(&timing, None).map(Some)
    }

    /// Builds the draft. Returns whether it can be committed after the boundary has returned.
    fn prepare(&mut self, core: &mut Core, request: Request, cursor: usize) -> Result<bool> {
        let encoded = codec::encode(&request.state)?;
        let parts = encoded.parts.into_iter().map(Blob::from);
        let draft = core.draft.insert(Draft {
            cursor: cursor as u64,
            format: request.format,
            notes: request.notes,
            body: Blob(encoded.body),
            parts: parts.map(Source::Memory).collect(),
            changes: std::mem::take(&mut *self.publisher.pending()),
            check_carried: request.closing,
        });
        let held = self.staging.take_held();
        self.publisher.root.check_abort()?;
        staging::check_pins(&mut draft.changes, &self.publisher.root)?;
        core.writer.check(draft)?;
        if request.background && self.staging.detach(draft, held, &mut core.writer)? {
            return Ok(true);
        }
        // Files go first, so that their copies outlive a commit that fails later on.
        let is_file = |source: &mut Source| matches!(source, Source::File { frozen: false, .. });
        let files: Vec<_> = draft.sources_mut().map(is_file).collect();
        core.writer.spool(draft, &files).map(|()| false)
    }

    pub(crate) fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    /// The result of the commit in flight, if there is one and it has ended or `wait` is set.
    pub(crate) fn land(&mut self, wait: bool) -> Option<Result<Duration>> {
        let receiver = &self.in_flight.as_ref()?.outcome;
        let outcome = match receiver.try_recv() {
            Err(TryRecvError::Empty) if !wait => return None,
            Err(_) => receiver.recv().ok(),
            Ok(outcome) => Some(outcome),
        };
        self.in_flight = None;
        Some(outcome.unwrap_or_else(|| Err(Error::invalid(PANICKED))))
    }
}
