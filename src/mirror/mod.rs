//! A root's objects and its head in an object store or in another folder.
//!
//! The protocol is written once, over [`bucket::Bucket`]. `docs/internals/format.md` describes the
//! keys, and why a writer that was replaced can do no harm.

mod address;
mod bucket;
mod choices;
mod connection;
mod head;
mod keys;
mod patience;
mod recover;
mod remote;
#[cfg(feature = "mirror")]
mod stores;
mod transfer;
mod write;

#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
pub(crate) mod memory;

pub(crate) use address::Address;
pub(crate) use choices::Choices;
pub(crate) use connection::Store;
pub(crate) use head::MirroredGeneration;
pub(crate) use patience::Patience;
pub(crate) use recover::Recovery;
pub(crate) use remote::Mirror;
pub(crate) use write::probe::is_mirror;
pub(crate) use write::uploader::Uploader;
