//! The start of an attempt: open the root, select a generation, and restore the job from it.

pub(super) mod open;
pub(super) mod reshard;
pub(super) mod restore;
mod select;
