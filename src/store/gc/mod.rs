//! Garbage collection: which generations stay, and removing the objects that none of them names.

pub(super) mod catalog;
pub(super) mod collector;
pub(super) mod disk_usage;
pub(super) mod refcounts;
pub(super) mod retention;
