//! The end of a run: nothing is reported until it is durable, and the mirror gets its time.

use std::time::{Duration, Instant};

use super::Session;
use crate::Result;
use crate::checkpoint::adapter::Adapter;
use crate::events::Event;
use crate::looper::{End, Outcome, StopReason};

impl Session {
    pub(crate) fn finish(mut self, adapter: &mut (impl Adapter + ?Sized), end: &End) -> Result<()> {
        let closed = self.close(adapter, end);
        let failure = match end.outcome() {
            None => Some(end.failure.clone()),
            Some(_) => closed.as_ref().err().map(ToString::to_string),
        };
        if let Some(failure) = failure {
            self.publisher().journal.note_failure(&failure);
        }
        closed
    }

    fn close(&mut self, adapter: &mut (impl Adapter + ?Sized), end: &End) -> Result<()> {
        let landed = self.land(adapter, true);
        let (cursor, stop) = match end.outcome() {
            Some(Outcome::Finished) => (end.cursor(), None),
            Some(Outcome::Stopped { reason, .. }) => (end.cursor(), Some(reason)),
            // The job may be in the middle of a step.
            outcome => {
                let left = format!("it left the run after {} steps", end.cursor());
                let reason = outcome.map_or(&end.failure, |_| &left);
                self.together
                    .iter_mut()
                    .for_each(|together| together.leave(reason));
                return landed;
            }
        };
        let durable = self
            .tolerate(landed)
            .and_then(|()| self.make_durable(adapter, cursor, stop));
        let mirrored = match self.together.is_some() {
            true => self.finish_together(durable)?,
            false => durable.and_then(|()| self.wait_for_mirror())?,
        };
        self.mirror_settled = true;
        if !mirrored {
            self.report_behind();
        }
        if let Some(reason) = stop {
            let message = format!("stopped at {cursor} ({reason})");
            let event = Event::new("checkpoint_stopped", cursor as u64, message);
            self.publisher()
                .journal
                .record(&event.with("reason", reason));
        }
        Ok(())
    }

    fn make_durable(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        cursor: usize,
        stop: Option<StopReason>,
    ) -> Result<()> {
        if cursor != self.cursor {
            return Err(self.missed(cursor));
        }
        if self.publisher().handle.stats().committed < cursor {
            // The last boundary failed, and no step has run since.
            self.commit(adapter, Ok(()), stop, self.now())?;
        }
        if stop.is_some() {
            // A stop that was decided after its commit began has not checked this yet.
            let checked = self.publisher().core().writer.check_head();
            checked.map_err(|error| self.with_step_names(error))?;
        }
        self.refuse_known_damage()?;
        self.pipeline.watch.idle();
        Ok(())
    }

    /// Fails if a read or the uploader has found damage in the generation that the run ends with.
    pub(super) fn refuse_known_damage(&self) -> Result<()> {
        let checked = self.publisher().core().writer.refuse_known_damage();
        checked.map_err(|error| self.with_step_names(error))
    }

    pub(super) fn report_behind(&self) {
        let publisher = self.publisher();
        if let Some(mirroring) = publisher.mirroring.get() {
            publisher
                .journal
                .record(&mirroring.behind(publisher.handle.stats().durable()));
        }
    }

    /// When a wait for the mirror that begins now has to end, if ever.
    pub(super) fn end_of_wait(&self) -> Option<Instant> {
        let left = self
            .limit
            .last_moment
            .map_or(Duration::MAX, |end| end.saturating_sub(self.now()));
        Instant::now().checked_add(left.min(self.config.mirror_wait))
    }

    /// Returns `false` if there is a mirror, and it is still behind when its time is up.
    fn wait_for_mirror(&self) -> Result<bool> {
        let end = self.end_of_wait();
        while let Some(mirroring) = self.publisher().mirroring.get() {
            let waited = mirroring.wait(&self.config, end)?;
            self.refuse_known_damage()?;
            match waited {
                (true, _) => break,
                (false, true) => return Ok(false),
                (false, false) => {}
            }
        }
        Ok(true)
    }
}
