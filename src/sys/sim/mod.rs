//! A simulated world under the real store code: a disk that loses what was not synced,
//! processes that are killed or paused, calls that fail, and a clock that never waits.

// Only tests and fuzz targets are built with it, and they fail by panicking.
#![allow(clippy::expect_used, clippy::unwrap_used)]

mod allocations;
mod cache;
mod calls;
mod machine;
mod memory_disk;
mod process;
#[cfg(test)]
mod tests;
mod turns;

pub(crate) use allocations::largest_allocation;
pub(crate) use cache::Caches;
pub(crate) use calls::{Call, Fault, Op};
pub(crate) use machine::{Direct, Locks, Machine};
pub(crate) use memory_disk::Loss;
pub(crate) use process::SimProcess;
pub(crate) use turns::interleave;
