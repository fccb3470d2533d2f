//! The control groups that count a process's memory.

use std::path::{Path, PathBuf};

use procfs_core::{FromRead, ProcessCGroups};

/// A process's group in one hierarchy.
pub(crate) struct Cgroup {
    /// Whether it is of version 2. The two versions name their files differently.
    pub(crate) is_unified: bool,
    mount: PathBuf,
    path: PathBuf,
}

impl Cgroup {
    /// `system` stands for `/`, and `process` is a pid or `self`.
    pub(crate) fn all(system: &Path, process: &str) -> impl Iterator<Item = Self> {
        let groups = ProcessCGroups::from_file(system.join(format!("proc/{process}/cgroup")));
        groups.into_iter().flatten().filter_map(|group| {
            let mount = match &group.controllers[..] {
                [] => "sys/fs/cgroup",
                [only] if only == "memory" => "sys/fs/cgroup/memory",
                _ => return None,
            };
            Some(Self {
                is_unified: group.controllers.is_empty(),
                mount: system.join(mount),
                path: group.pathname.trim_start_matches('/').into(),
            })
        })
    }

    /// The folder of this group, and then those of the groups above it.
    pub(crate) fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.path.ancestors().map(|group| self.mount.join(group))
    }
}
