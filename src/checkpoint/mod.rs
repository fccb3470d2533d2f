//! The extension that commits at boundaries and resumes from the last commit.

mod adapter;
mod admission;
mod artifact;
mod config;
mod deadline;
pub(crate) mod differences;
mod extension;
mod fingerprint;
mod forecast;
mod group;
mod handle;
mod identity;
pub(crate) mod job;
mod mirroring;
mod open;
mod options;
mod party;
mod pipeline;
mod prepare;
mod publisher;
mod reconcile;
mod schedule;
mod search;
mod session;
mod snapshot;
mod staging;
mod stored;

#[cfg(test)]
mod tests;

pub use adapter::{Adapter, Capture, Handover};
pub use artifact::Artifact;
pub use config::Config;
pub use deadline::Deadline;
pub use extension::Checkpoint;
pub use fingerprint::fingerprint;
pub use group::Group;
pub use handle::{CheckpointHandle, Stats};
pub use identity::Identity;
pub use options::{Interval, OnCommitError, Resume};
pub(crate) use prepare::name_steps;
pub use snapshot::{Snapshot, load};
pub use stored::{Artifacts, Stored};
