//! A root on disk: immutable objects, the generations that name them, and one writer at a time.
//!
//! Nothing here knows of loops, tensors or devices. `docs/format.md` describes the files and
//! the order in which they change.

mod admin;
mod format;
mod gc;
pub(crate) mod hashing;
mod journal;
mod lease;
mod object_health;
mod ranks;
mod read;
mod root;
mod transfer;
mod uncached;
mod write;

#[cfg(test)]
mod tests;

pub(crate) use admin::repair::Candidate;
pub(crate) use format::current::{Current, Listed, Rewound};
pub use format::digest::Digest;
pub(crate) use format::digest::ObjectRef;
pub(crate) use format::envelope;
pub(crate) use format::index::{Entry, Table};
pub(crate) use format::layout::{CURRENT, OBJECTS, is_reserved, object_name};
pub(crate) use format::manifest::Manifest;
pub(crate) use format::version::{Format, Magic, Unreadable};
pub(crate) use gc::disk_usage::Amount;
pub(crate) use gc::pins::Pinned;
pub(crate) use gc::retention::Retention;
pub(crate) use journal::Journal;
pub(crate) use lease::holder::{Holder, Patience, Sighting, Writers};
pub(crate) use lease::workspace::Workspace;
pub(crate) use lease::{DEAD_AFTER, RENEWED_WITHIN};
pub(crate) use ranks::{other_layout, rank_name, rank_of};
pub(crate) use read::artifact_reader::{Shelf, Sink, Uncommitted};
pub(crate) use read::history::{History, Parts};
pub(crate) use read::loader::{Accept, Found, Generation, Loader, Whole, read_newest};
pub(crate) use read::objects::split_damage;
pub(crate) use read::scratch::Strangers;
pub(crate) use root::Root;
pub(crate) use transfer::{Incoming, Outgoing};
pub(crate) use write::draft::{Blob, Changes, Draft, Origin, Put, Source};
pub(crate) use write::leased_root::Writer;
pub(crate) use write::writer::Receipt;

/// The store's parsers, for tests that feed them directly.
#[cfg(any(test, fuzzing))]
pub(crate) mod parsers {
    pub(crate) use super::format::index::apply as apply_index;
    pub(crate) use super::format::manifest::decode_parts;
    pub(crate) use super::lease::Record;
}
