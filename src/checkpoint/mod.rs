//! The extension that commits at boundaries and resumes from the last commit.

mod adapter;
mod artifact;
mod commit;
mod config;
mod damage;
mod extension;
pub(crate) mod fork;
mod handle;
mod identity;
mod mirroring;
mod old_rank;
mod progress;
mod ranks;
mod reporter;
mod resume;
mod session;
mod snapshot;
pub(crate) mod step_log;
mod stored;

#[cfg(test)]
mod tests;

pub use adapter::{Adapter, Capture, Handover, Replay};
pub use artifact::Artifact;
pub use config::Config;
pub use config::deadline::Deadline;
pub use config::options::{Interval, OnCommitError, Resume, SnapshotMode, Verify};
pub(crate) use damage::name_steps;
pub use extension::Checkpoint;
pub use handle::CheckpointHandle;
pub use identity::Identity;
pub use identity::fingerprint::fingerprint;
pub(crate) use identity::provenance::{Lineage, Span};
pub(crate) use identity::{differences, job};
pub use old_rank::OldRank;
pub use progress::Stats;
pub use ranks::group::Group;
pub(crate) use ranks::layouts;
#[cfg(test)]
pub(crate) use snapshot::load_in;
pub(crate) use snapshot::load_without_state;
pub use snapshot::{Snapshot, UnreadState, load, load_lazily};
pub use stored::{Artifacts, Stored};
