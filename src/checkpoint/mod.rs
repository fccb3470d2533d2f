//! The extension that commits at boundaries and resumes from the last commit.

mod adapter;
mod artifact;
mod commit;
mod config;
mod damage;
mod extension;
mod handle;
mod identity;
mod mirroring;
mod progress;
mod ranks;
mod reporter;
mod resume;
mod session;
mod snapshot;
mod stored;

#[cfg(test)]
mod tests;

pub use adapter::{Adapter, Capture, Handover};
pub use artifact::Artifact;
pub use config::Config;
pub use config::deadline::Deadline;
pub use config::options::{Interval, OnCommitError, Resume, SnapshotMode, Verify};
pub(crate) use damage::name_steps;
pub use extension::Checkpoint;
pub use handle::CheckpointHandle;
pub use identity::Identity;
pub use identity::fingerprint::fingerprint;
pub(crate) use identity::{differences, job};
pub use progress::Stats;
pub use ranks::group::Group;
pub(crate) use snapshot::load_without_state;
pub use snapshot::{Snapshot, UnreadState, load, load_lazily};
pub use stored::{Artifacts, Stored};
