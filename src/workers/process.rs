//! Who is on a board, and the clock that they share.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};

use crate::sys::host::{Host, Liveness, OsHost, Process};

/// A process of this machine, in a form that a reused pid does not match. Unknown parts are 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Member {
    pub(super) pid: u32,
    pub(super) started: u64,
    pub(super) namespace: u64,
}

impl Member {
    pub(super) fn current() -> Self {
        let process = OsHost::new().process();
        Self {
            pid: process.pid,
            started: process.started.unwrap_or(0),
            namespace: process.pid_namespace.unwrap_or(0),
        }
    }

    /// Never true of a process in another container, whose pid means nothing here.
    pub(super) fn is_gone(self) -> bool {
        let host = OsHost::new();
        let process = Process {
            pid: self.pid,
            started: Some(self.started).filter(|ticks| *ticks > 0),
            pid_namespace: Some(self.namespace),
            ..host.process()
        };
        host.liveness(&process) == Liveness::Gone
    }

    pub(super) fn store(self, words: &[AtomicU64; 3]) {
        let values = [self.pid.into(), self.started, self.namespace];
        for (word, value) in words.iter().zip(values) {
            // Relaxed: the slot's state, or the board's file appearing, publishes them.
            word.store(value, Ordering::Relaxed);
        }
    }

    pub(super) fn load(words: &[AtomicU64; 3]) -> Self {
        let [pid, started, namespace] = words.each_ref().map(|w| w.load(Ordering::Relaxed));
        Self {
            pid: pid as u32,
            started,
            namespace,
        }
    }
}

pub(super) fn is_unused(pid: u32) -> bool {
    Pid::from_raw(pid as i32).is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

/// Milliseconds on the clock that all processes of a machine share.
pub(super) fn now_ms() -> u64 {
    // The coarse clock never needs a system call, whatever the machine's clock source is.
    #[cfg(target_os = "linux")]
    let now = clock_gettime(ClockId::MonotonicCoarse);
    #[cfg(not(target_os = "linux"))]
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

static FORKS: AtomicU64 = AtomicU64::new(0);

/// A number that differs in a forked child, and is cheaper to read than the pid.
#[allow(unsafe_code)]
pub(super) fn forks() -> u64 {
    extern "C" fn in_child() {
        // Relaxed: the child has one thread.
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: the handler only adds to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    FORKS.load(Ordering::Relaxed)
}
