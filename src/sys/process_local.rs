//! Values that a forked child must leave alone.

use crate::{Error, Result};

/// A value that belongs to the process that made it. A forked child cannot use it, and leaks it
/// instead of dropping it: its destructor would remove the parent's files and wait for threads
/// that the child does not have.
pub(crate) struct ProcessLocal<T> {
    pid: u32,
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            pid: std::process::id(),
            value: Some(value),
        }
    }

    pub(crate) fn get(&self) -> Result<&T> {
        let value = self
            .value
            .as_ref()
            .filter(|_| self.pid == std::process::id());
        value.ok_or_else(|| forked(self.pid))
    }

    pub(crate) fn get_mut(&mut self) -> Result<&mut T> {
        let pid = self.pid;
        let value = self.value.as_mut().filter(|_| pid == std::process::id());
        value.ok_or_else(|| forked(pid))
    }
}

fn forked(pid: u32) -> Error {
    Error::invalid(format!(
        "this run belongs to process {pid}; a forked child cannot use it, so make this call in \
         the parent process"
    ))
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}
