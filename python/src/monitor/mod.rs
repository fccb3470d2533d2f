//! The native side of `stepkeep.usage` and `stepkeep.workers`.

pub(crate) mod usage;
pub(crate) mod workers;
