//! A root on disk: immutable objects, the generations that name them, and one writer at a time.
//!
//! Nothing here knows of loops, tensors or devices. `docs/internals/format.md` describes the files
//! and the order in which they change.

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
mod write;

#[cfg(test)]
mod tests;

pub(crate) use admin::fork::{Seed, SeedState, Staging};
pub(crate) use admin::gc::collect_garbage;
pub(crate) use admin::repair::{Candidate, find_candidates, prepare_repair};
pub(crate) use admin::rewind::{NewHead, republish};
pub(crate) use format::current::{Current, Listed, Rewound};
pub use format::digest::Digest;
pub(crate) use format::digest::Location;
pub(crate) use format::digest::ObjectRef;
pub(crate) use format::generation::Generation;
pub(crate) use format::index::{Entry, Table};
pub(crate) use format::layout::{STAGING_MARK, is_reserved, object_name};
pub(crate) use format::manifest::Manifest;
pub(crate) use format::version::{Format, Magic, Unreadable};
pub(crate) use format::{envelope, gaps};
pub(crate) use gc::catalog::Pinned;
pub(crate) use gc::disk_usage::{Amount, leftovers, size_on_disk};
pub(crate) use gc::retention::Retention;
pub(crate) use journal::Journal;
pub(crate) use lease::holder::{Holder, Sighting, SignOfLife, Writers};
pub(crate) use lease::status_file::{read_pulse, say_watched, take_watched, write_pulse};
pub(crate) use lease::workspace::Workspace;
pub(crate) use lease::{DEAD_AFTER, Lease, RENEWED_WITHIN};
pub(crate) use ranks::{
    member_root, member_roots, other_layout, rank_name, rank_of, rank_roots, refusal_of_ranks,
};
pub(crate) use read::artifact_reader::{ArtifactReader, Sink, Uncommitted};
pub(crate) use read::audit::audit;
pub(crate) use read::classify::has_generations;
pub(crate) use read::history::{History, Parts};
pub(crate) use read::late_check::{Fetch, LateCheck, Lazily};
#[cfg(test)]
pub(crate) use read::load::load;
pub(crate) use read::load::{
    Accept, Allocate, Found, Loaded, Wishes, load_for_run, load_newest, verify_newest,
};
pub(crate) use read::metadata::{Continuation, Label, outline};
pub(crate) use read::objects::{read_whole, split_damage};
pub(crate) use read::scratch::Strangers;
pub(crate) use read::unread::{UnreadPart, keep_newest, read_parts};
pub(crate) use read::verify::{PassedOver, Verified, Verifier, first_whole, refuse_damage};
pub(crate) use root::Root;
pub(crate) use transfer::{Incoming, Outgoing};
pub(crate) use write::artifact_file;
pub(crate) use write::draft::{Blob, Changes, Draft, Hashed, Origin, Put, Source};
pub(crate) use write::leased_root::LeasedRoot;
pub(crate) use write::writer::{Receipt, RunSettings, Writer};

/// What tests need to read a root's files directly.
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(unused_imports))]
pub(crate) mod parsers {
    pub(crate) use super::format::index::apply as apply_index;
    pub(crate) use super::format::layout::{CURRENT, OBJECTS};
    pub(crate) use super::format::manifest::decode_parts;
    pub(crate) use super::lease::Record;
    pub(crate) use super::read::objects::Fsync;
}
