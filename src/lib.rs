//! Lets a long loop survive being killed.
//!
//! A job is a [`Plan`] of steps. Between steps, a [`Checkpoint`] asks the job's [`Adapter`] for
//! its state and its finished artifacts, and commits them to a folder. After any kill the same
//! program resumes from the last commit, and ends with the same bytes as if it had run straight.
//!
//! ```no_run
#![doc = include_str!("../examples/resume.rs")]
//! ```
//!
//! - **Atomic.** After a kill or a power cut, the root opens at the last commit that was
//!   reported durable, or at the one in flight.
//! - **Verified.** No byte reaches the adapter before it is checked against its digest.
//! - **Fails closed.** A damaged or mismatched root is an [`Error`], never a fresh start.
//! - **One writer,** also where file locks do nothing.
//! - **Pays for new bytes only.** A commit reads and writes no earlier artifact, except to move
//!   small ones out of a pack that is mostly dead.
//! - **Leaves foreign files alone.**
//!
//! Events go to [`tracing`] under the target `stepkeep`. Install a subscriber to see warnings,
//! such as a fall back from a damaged generation.

mod checkpoint;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod devices;
mod error;
mod events;
pub mod limits;
mod looper;
mod mirror;
mod monitor;
pub mod operate;
mod paths;
mod root_path;
mod slurm;
pub mod state;
mod store;
mod sys;
pub mod testing;
mod units;
pub mod usage;
mod wire;
pub mod workers;

#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(test)]
#[cfg(not(fuzzing))]
mod fuzzing;
#[cfg(test)]
mod proof;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod test_support;
#[cfg(test)]
mod thread_group;

/// What only the Python package needs. It may change in any release.
#[doc(hidden)]
pub mod binding {
    pub use crate::checkpoint::{UnreadState, load_lazily};
    pub use crate::devices::placement::DeviceCounter;
    pub use crate::error::ChangedWhileBorrowed;
    pub use crate::state::allocator::{Allocation, Allocator};
    pub use crate::state::tensor::Layout;
    pub use crate::sys::buffer::{ForeignMemory, Sink};
    pub use crate::sys::stream::Stream;
}

pub use bytes::Bytes;
pub use checkpoint::{
    Adapter, Artifact, Artifacts, Capture, Checkpoint, CheckpointHandle, Config, Deadline, Group,
    Handover, Identity, Interval, OldRank, OnCommitError, Replay, Resume, Snapshot, SnapshotMode,
    Stats, Stored, Verify, fingerprint, load,
};
pub use error::{Damage, Difference, Error, Result};
pub use looper::{
    Boundary, Deferred, End, Extension, Looper, Outcome, Plan, Run, Signal, Step, StopHandle,
    StopReason,
};
pub use state::{DType, Tensor, Value};
pub use store::Digest;
pub use units::{parse_duration, parse_size};
