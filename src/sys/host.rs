//! What stepkeep needs of a machine besides its disk: clocks, randomness, threads and processes.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, fs, io};

use procfs_core::FromRead;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use super::disk::Guard;
use super::sync;

/// All that is not the disk and would make a test slow or unrepeatable.
pub(crate) trait Host: Send + Sync {
    /// Monotonic time since some fixed instant.
    fn now(&self) -> Duration;
    /// Milliseconds since 1970. Only ever shown to people.
    fn wall_ms(&self) -> u64;
    fn sleep(&self, time: Duration);
    /// Bits that no other writer draws, also after a fork.
    fn random(&self) -> io::Result<u128>;
    /// How many threads may hash at once. With none, the caller's own does.
    fn cores(&self) -> usize;
    /// The ranges of the CPUs that this process may run on, where that is known.
    fn cpus(&self) -> Option<Vec<(u32, u32)>> {
        None
    }
    /// This process.
    fn process(&self) -> Process;
    fn liveness(&self, process: &Process) -> Liveness;
    /// Removes a file when this process exits, unless it is killed.
    fn remove_at_exit(&self, path: &Path);
    /// Calls `tick` every `period`, off the caller's thread. No call follows the guard's drop.
    fn every(&self, period: Duration, tick: Box<dyn FnMut() + Send>) -> io::Result<Guard>;
    /// Runs `work` off the caller's thread.
    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<Task>;
}

/// Work on another thread, or none. Dropping it waits for the work.
#[derive(Default)]
pub(crate) struct Task(Option<JoinHandle<()>>);

impl Drop for Task {
    fn drop(&mut self) {
        // A callback may end the very thread that calls it.
        let is_other =
            |thread: &JoinHandle<()>| thread.thread().id() != std::thread::current().id();
        if let Some(thread) = self.0.take().filter(is_other) {
            // A panic has printed its message, and whoever awaits a result sees that none came.
            let _ = thread.join();
        }
    }
}

/// Names a process so that neither a reused pid nor another machine is mistaken for it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub(crate) host: String,
    pub(crate) boot: Option<String>,
    /// Containers share a boot id but not their pids.
    pub(crate) pid_namespace: Option<u64>,
    pub(crate) pid: u32,
    /// In clock ticks since boot.
    pub(crate) started: Option<u64>,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} on {}", self.pid, self.host.escape_debug())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Liveness {
    Alive,
    Gone,
    /// It ran where this process cannot look.
    Unknown,
}

pub(crate) struct OsHost {
    epoch: Instant,
}

impl OsHost {
    pub(crate) fn new() -> Self {
        let epoch = Instant::now();
        Self { epoch }
    }
}

impl Host for OsHost {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn wall_ms(&self) -> u64 {
        let since = SystemTime::UNIX_EPOCH.elapsed();
        since.map_or(0, |time| time.as_millis() as u64)
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }

    fn random(&self) -> io::Result<u128> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(u128::from_le_bytes(bytes))
    }

    fn cores(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn cpus(&self) -> Option<Vec<(u32, u32)>> {
        let status = procfs_core::process::Status::from_file("/proc/self/status");
        status.ok()?.cpus_allowed_list
    }

    fn process(&self) -> Process {
        let pid = std::process::id();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let namespace = fs::metadata("/proc/self/ns/pid");
        Process {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            boot: boot.ok().map(|id| id.trim().into()),
            pid_namespace: namespace.ok().map(|meta| meta.ino()),
            pid,
            started: process_status(pid).map(|(started, _)| started),
        }
    }

    fn liveness(&self, other: &Process) -> Liveness {
        let me = self.process();
        let comparable = me.boot.is_some()
            && me.pid_namespace.is_some()
            && other.started.is_some()
            && (&me.host, &me.boot) == (&other.host, &other.boot)
            && me.pid_namespace == other.pid_namespace;
        let pid = i32::try_from(other.pid).ok().and_then(Pid::from_raw);
        let Some(pid) = pid.filter(|_| comparable) else {
            return Liveness::Unknown;
        };
        match process_status(other.pid) {
            Some((started, ended)) if ended || Some(started) != other.started => Liveness::Gone,
            Some(_) => Liveness::Alive,
            // `/proc` may hide other users' processes, so its silence proves nothing.
            None if test_kill_process(pid) == Err(rustix::io::Errno::SRCH) => Liveness::Gone,
            None => Liveness::Unknown,
        }
    }

    fn remove_at_exit(&self, path: &Path) {
        super::at_exit::remove(path);
    }

    fn every(&self, period: Duration, mut tick: Box<dyn FnMut() + Send>) -> io::Result<Guard> {
        let (stop, stopped) = mpsc::channel::<()>();
        let ticking = move || {
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                tick();
            }
        };
        // A tuple drops in order: hang up, then wait.
        Ok(Box::new((
            stop,
            self.spawn("stepkeep-lease", Box::new(ticking))?,
        )))
    }

    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<Task> {
        Ok(Task(Some(sync::spawn(name, work)?)))
    }
}

/// When a process started, and whether it has ended and only waits to be reaped.
fn process_status(pid: u32) -> Option<(u64, bool)> {
    let stat = procfs_core::process::Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    let ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
    Some((stat.starttime, ended))
}
