//! A board's shared memory: the file that backs it, its layout, and the slots in it.

pub(super) mod file;
pub(super) mod layout;
pub(super) mod slot;
