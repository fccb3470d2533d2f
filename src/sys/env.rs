//! The disk and the host that a root lies on.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::abort::abortable;
use super::disk::Disk;
use super::host::{Host, OsHost};
use super::os_disk::OsDisk;

/// The real machine, or a simulated one.
#[derive(Clone)]
pub(crate) struct Env {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) host: Arc<dyn Host>,
}

impl Env {
    pub(crate) fn real() -> Self {
        Self {
            disk: Arc::new(OsDisk),
            host: Arc::new(OsHost::new()),
        }
    }

    /// Makes reads and writes fail once `flag` is set.
    pub(crate) fn aborting_on(self, flag: Arc<AtomicBool>) -> Self {
        let disk = abortable(self.disk, flag);
        Self { disk, ..self }
    }
}
