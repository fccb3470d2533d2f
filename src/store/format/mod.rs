//! The files of a root: their names, and how each is encoded. `docs/internals/format.md` is the
//! specification.

pub(super) mod current;
pub(super) mod digest;
pub(crate) mod envelope;
pub(crate) mod gaps;
pub(super) mod generation;
pub(super) mod index;
pub(super) mod layout;
pub(super) mod manifest;
pub(super) mod version;
