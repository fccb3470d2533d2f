//! Changing a root: taking its lease, and committing generations to it.

mod adoption;
pub(crate) mod artifact_file;
pub(super) mod batch;
pub(super) mod draft;
pub(super) mod leased_root;
pub(super) mod lost_objects;
pub(super) mod object_writer;
mod repack;
pub(super) mod table_edit;
pub(super) mod writer;
