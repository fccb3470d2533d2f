//! Writing to a mirror. A run tries the server (`probe`), becomes the one writer (`claim`), and then
//! adds generations (`publish`) from a thread of its own (`uploader`).

mod claim;
mod pace;
pub(super) mod probe;
mod publish;
pub(super) mod uploader;
