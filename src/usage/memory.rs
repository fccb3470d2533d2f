//! The machine's memory, and a cgroup's limit on it.

use std::fs;
use std::path::{Path, PathBuf};

use super::cgroup::Cgroup;

/// All in bytes.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct MachineMemory {
    pub(super) total: Option<u64>,
    pub(super) used: Option<u64>,
    /// The tightest limit of the process's cgroups, if that is below the total.
    pub(super) limit: Option<u64>,
    /// The machine's available memory, or what a limit leaves if that is less: under Slurm and in
    /// containers it is the limit that kills.
    pub(super) available: Option<u64>,
}

/// How much memory this process could still take.
pub(crate) fn available_memory() -> Option<u64> {
    MachineMemory::read(Path::new("/"), "self").available
}

impl MachineMemory {
    pub(super) fn read(system: &Path, process: &str) -> Self {
        // Not `procfs`: it refuses a file that lacks lines which we do not need, as gVisor's does.
        let machine = text(&system.join("proc/meminfo"));
        let bytes = |key| field(&machine, key).map(|kib| kib.saturating_mul(1024));
        let (total, free) = (bytes("MemTotal:"), bytes("MemAvailable:"));
        let groups = Cgroup::all(system, process).map(|group| limits(&group));
        // Version 1 writes "no limit" as a very large number.
        let binds = |(limit, _): &(u64, u64)| total.is_none_or(|total| *limit < total);
        let (limits, rooms): (Vec<_>, Vec<_>) = groups.flatten().filter(binds).unzip();
        Self {
            total,
            used: total
                .zip(free)
                .map(|(total, free)| total.saturating_sub(free)),
            limit: limits.into_iter().min(),
            available: rooms.into_iter().chain(free).min(),
        }
    }
}

/// Each limit from a group up, with the room under it.
fn limits(group: &Cgroup) -> Vec<(u64, u64)> {
    // Page cache is not counted as used: the kernel gives it up before it kills. It cannot give up
    // `shmem`, which has page-locked memory and `/dev/shm`.
    let (limit, used) = match group.is_unified {
        true => ("memory.max", ["anon", "shmem"]),
        false => ("memory.limit_in_bytes", ["total_rss", "total_shmem"]),
    };
    let read = |folder: PathBuf| {
        let limit: u64 = text(&folder.join(limit)).trim().parse().ok()?;
        let stat = text(&folder.join("memory.stat"));
        let used = used.iter().filter_map(|key| field(&stat, key));
        Some((limit, used.fold(limit, u64::saturating_sub)))
    };
    group.folders().filter_map(read).collect()
}

/// Empty if the file cannot be read.
pub(crate) fn text(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default()
}

/// The number after `key`, among lines like `key 123`.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(key)).then(|| words.next()?.parse().ok())?
    })
}

/// An amount of memory in words.
pub(crate) fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib @ ..1.0 => format!("{:.0} KiB", (mib * 1024.0).ceil()),
        mib @ ..1023.5 => format!("{mib:.0} MiB"),
        mib => format!("{:.1} GiB", mib / 1024.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::system_of;

    fn read(files: &[(&str, &str)]) -> MachineMemory {
        MachineMemory::read(system_of(files).path(), "self")
    }

    fn available(files: &[(&str, &str)]) -> Option<u64> {
        read(files).available
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   8 kB\n");

    #[test]
    fn without_a_limit_the_machine_decides() {
        let group = ("proc/self/cgroup", "0::/\n");
        assert_eq!(
            available(&[MACHINE, group, ("sys/fs/cgroup/memory.max", "max\n")]),
            Some(8192)
        );
        assert_eq!(available(&[]), None);
    }

    #[test]
    fn a_limit_on_a_parent_group_counts() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "5000\n"),
            (
                "sys/fs/cgroup/job/memory.stat",
                "anon_thp 7\nanon 1000\nfile 3000\n",
            ),
        ];
        let expected = MachineMemory {
            total: Some(99 * 1024),
            used: Some(91 * 1024),
            limit: Some(5000),
            available: Some(4000),
        };
        assert_eq!(read(&files), expected);
    }

    #[test]
    fn shared_and_pinned_memory_count_as_used() {
        let version_2 = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "5000\n"),
            (
                "sys/fs/cgroup/memory.stat",
                "anon 1000\nfile 3500\nshmem 3000\n",
            ),
        ];
        let version_1 = [
            ("proc/self/cgroup", "4:memory:/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            (
                "sys/fs/cgroup/memory/memory.stat",
                "shmem 1\ntotal_rss 1000\ntotal_shmem 3000\n",
            ),
        ];
        assert_eq!(
            [available(&version_2), available(&version_1)],
            [Some(1000); 2]
        );
    }

    #[test]
    fn a_version_1_limit_counts() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu:/job\n4:memory:/job\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/job/memory.stat", "total_rss 500\n"),
            (
                "sys/fs/cgroup/memory/memory.limit_in_bytes",
                "9223372036854771712\n",
            ),
        ];
        assert_eq!(available(&files), Some(2500));
        assert_eq!(read(&[files[0], files[1], files[4]]).limit, None);
    }
}
