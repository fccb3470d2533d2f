//! A simulated machine under the real code: a disk that loses what was not synced,
//! processes that are killed or paused, calls that fail, and a clock that never waits.

// Only tests and fuzz targets are built with it, and they fail by panicking.
#![allow(clippy::expect_used, clippy::unwrap_used)]

mod allocations;
mod cache;
mod call;
mod interleaving;
#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod libc_calls;
mod machine;
mod memory_disk;
mod process;
mod process_disk;
#[cfg_attr(not(all(target_os = "linux", target_env = "gnu")), allow(dead_code))]
mod scheduler;
#[cfg(test)]
mod tests;

pub(crate) use allocations::largest_allocation;
pub(crate) use call::{Call, Fault, Op};
pub(crate) use interleaving::interleave;
pub(crate) use machine::{Caches, Direct, Locks, Machine};
pub(crate) use memory_disk::Loss;
pub(crate) use process::SimProcess;
#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
pub(crate) use scheduler::{Turn, run_scheduled};
