//! The two hot loops of `run.track`.

pub(crate) mod fingerprints;
pub(crate) mod signatures;
