//! An operator's changes to a root.

pub(super) mod fork;
pub(super) mod gc;
pub(super) mod repair;
pub(super) mod rewind;
