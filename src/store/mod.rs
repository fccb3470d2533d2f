//! A root on disk: immutable objects, the generations that name them, and one writer at a time.
//!
//! Nothing here knows of loops, tensors or devices. `docs/format.md` describes the files and
//! the order in which they change.

mod abort;
mod at_exit;
mod audit;
mod batch;
mod changes;
mod collect;
mod commit;
mod current;
mod digest;
mod disk;
mod edit;
pub(crate) mod envelope;
mod exchange;
mod file_lock;
mod findings;
mod fork;
mod generation;
mod hashers;
mod history;
mod holder;
mod host;
mod index;
mod inspect;
mod journal;
mod lanes;
mod layout;
mod lease;
mod ledger;
mod leftovers;
mod lost;
mod manifest;
mod objects;
#[cfg(target_os = "linux")]
mod os_direct;
mod os_disk;
mod pins;
mod pulse;
mod ranks;
mod reclaim;
mod retention;
mod scratch;
mod shelf;
mod surgery;
mod uncached;
mod workspace;
mod writer;

#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, unused_imports))]
pub(crate) mod sim;
#[cfg(test)]
mod tests;

pub(crate) use changes::{Blob, Changes, Draft, Origin, Put, Source};
pub(crate) use commit::Receipt;
pub(crate) use current::{Current, Listed, Rewound};
pub use digest::Digest;
pub(crate) use digest::ObjectRef;
pub(crate) use exchange::{Incoming, Outgoing};
pub(crate) use fork::ProcessLocal;
pub(crate) use generation::{Accept, Found, Generation, Loader, Whole, read_newest};
pub(crate) use hashers::Hashers;
pub(crate) use history::{History, Parts};
pub(crate) use holder::{Holder, Patience, Sighting, Writers};
pub(crate) use host::{Host, Liveness, OsHost, Process, Task};
pub(crate) use index::{Entry, Table};
pub(crate) use journal::Journal;
pub(crate) use layout::{Env, Format, Magic, Root, Unreadable, is_reserved, object_name};
pub(crate) use lease::{DEAD_AFTER, RENEWED_WITHIN};
pub(crate) use leftovers::Amount;
pub(crate) use manifest::Manifest;
pub(crate) use objects::split_damage;
pub(crate) use pins::Pinned;
pub(crate) use ranks::{other_layout, rank_name, rank_of};
pub(crate) use retention::Retention;
pub(crate) use scratch::Strangers;
pub(crate) use shelf::{Shelf, Sink, Uncommitted};
pub(crate) use surgery::Candidate;
pub(crate) use workspace::Workspace;
pub(crate) use writer::Writer;
#[cfg(feature = "mirror")]
pub(crate) use {
    disk::{Disk, is_unsupported, may_be_removed},
    os_disk::OsDisk,
};
