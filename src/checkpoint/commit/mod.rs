//! Making commits: when they are due, what they capture, and how that becomes durable.

mod borrowing;
pub(super) mod capture;
pub(super) mod committer;
mod disk_forecast;
mod retry;
pub(super) mod schedule;
pub(super) mod staging;
pub(super) mod time_limit;
