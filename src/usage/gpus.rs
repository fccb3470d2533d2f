//! The GPUs' memory and load, from NVML.

use std::fs;
use std::path::Path;

use super::reading::GpuReading;
use super::tree::Tree;

/// When NVML is loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuUse {
    Always,
    /// Once the process has opened a GPU, so that a run on the CPU touches no GPU library.
    OnceOpened,
}

pub(super) struct Gpus {
    /// `None` once it was tried.
    waiting: Option<GpuUse>,
    library: Option<nvml::Library>,
}

impl Gpus {
    pub(super) fn new(when: GpuUse) -> Self {
        Self {
            waiting: Some(when),
            library: None,
        }
    }

    /// `process` is the folder of the tree's first process in `/proc`.
    pub(super) fn read(&mut self, process: &Path, tree: &Tree) -> Option<Vec<GpuReading>> {
        let is_due = |when: &mut GpuUse| *when == GpuUse::Always || has_gpu_open(process);
        if self.waiting.take_if(is_due).is_some() {
            self.library = nvml::Library::load();
        }
        self.library.as_mut()?.read(tree)
    }
}

fn has_gpu_open(process: &Path) -> bool {
    let descriptors = fs::read_dir(process.join("fd"))
        .into_iter()
        .flatten()
        .flatten();
    // The second is how WSL reaches a GPU.
    let is_gpu = |file: std::path::PathBuf| {
        ["/dev/nvidiactl", "/dev/dxg"]
            .map(Path::new)
            .contains(&&*file)
    };
    descriptors
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .any(is_gpu)
}

#[cfg(feature = "cuda")]
mod nvml {
    use std::collections::HashMap;
    use std::os::unix::fs::MetadataExt;

    use nvml_wrapper::enums::device::UsedGpuMemory;
    use nvml_wrapper::error::NvmlError;
    use nvml_wrapper::{Device, Nvml};

    use super::{GpuReading, Tree};

    /// The inode that Linux gives to the machine's own pid namespace.
    const HOST_NAMESPACE: u64 = 0xEFFF_FFFC;

    pub(super) struct Library {
        nvml: Box<Nvml>,
        /// Whether NVML's pids are known to be those that we see.
        same_pids: bool,
        /// For each GPU, the time of the newest sample of load that was used.
        seen: HashMap<u32, u64>,
    }

    impl Library {
        pub(super) fn load() -> Option<Self> {
            let namespace = std::fs::metadata("/proc/self/ns/pid");
            Some(Self {
                nvml: Box::new(Nvml::init().ok()?),
                same_pids: namespace.is_ok_and(|meta| meta.ino() == HOST_NAMESPACE),
                seen: HashMap::new(),
            })
        }

        pub(super) fn read(&mut self, tree: &Tree) -> Option<Vec<GpuReading>> {
            let indexes = 0..self.nvml.device_count().ok()?;
            Some(
                indexes
                    .map(|i| self.read_one(i, tree).unwrap_or_default())
                    .collect(),
            )
        }

        fn read_one(&mut self, index: u32, tree: &Tree) -> Option<GpuReading> {
            let device = self.nvml.device_by_index(index).ok()?;
            let (memory, rates) = (device.memory_info().ok(), device.utilization_rates().ok());
            let users = device.running_compute_processes().ok();
            self.same_pids |= users.iter().flatten().any(|user| tree.contains(user.pid));
            let users = users.filter(|users| self.same_pids || users.is_empty());
            let ours = users
                .map(|users| Vec::from_iter(users.into_iter().filter(|u| tree.contains(u.pid))));
            let bytes = |used: &UsedGpuMemory| match used {
                UsedGpuMemory::Used(bytes) => Some(*bytes),
                UsedGpuMemory::Unavailable => None,
            };
            Some(GpuReading {
                uuid: device.uuid().ok(),
                total_memory: memory.as_ref().map(|memory| memory.total),
                total_memory_used: memory.map(|memory| memory.used),
                total_load: rates.map(|rates| f64::from(rates.gpu) / 100.0),
                memory: (ours.as_ref())
                    .and_then(|ours| ours.iter().map(|u| bytes(&u.used_gpu_memory)).sum()),
                load: ours.and_then(|ours| match ours.is_empty() {
                    true => Some(0.0),
                    false => load(&device, tree, self.seen.entry(index).or_default()),
                }),
            })
        }
    }

    /// The sum of each member's newest sample.
    fn load(device: &Device, tree: &Tree, seen: &mut u64) -> Option<f64> {
        let mut samples = match device.process_utilization_stats(*seen) {
            // No process has run a kernel since.
            Err(NvmlError::NotFound) => Vec::new(),
            other => other.ok()?,
        };
        samples.sort_by_key(|sample| sample.timestamp);
        *seen = samples.last().map_or(*seen, |sample| sample.timestamp);
        let ours = samples.iter().filter(|sample| tree.contains(sample.pid));
        let newest: HashMap<_, _> = ours
            .map(|sample| (sample.pid, f64::from(sample.sm_util)))
            .collect();
        Some(
            newest
                .values()
                .fold(0.0, |sum, load| sum + load / 100.0)
                .min(1.0),
        )
    }
}

#[cfg(not(feature = "cuda"))]
mod nvml {
    pub(super) enum Library {}

    impl Library {
        pub(super) fn load() -> Option<Self> {
            None
        }

        pub(super) fn read(&mut self, _: &super::Tree) -> Option<Vec<super::GpuReading>> {
            match *self {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn library_waits_until_the_process_has_opened_a_gpu() {
        let process = crate::test_support::system_of(&[("fd/0", "")]);
        let (mut gpus, tree) = (Gpus::new(GpuUse::OnceOpened), Tree::new(0));
        assert_eq!(
            (gpus.read(process.path(), &tree), gpus.waiting.is_some()),
            (None, true)
        );
        std::os::unix::fs::symlink("/dev/nvidiactl", process.path().join("fd/7")).unwrap();
        gpus.read(process.path(), &tree);
        assert_eq!(gpus.waiting, None);
    }
}
