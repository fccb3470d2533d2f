//! The extension that commits at boundaries and resumes from the last commit.

mod adapter;
mod artifact;
mod commit;
mod config;
mod extension;
mod handle;
mod identity;
mod mirroring;
mod ranks;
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
pub use config::options::{Interval, OnCommitError, Resume};
pub use extension::Checkpoint;
pub use handle::{CheckpointHandle, Stats};
pub use identity::Identity;
pub use identity::fingerprint::fingerprint;
pub(crate) use identity::{differences, job};
pub use ranks::group::Group;
pub(crate) use resume::restore::name_steps;
pub use snapshot::{Snapshot, load};
pub use stored::{Artifacts, Stored};
