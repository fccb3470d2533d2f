//! Reading a root. None of this needs the lease, or changes what a root holds.

pub(super) mod artifact_reader;
pub(super) mod audit;
pub(super) mod classify;
pub(super) mod history;
pub(super) mod late_check;
pub(super) mod load;
pub(super) mod locator;
pub(super) mod metadata;
pub(super) mod objects;
pub(super) mod outlines;
pub(super) mod scratch;
pub(super) mod uncached;
pub(super) mod unread;
pub(super) mod verify;
