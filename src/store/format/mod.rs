//! The files of a root: their names, and how each is encoded. `docs/format.md` is the specification.

pub(crate) mod current;
pub(crate) mod digest;
pub(crate) mod envelope;
pub(crate) mod index;
pub(crate) mod layout;
pub(crate) mod manifest;
pub(crate) mod version;
