//! States, tensors and artifacts as they cross between Python and the library.

pub(crate) mod allocator;
pub(crate) mod artifacts;
pub(crate) mod memory;
pub(crate) mod streams;
pub(crate) mod tree;
