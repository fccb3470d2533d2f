//! The platform: the disk, the host, memory and threads.
//!
//! The store reaches the outside only through the traits [`disk::Disk`] and [`host::Host`], so that
//! tests can put a simulated machine behind them.

mod abort;
mod at_exit;
pub(crate) mod buffer;
#[cfg(target_os = "linux")]
mod direct_io;
pub(crate) mod disk;
mod file_lock;
pub(crate) mod host;
pub(crate) mod os_disk;
pub(crate) mod process_local;
pub(crate) mod sync;

pub(crate) mod env;
mod fs_type;
mod os_writer;
pub(crate) mod pool;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, unused_imports))]
pub(crate) mod sim;
