//! Taking what the job has at a boundary, for a commit now or for a later one.
//!
//! Some captures are not committed: they try the state early, or show what the job has kept. A
//! capture may be a collective call, so in a group every rank makes the same ones.

use super::committer::{Committer, Request};
use super::retry;
use crate::checkpoint::adapter::{Adapter, Capture, Handover, tell_committed};
use crate::checkpoint::config::Config;
use crate::checkpoint::handle::CheckpointHandle;
use crate::checkpoint::identity::job::{Heritage, Notes};
use crate::checkpoint::identity::provenance::before_own;
use crate::checkpoint::stored::Artifacts;
use crate::looper::StopReason;
use crate::state::{Value, codec};
use crate::store::gaps::Cause;
use crate::store::{Changes, Format};
use crate::sys::sync::lock;
use crate::{Error, Result, events, state};

/// Makes the calls to the adapter between the restore and the end of the run.
pub(crate) struct Capturer {
    config: Config,
    handle: CheckpointHandle,
    steps: usize,
    world_size: Option<usize>,
    heritage: Heritage,
    /// The cursor of the last capture that was made for a commit.
    captured_at: usize,
    /// Whether the adapter can hear of a commit after the boundary that captured.
    committed_late: bool,
    /// Whether a captured state was shown to convert back.
    restorable: bool,
}

/// What is left to do after a trial capture.
pub(crate) enum Trial {
    /// The job may have given up what the first capture holds, so that has to be committed.
    Commit(Request),
    /// The job gave these artifacts away. They have to be kept, also if the trial failed.
    Keep(Changes, Result<()>),
}

impl Capturer {
    pub(crate) fn new(
        adapter: &(impl Adapter + ?Sized),
        config: Config,
        handle: CheckpointHandle,
        steps: usize,
        world_size: Option<usize>,
        heritage: Heritage,
    ) -> Self {
        Self {
            config,
            handle,
            steps,
            world_size,
            heritage,
            captured_at: 0,
            committed_late: adapter.takes_committed_late(),
            restorable: false,
        }
    }

    /// Whether the loop may go on while a commit is made.
    pub(crate) fn in_background(&self) -> bool {
        self.config.background && self.committed_late
    }

    /// Gives the job's artifacts to the committer, and returns the request to commit its state.
    pub(crate) fn capture<A: Adapter + ?Sized>(
        &mut self,
        adapter: &mut A,
        committer: &Committer,
        cursor: usize,
        stop: Option<StopReason>,
    ) -> Result<Request> {
        // Each at once, so that the artifacts are kept even if what follows fails.
        let (handover, outcome) = Handover::of(adapter);
        let handed_over = committer.changes(handover, cursor - 1);
        committer.update_pending(|pending, _| pending.extend(handed_over));
        outcome?;
        let Capture {
            state,
            artifacts,
            format_version,
        } = adapter.capture()?;
        self.add_capture(committer, cursor, committer.changes(artifacts, cursor - 1));
        let state = state::to_value(&state)?;
        if !self.restorable {
            check_restorable::<A>(&state)?;
            self.restorable = true;
        }
        self.request(committer, cursor, state, format_version, stop)
    }

    fn add_capture(&mut self, committer: &Committer, cursor: usize, mut captured: Changes) {
        if captured.complete || !captured.puts.is_empty() || !captured.removed.is_empty() {
            // Any step since the last commit may have made them.
            captured.note_gap(0, Cause::Uncommitted, "");
        }
        self.captured_at = cursor;
        let keeps_all = self.committed_late && !self.handle.gave_handles();
        committer.update_pending(|pending, durable| {
            retry::add_capture(pending, captured, durable, keeps_all)
        });
    }

