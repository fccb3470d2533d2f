//! Taking what the job has at a boundary: for a commit now, or for a later one.

use std::time::Duration;

use super::Session;
use super::together::Together;
use super::trial::check_restorable;
use crate::checkpoint::adapter::{Adapter, Capture, Handover};
use crate::checkpoint::commit::committer::Timing;
use crate::checkpoint::commit::pipeline::Request;
use crate::checkpoint::commit::retry as reconcile;
use crate::checkpoint::identity::job::Notes;
use crate::events::Event;
use crate::looper::{Boundary, StopReason};
use crate::store::{Changes, Format};
use crate::workers::Phase;
use crate::{Error, Result, Value, state};

impl Session {
    /// Takes a step's artifacts when no commit is due, and keeps them for the next one.
    pub(super) fn hold(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        boundary: &mut Boundary,
        began: Duration,
    ) -> Result<()> {
        let (handover, mut outcome) = Handover::of(adapter);
        if handover.has_paths() {
            // Deferred work may still be writing those files.
            boundary.quiesce_unfailed()?;
            outcome = outcome.and(self.land(adapter, true));
        }
        let changes = self.pipeline.take(handover, self.cursor - 1);
        let checked = self.pipeline.check(&changes);
        outcome
            .and(checked)
            .and(self.keep_for_later(adapter, changes))?;
        if !self.restorable
            && adapter.allows_trial_capture()
            && let Some(unrepeatable) = self.trial(adapter, boundary)?
        {
            return self.publish(adapter, Ok(unrepeatable), began);
        }
        Ok(())
    }

    pub(super) fn keep_for_later(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        mut changes: Changes,
    ) -> Result<()> {
        if self.pipeline.hold_in_memory(&mut changes) {
            self.publisher().pending().extend(changes);
            return Ok(());
        }
        let landed = self.land(adapter, true);
        landed.and(self.pipeline.hold_on_disk(changes))
    }

    pub(super) fn commit(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        quiesced: Result<()>,
        stop: Option<StopReason>,
        began: Duration,
    ) -> Result<()> {
        self.pipeline.watch.enter(Phase::CAPTURING);
        let request = quiesced.and_then(|()| self.capture(adapter, stop));
        self.publish(adapter, request, began)
    }

    fn publish(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        request: Result<Request>,
        began: Duration,
    ) -> Result<()> {
        self.pipeline.watch.enter(Phase::COMMITTING);
        let steps = self.schedule.commit_began(began);
        match self
            .pipeline
            .commit(request, self.cursor, Timing { began, steps })
            .transpose()
        {
            None => Ok(()),
            Some(outcome) => {
                let outcome = outcome.map(|time| self.schedule.commit_took(time));
                self.conclude(adapter, outcome)
            }
        }
    }

    fn capture<A: Adapter + ?Sized>(
        &mut self,
        adapter: &mut A,
        stop: Option<StopReason>,
    ) -> Result<Request> {
        let (cursor, publisher) = (self.cursor, &self.pipeline.publisher);
        let message = format!("capturing {cursor}");
        publisher.journal.record(&Event::new(
            "checkpoint_capture_begin",
            cursor as u64,
            message,
        ));
        // Each at once, so that the artifacts are kept even if what follows fails.
        let (handover, outcome) = Handover::of(adapter);
        let handed_over = self.pipeline.take(handover, cursor - 1);
        publisher.pending().extend(handed_over);
        outcome?;
        let Capture {
            state,
            artifacts,
            format_version,
        } = adapter.capture()?;
        self.add_capture(self.pipeline.take(artifacts, cursor - 1));
        let state = state::to_value(&state)?;
        if !self.restorable {
            check_restorable::<A>(&state)?;
            self.restorable = true;
        }
        self.request(state, format_version, stop)
    }

    pub(super) fn add_capture(&mut self, captured: Changes) {
        self.captured_at = self.cursor;
        let publisher = self.publisher();
        let keeps_all = self.committed_late && !publisher.handle.gave_handles();
        let durable = publisher.handle.table();
        reconcile::add_capture(&mut publisher.pending(), captured, &durable, keeps_all);
    }

    pub(super) fn request(
        &mut self,
        state: Value,
        format_version: u32,
        stop: Option<StopReason>,
    ) -> Result<Request> {
        let (cursor, publisher) = (self.cursor, &self.pipeline.publisher);
        if self.config.check_finite {
            state::check_finite(&state, &|| publisher.root.check_abort())?;
        }
        self.config.look_for_gpus(false)?;
        let notes = Notes {
            steps: self.plan.len(),
            devices: self.config.devices.clone(),
            stop,
            changed: self.changed.clone(),
            world_size: self.together.as_ref().map(Together::size),
        };
        let closing = stop.is_some() || cursor == self.plan.len();
        Ok(Request {
            state,
            format: Format::new(format_version)?,
            notes: serde_json::to_value(notes).map_err(|e| Error::invalid(e.to_string()))?,
            closing,
            // A closing commit is waited for anyway, so a copy would gain nothing.
            background: self.in_background() && !closing,
        })
    }
}
