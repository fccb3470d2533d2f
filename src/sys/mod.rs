//! The platform: the disk, the host, memory and threads.
//!
//! Code that opens, commits to or reads a root does so through the traits [`disk::Disk`] and
//! [`host::Host`], so that tests can put a simulated machine (`sim`) behind them. Nothing here
//! knows what a root is.

mod abort;
mod at_exit;
pub(crate) mod buffer;
#[cfg(target_os = "linux")]
mod direct_io;
pub(crate) mod disk;
pub(crate) mod env;
mod file_lock;
mod fs_type;
pub(crate) mod host;
#[cfg(target_os = "linux")]
mod mapped_file;
pub(crate) mod os_disk;
mod os_writer;
pub(crate) mod pool;
pub(crate) mod process_local;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, unused_imports))]
pub(crate) mod sim;
pub(crate) mod stream;
pub(crate) mod subprocess;
pub(crate) mod sync;
