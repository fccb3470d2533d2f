//! Garbage collection: which generations stay, and removing the objects that none of them names.

pub(crate) mod collector;
pub(crate) mod disk_usage;
pub(crate) mod pins;
pub(crate) mod refcounts;
pub(crate) mod retention;
