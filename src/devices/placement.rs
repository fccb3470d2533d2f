//! Where a resume puts what the checkpoint had on each device.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Topology;
use crate::state::Device;
use crate::{Error, Result};

/// Says how many devices of a kind, such as `xpu`, the job's framework has, if it can tell.
pub type DeviceCounter = dyn Fn(&str) -> Option<u32> + Send + Sync;

/// The caller's map, and the rule for the devices that it leaves out. The default moves nothing.
#[derive(Clone, Default)]
pub(crate) struct Placement {
    chosen: BTreeMap<Device, Device>,
    /// The entries of the caller's map that this resume leaves out.
    skipped: Vec<Device>,
    /// `None` unless the rule applies.
    current: Option<Topology>,
    counter: Option<Arc<DeviceCounter>>,
}

/// Refuses a map that could not be followed on any machine.
pub(crate) fn check_map(map: &[(Device, Device)]) -> Result<()> {
    for (position, (from, to)) in map.iter().enumerate() {
        if map[..position].iter().any(|(earlier, _)| earlier == from) {
            return Err(Error::invalid(format!(
                "device_map names {from} twice; give each device one target"
            )));
        }
        if [from, to]
            .iter()
            .any(|d| d.kind() == "cuda" && d.index().is_none())
        {
            return Err(Error::invalid(format!(
                "device_map takes {from} to {to}; say which GPU, such as `cuda:0`"
            )));
        }
    }
    Ok(())
}

impl Placement {
    /// For [`DeviceCheck::Any`](super::DeviceCheck::Any). Refuses a map to a device that is absent.
    pub(crate) fn between(
        stored: &Topology,
        current: &Topology,
        map: &[(Device, Device)],
        counter: Option<Arc<DeviceCounter>>,
    ) -> Result<Self> {
        let mut placement = Self {
            current: Some(current.clone()),
            counter,
            ..Self::default()
        };
        let is_restart =
            stored.pools().eq(current.pools()) && stored.gpus().len() == current.gpus().len();
        for (from, to) in map {
            if placement.by_rule(to) != *to {
                return Err(Error::device(format!(
                    "device_map takes {from} to {to}, which this run does not have; indexes \
                     count from 0 within CUDA_VISIBLE_DEVICES"
                )));
            }
            // A job is restarted with the same map, which must not move on what it has moved once.
            let is_target = from != to && map.iter().any(|(_, target)| target == from);
            if is_restart && is_target {
                placement.skipped.push(from.clone());
            } else {
                placement.chosen.insert(from.clone(), to.clone());
            }
        }
        Ok(placement)
    }

    pub(crate) fn device_for(&self, stored: &Device) -> Device {
        let chosen = self.chosen.get(stored).cloned();
        chosen.unwrap_or_else(|| self.by_rule(stored))
    }

    /// Each stored GPU and each device of the map that moves, and where to.
    pub(crate) fn moves(&self, stored: &Topology) -> BTreeMap<String, String> {
        let gpus = stored.gpus().iter().map(|gpu| Device::cuda(gpu.index()));
        (gpus.chain(self.chosen.keys().cloned()))
            .map(|from| (from.to_string(), self.device_for(&from).to_string()))
            .filter(|(from, to)| from != to)
            .collect()
    }

    pub(crate) fn skipped(&self) -> &[Device] {
        &self.skipped
    }

    fn by_rule(&self, stored: &Device) -> Device {
        match (self.indexes_of(stored.kind()), stored.index()) {
            (Some(present), _) if present.is_empty() => Device::cpu(),
            (Some(present), Some(index)) if !present.contains(&index) => {
                stored.with_index(present[index as usize % present.len()])
            }
            _ => stored.clone(),
        }
    }

    /// `None` if nothing says which devices of this kind there are.
    fn indexes_of(&self, kind: &str) -> Option<Vec<u32>> {
        let current = self.current.as_ref().filter(|_| kind != "cpu")?;
        let is_named = kind == "cuda" && current.pools().next().is_some();
        match &self.counter {
            Some(count) if !is_named => Some((0..count(kind)?).collect()),
            _ => (kind == "cuda").then(|| current.gpus().iter().map(|gpu| gpu.index()).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::Gpu;

    fn machine(indexes: &[u32]) -> Topology {
        let gpu = |&index| Gpu::new(index, index.to_string(), "A100", (8, 0));
        (indexes.iter().map(gpu)).fold(Topology::new(), Topology::with_gpu)
    }

    fn placed(placement: &Placement, tags: &str) -> String {
        let place = |tag: &str| placement.device_for(&tag.parse().unwrap()).to_string();
        Vec::from_iter(tags.split(' ').map(place)).join(" ")
    }

    fn gpu_map(pairs: &[(u32, u32)]) -> Vec<(Device, Device)> {
        let pair = |&(from, to)| (Device::cuda(from), Device::cuda(to));
        pairs.iter().map(pair).collect()
    }

    #[test]
    fn a_device_stays_or_wraps_around_or_becomes_the_cpu() {
        let tags = "cuda:0 cuda:1 cuda:2 cuda:3 cuda cpu mps:0";
        for (gpus, expected) in [
            (&[0, 1][..], "cuda:0 cuda:1 cuda:0 cuda:1 cuda cpu mps:0"),
            (&[1, 5], "cuda:1 cuda:1 cuda:1 cuda:5 cuda cpu mps:0"),
            (&[], "cpu cpu cpu cpu cpu cpu mps:0"),
        ] {
            let placement = Placement::between(&machine(&[0, 1, 2, 3]), &machine(gpus), &[], None);
            assert_eq!(placed(&placement.unwrap(), tags), expected);
        }
        assert_eq!(placed(&Placement::default(), tags), tags);
    }

    #[test]
    fn the_framework_counts_the_devices_unless_pools_are_named() {
        let on = |current| {
            let counter = Arc::new(|kind: &str| (kind != "numpy").then_some(1));
            let placement = Placement::between(&machine(&[]), &current, &[], Some(counter));
            placed(&placement.unwrap(), "cuda:1 xpu:1 numpy")
        };
        assert_eq!(on(Topology::new()), "cuda:0 xpu:0 numpy");
        let named = Topology::new().with_pool("quantize", [Device::cpu()]);
        assert_eq!(on(named), "cpu xpu:0 numpy");
    }

    #[test]
    fn a_restart_with_the_same_map_moves_nothing_twice() {
        let (map, two) = (gpu_map(&[(1, 0), (2, 1), (3, 1)]), machine(&[0, 1]));
        let from = |stored| Placement::between(stored, &two, &map, None).unwrap();
        let (four, tags) = (machine(&[0, 1, 2, 3]), "cuda:0 cuda:1 cuda:2");
        assert_eq!(placed(&from(&four), tags), "cuda:0 cuda:0 cuda:1");
        assert_eq!(placed(&from(&two), tags), "cuda:0 cuda:1 cuda:1");
        assert_eq!(from(&two).skipped(), [Device::cuda(1)]);
    }

    #[test]
    fn a_bad_map_is_refused_by_name() {
        let (one, no_index) = (machine(&[0]), [(Device::cpu(), "cuda".parse().unwrap())]);
        let absent = Placement::between(&one, &one, &gpu_map(&[(3, 1)]), None);
        for (outcome, expected) in [
            (check_map(&gpu_map(&[(3, 0), (3, 1)])), "cuda:3 twice"),
            (check_map(&no_index), "say which GPU"),
            (absent.map(drop), "cuda:1, which this run does not have"),
        ] {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
