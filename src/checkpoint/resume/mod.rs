//! The start of an attempt: open the root, select a generation, and restore the job from it.

pub(crate) mod open;
pub(crate) mod restore;
pub(crate) mod select;
