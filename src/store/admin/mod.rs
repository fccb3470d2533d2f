//! An operator's changes to a root.

pub(crate) mod gc;
pub(crate) mod repair;
