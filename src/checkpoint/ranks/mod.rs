//! Several processes that commit together.

pub(crate) mod collective;
pub(crate) mod group;
