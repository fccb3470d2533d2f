//! Telling the OOM killer's work from any other death, by the kernel's counts of its kills.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::usage::{Cgroup, field, text};

const READ_EVERY: Duration = Duration::from_secs(1);
/// A launcher may take this long to end after it has lost a process.
const RECENT: Duration = Duration::from_secs(60);

pub(super) struct OomCounters {
    /// The kills on the whole machine, which may be other users' processes.
    machine: Counter,
    cgroup: Counter,
    read: Instant,
}

struct Counter {
    files: Vec<PathBuf>,
    kills: u64,
    rose: Option<Instant>,
}

impl OomCounters {
    /// `system` is the folder that has `proc` and `sys`.
    pub(super) fn new(system: &Path) -> Self {
        let files = Cgroup::all(system, "self").filter_map(counter_file);
        Self {
            machine: Counter::new(vec![system.join("proc/vmstat")]),
            cgroup: Counter::new(files.collect()),
            read: Instant::now(),
        }
    }

    pub(super) fn poll(&mut self) {
        if self.read.elapsed() >= READ_EVERY {
            self.read = Instant::now();
            self.machine.has_risen();
            self.cgroup.has_risen();
        }
    }

    /// Whether it explains the failure of a job that has just ended, by SIGKILL or not.
    pub(super) fn explains(&mut self, was_killed: bool) -> bool {
        self.cgroup.has_risen() || (was_killed && self.machine.has_risen())
    }
}

fn counter_file(group: Cgroup) -> Option<PathBuf> {
    let own = group.folders().next()?;
    // What `srun` starts is in a sibling group, below that of the whole job.
    let is_job = |folder: &PathBuf| {
        (folder.file_name()).is_some_and(|name| name.as_encoded_bytes().starts_with(b"job_"))
    };
    Some(match group.is_unified {
        true => group
            .folders()
            .find(is_job)
            .unwrap_or(own)
            .join("memory.events"),
        false => own.join("memory.oom_control"),
    })
}

impl Counter {
    fn new(files: Vec<PathBuf>) -> Self {
        let kills = Self::sum(&files);
        let rose = None;
        Self { files, kills, rose }
    }

    fn sum(files: &[PathBuf]) -> u64 {
        (files
            .iter()
            .filter_map(|file| field(&text(file), "oom_kill")))
        .sum()
    }

    /// Reads it, and says whether it has risen lately.
    fn has_risen(&mut self) -> bool {
        let kills = Self::sum(&self.files);
        if kills > std::mem::replace(&mut self.kills, kills) {
            self.rose = Some(Instant::now());
        }
        self.rose.is_some_and(|then| then.elapsed() < RECENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::system_of;

    /// Whether one more kill in `file` explains a bad exit code, and a SIGKILL.
    fn explains(membership: &str, file: &str) -> [bool; 2] {
        let before = "oom_kill_disable 0\noom_kill 4\n";
        let system = system_of(&[("proc/self/cgroup", membership), (file, before)]);
        let mut watch = OomCounters::new(system.path());
        assert!(!watch.explains(true), "earlier kills are not this job's");
        std::fs::write(system.path().join(file), before.replace('4', "5")).unwrap();
        [false, true].map(|was_killed| watch.explains(was_killed))
    }

    #[test]
    fn kill_in_our_cgroup_or_our_slurm_jobs_explains_any_failure() {
        for (membership, file) in [
            ("0::/pod\n", "pod/memory.events"),
            (
                "0::/slurm/job_7/step_batch/user\n",
                "slurm/job_7/memory.events",
            ),
            ("5:cpu:/\n4:memory:/pod\n", "memory/pod/memory.oom_control"),
        ] {
            let file = format!("sys/fs/cgroup/{file}");
            assert_eq!(explains(membership, &file), [true; 2], "{file}");
        }
    }

    #[test]
    fn kill_elsewhere_on_the_machine_explains_only_a_sigkill() {
        assert_eq!(explains("0::/pod\n", "proc/vmstat"), [false, true]);
    }
}
