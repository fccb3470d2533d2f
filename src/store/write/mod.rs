//! Changing a root: taking its lease, and committing generations to it.

pub(crate) mod batch;
pub(crate) mod draft;
pub(crate) mod leased_root;
pub(crate) mod lost_objects;
pub(crate) mod object_writer;
pub(crate) mod table_edit;
pub(crate) mod writer;
