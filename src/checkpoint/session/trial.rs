//! Captures that are not committed: to try the state early, and to learn what the job has kept.
//!
//! A capture may be a collective call, so in a group every rank makes the same ones.

use super::Session;
use crate::checkpoint::adapter::{Adapter, Capture};
use crate::checkpoint::commit::pipeline::Request;
use crate::checkpoint::commit::retry as reconcile;
use crate::looper::Boundary;
use crate::state::{self, Value, codec};
use crate::store::Changes;
use crate::{Error, Result, events};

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
    ///
    /// If the second capture has another state, the job may have given up what the first one
    /// holds. That one is then returned, to be committed.
    pub(super) fn trial<A: Adapter + ?Sized>(
        &mut self,
        adapter: &mut A,
        boundary: &mut Boundary,
    ) -> Result<Option<Request>> {
        boundary.quiesce_unfailed()?;
        let Capture {
            state,
            artifacts,
            format_version,
        } = adapter.capture()?;
        let first = self.pipeline.take(artifacts, self.cursor - 1);
        let checked = self.pipeline.check(&first).and_then(|()| {
            let state = state::to_value(&state)?;
            codec::encode(&state)?;
            check_restorable::<A>(&state).map(|()| state)
        });
        drop(state);
        self.restorable = checked.is_ok();
        let (again, second) = match adapter.capture() {
            Ok(second) => (
                state::to_value(&second.state),
                Some(self.pipeline.take(second.artifacts, self.cursor - 1)),
            ),
            Err(error) => (Err(error), None),
        };
        let unrepeatable = checked.and_then(|state| Ok((state != again?).then_some(state)));
        match (unrepeatable, second) {
            (Ok(Some(state)), Some(second)) if self.together.is_none() => {
                self.add_capture(first);
                self.add_repeat(second);
                self.request(state, format_version, None).map(Some)
            }
            (unrepeatable, second) => {
                if matches!(unrepeatable, Ok(Some(_))) {
                    events::warn(
                        "two captures with no step in between gave different states. If a capture \
                         changes the job, turn off the adapter's allows_trial_capture and use a \
                         new root",
                    );
                }
                let given = second.into_iter().fold(first, reconcile::given_away);
                let kept = self.keep_for_later(adapter, given);
                unrepeatable.and(kept).map(|()| None)
            }
        }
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
        let again = adapter.capture()?.artifacts;
        self.add_repeat(self.pipeline.take(again, self.cursor - 1));
        self.publisher().secure_pending(&self.publisher().core());
        Ok(())
    }

    fn add_repeat(&self, again: Changes) {
        let publisher = self.publisher();
        let durable = publisher.core().writer.table();
        reconcile::add_repeat(&mut publisher.pending(), again, &durable);
    }
}
