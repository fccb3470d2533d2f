//! Reading a root. None of this needs the lease, or changes what a root holds.

pub(crate) mod artifact_reader;
pub(crate) mod audit;
pub(crate) mod classify;
pub(crate) mod history;
pub(crate) mod loader;
pub(crate) mod objects;
pub(crate) mod scratch;