    fn request(
        &mut self,
        committer: &Committer,
        cursor: usize,
        state: Value,
        format_version: u32,
        stop: Option<StopReason>,
    ) -> Result<Request> {
        if self.config.check_finite {
            let root = committer.root();
            state::check_finite(&state, &|| root.check_abort())?;
        }
        self.config.look_for_gpus(false)?;
        let notes = Notes {
            steps: self.steps,
            devices: self.config.devices.clone(),
            stop,
            changed: self.heritage.changed.clone(),
            world_size: self.world_size,
            earlier: Some(before_own(&self.heritage.earlier, &self.config.devices)),
            fork: self.heritage.fork.clone(),
        };
        let log = lock(&self.handle.0.progress.log).up_to(cursor as u64)?;
        let mut format = Format::new(format_version)?;
        if notes.fork.is_some() || !log.is_empty() {
            format = format.max(Format::FORKS_AND_LOGS);
        }
        let closing = stop.is_some() || cursor == self.steps;
        Ok(Request {
            state,
            format,
            log,
            reused: self.heritage.reused(),
            notes: serde_json::to_value(notes).map_err(Error::internal)?,
            closing,
            // A closing commit is waited for anyway, so a copy would gain nothing.
            background: self.in_background() && !closing,
        })
    }

    /// Tells the adapter that its capture is durable.
    pub(crate) fn committed(
        &mut self,
        adapter: &mut (impl Adapter + ?Sized),
        artifacts: Artifacts,
    ) {
        self.heritage.changed.clear();
        self.committed_late = tell_committed(adapter, artifacts);
    }

    pub(crate) fn wants_trial(&self, adapter: &(impl Adapter + ?Sized)) -> bool {
        !self.restorable && adapter.allows_trial_capture()
    }

    /// Captures twice, to refuse a state or an artifact that the first commit would refuse many
    /// steps from now.
    pub(crate) fn trial<A: Adapter + ?Sized>(
        &mut self,
        adapter: &mut A,
        committer: &Committer,
        cursor: usize,
    ) -> Result<Trial> {
        let Capture {
            state,
            artifacts,
            format_version,
        } = adapter.capture()?;
        let first = committer.changes(artifacts, cursor - 1);
        let checked = committer.check(&first).and_then(|()| {
            let state = state::to_value(&state)?;
            codec::encode(&state)?;
            check_restorable::<A>(&state).map(|()| state)
        });
        drop(state);
        self.restorable = checked.is_ok();
        let (again, second) = match adapter.capture() {
            Ok(second) => (
                state::to_value(&second.state),
                Some(committer.changes(second.artifacts, cursor - 1)),
            ),
            Err(error) => (Err(error), None),
        };
        let unrepeatable = checked.and_then(|state| Ok((state != again?).then_some(state)));
        match (unrepeatable, second) {
            // A rank cannot commit unless all do.
            (Ok(Some(state)), Some(second)) if self.world_size.is_none() => {
                self.add_capture(committer, cursor, first);
                committer
                    .update_pending(|pending, durable| retry::add_repeat(pending, second, durable));
                self.request(committer, cursor, state, format_version, None)
                    .map(Trial::Commit)
            }
            (unrepeatable, second) => {
                if matches!(unrepeatable, Ok(Some(_))) {
                    events::warn(
                        "two captures with no step in between gave different states. If a capture \
                         changes the job, turn off the adapter's allows_trial_capture and use a \
                         new root",
                    );
                }
                let given = second.into_iter().fold(first, retry::given_away);
                Ok(Trial::Keep(given, unrepeatable.map(drop)))
            }
        }
    }

    /// After a failed commit at `cursor`: whether the job could remove one of its artifacts in the
    /// next step without that being told from having given it away.
    pub(crate) fn is_in_doubt(&self, committer: &Committer, cursor: usize) -> bool {
        self.captured_at == cursor
            && !committer.is_in_flight()
            && committer.update_pending(|pending, _| retry::is_in_doubt(pending))
    }
}

/// Asks for the artifacts once more, before a step can change them.
pub(crate) fn capture_again(
    adapter: &mut (impl Adapter + ?Sized),
    committer: &Committer,
    cursor: usize,
) -> Result<()> {
    let again = committer.changes(adapter.capture()?.artifacts, cursor - 1);
    committer.update_pending(|pending, durable| retry::add_repeat(pending, again, durable));
    committer.secure_pending();
    Ok(())
}

/// A type that serializes but cannot be read back should fail now, not after a kill.
fn check_restorable<A: Adapter + ?Sized>(state: &Value) -> Result<()> {
    let unreadable = |error| {
        Error::invalid(format!(
            "this state could be saved but not restored: {error}"
        ))
    };
    state::from_value::<A::State>(state.clone())
        .map(drop)
        .map_err(unreadable)
}
