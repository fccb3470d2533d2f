//! Making commits: when they are due, and how a capture becomes durable.

pub(crate) mod committer;
pub(crate) mod disk_forecast;
pub(crate) mod pipeline;
pub(crate) mod retry;
pub(crate) mod schedule;
pub(crate) mod staging;
