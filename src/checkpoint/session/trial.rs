//! Captures that are not committed: to try the state early, and to learn what the job has kept.
//!
//! A capture may be a collective call, so in a group every rank makes the same ones.

use super::Session;
use crate::checkpoint::adapter::{Adapter, Capture};
use crate::checkpoint::reconcile;
use crate::looper::Boundary;
use crate::state::{self, Value, codec};
use crate::store::Changes;
use crate::{Error, Result};

/// A type that serializes but cannot be read back should fail now, not after a kill.
pub(super) fn check_restorable<A: Adapter + ?Sized>(state: &Value) -> Result<()> {
    let unreadable = |error| {
        Error::invalid(format!(
            "this state could be saved but not restored: {error}"
        ))
    };
    state::from_value::<A::State>(state.clone())
        .map(drop)
        .map_err(unreadable)
}

impl Session {
    /// Refuses a state or an artifact that the first commit would refuse, many steps from now.
    pub(super) fn trial<A: Adapter + ?Sized>(
        &mut self,
        adapter: &mut A,
        boundary: &mut Boundary,
    ) -> Result<()> {
        boundary.quiesce_unfailed()?;
        let Capture {
            state, artifacts, ..
        } = adapter.capture()?;
        let first = self.pipeline.take(artifacts, self.cursor - 1);
        let checked = self.pipeline.check(&first).and_then(|()| {
            let state = state::to_value(&state)?;
            codec::encode(&state)?;
            check_restorable::<A>(&state)
        });
        drop(state);
        let (given, repeated) = match self.capture_artifacts(adapter) {
            Ok(second) => (reconcile::given_away(first, second), Ok(())),
            Err(error) => (first, Err(error)),
        };
        self.restorable = checked.is_ok();
        checked
            .and(repeated)
            .and(self.keep_for_later(adapter, given))
    }

    /// Whether the commit of this boundary has failed, and the job could remove one of its
    /// artifacts in the next step without that being told from having given it away.
    pub(super) fn is_in_doubt(&self, boundary: &Boundary) -> bool {
        let goes_on = self
            .overdue
            .as_ref()
            .is_some_and(|error| !error.is_interruption());
        goes_on
            && self.captured_at == self.cursor
            && !boundary.is_closing()
            && !self.pipeline.is_in_flight()
            && reconcile::is_in_doubt(&self.publisher().pending())
    }

    /// Asks for the artifacts once more, before a step can change them.
    pub(super) fn capture_again(&mut self, adapter: &mut (impl Adapter + ?Sized)) -> Result<()> {
        let (again, publisher) = (self.capture_artifacts(adapter)?, self.publisher());
        let core = publisher.core();
        reconcile::add_repeat(&mut publisher.pending(), again, &core.writer.table());
        publisher.secure_pending(&core);
        Ok(())
    }

    fn capture_artifacts(&self, adapter: &mut (impl Adapter + ?Sized)) -> Result<Changes> {
        Ok(self
            .pipeline
            .take(adapter.capture()?.artifacts, self.cursor - 1))
    }
}
