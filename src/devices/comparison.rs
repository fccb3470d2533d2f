//! Compares a checkpoint's topology with this run's.

use std::collections::{BTreeMap, BTreeSet};

use super::{DeviceCheck, Gpu, Topology};
use crate::state::Device;
use crate::{Difference, Error, Result};

/// Whether the devices matched: false if only a relaxed `check` let them pass.
///
/// Otherwise [`Error::Mismatch`], with each difference that `check` does not allow.
pub(crate) fn compare(stored: &Topology, current: &Topology, check: DeviceCheck) -> Result<bool> {
    let found = Found::between(stored, current);
    let advice = match check {
        _ if found.layout.is_empty() && found.physical.is_empty() => return Ok(true),
        DeviceCheck::Any => return Ok(false),
        _ if !found.layout.is_empty() => {
            "resume with the same device pools and the same number and models of GPUs, or set \
             the device check to `any`, after which results may not be bit-exact"
        }
        DeviceCheck::SameModel => return Ok(false),
        DeviceCheck::Strict if uuids(stored) == uuids(current) && found.uuid_differs => {
            "these are the same GPUs in another order: put them back with CUDA_VISIBLE_DEVICES, \
             or set the device check to `same-model`, after which results may not be bit-exact"
        }
        DeviceCheck::Strict => {
            "these are other GPUs of the same model: to accept them, set the device check to \
             `same-model`, after which results may not be bit-exact"
        }
    };
    let mut differences = found.layout;
    if check == DeviceCheck::Strict {
        differences.extend(found.physical);
    }
    Err(Error::Mismatch {
        differences,
        advice: advice.into(),
    })
}

#[derive(Default)]
struct Found {
    /// What only `any` allows.
    layout: Vec<Difference>,
    /// UUIDs and serial numbers.
    physical: Vec<Difference>,
    uuid_differs: bool,
}

impl Found {
    fn between(stored: &Topology, current: &Topology) -> Self {
        let mut found = Self::default();
        for (role, [old, new]) in pair_up(stored.pools(), current.pools()) {
            let path = format!("devices.pools.{role}");
            found
                .layout
                .extend(differ(path, old.map(list), new.map(list)));
        }
        let [old, new] = [stored, current].map(|t| t.gpus().iter().map(|gpu| (gpu.index(), gpu)));
        for (index, pair) in pair_up(old, new) {
            let path = format!("devices.gpus.{index}");
            match pair {
                [Some(old), Some(new)] => found.add_gpu(&path, old, new),
                [old, new] => found
                    .layout
                    .extend(differ(path, old.map(model), new.map(model))),
            }
        }
        found
    }

    fn add_gpu(&mut self, path: &str, old: &Gpu, new: &Gpu) {
        // A field that is unknown on either side proves nothing. Only a serial can be, as it is
        // wherever NVML is absent.
        let field = |name: &str, show: fn(&Gpu) -> Option<String>| {
            differ(format!("{path}.{name}"), Some(show(old)?), Some(show(new)?))
        };
        self.layout.extend(field("model", |gpu| Some(model(gpu))));
        self.layout.extend(field("compute_capability", |gpu| {
            let (major, minor) = gpu.compute_capability();
            Some(format!("{major}.{minor}"))
        }));
        self.uuid_differs |= old.uuid() != new.uuid();
        self.physical
            .extend(field("uuid", |gpu| Some(gpu.uuid().into())));
        self.physical
            .extend(field("serial", |gpu| gpu.serial().map(Into::into)));
    }
}

/// The stored and the current value of each key that either has.
fn pair_up<K: Ord, V>(
    stored: impl Iterator<Item = (K, V)>,
    current: impl Iterator<Item = (K, V)>,
) -> BTreeMap<K, [Option<V>; 2]> {
    let mut pairs: BTreeMap<_, _> = stored.map(|(key, old)| (key, [Some(old), None])).collect();
    for (key, new) in current {
        pairs.entry(key).or_default()[1] = Some(new);
    }
    pairs
}

fn differ(path: String, stored: Option<String>, current: Option<String>) -> Option<Difference> {
    (stored != current).then(|| Difference::new(path, stored, current))
}

fn list(devices: &[Device]) -> String {
    let tags: Vec<_> = devices.iter().map(Device::to_string).collect();
    format!("[{}]", tags.join(", "))
}

fn model(gpu: &Gpu) -> String {
    format!("{:?}", gpu.model())
}

fn uuids(topology: &Topology) -> BTreeSet<&str> {
    topology.gpus().iter().map(Gpu::uuid).collect()
}

#[cfg(test)]
mod tests {
    use super::DeviceCheck::{Any, SameModel, Strict};
    use super::*;

    /// One A100 for each letter, all in one pool.
    fn machine(uuids: &str) -> Topology {
        let pool = Topology::new().with_pool("quantize", (0..uuids.len() as u32).map(Device::cuda));
        (0..).zip(uuids.chars()).fold(pool, |topology, (i, uuid)| {
            topology.with_gpu(Gpu::new(i, uuid, "A100", (8, 0)))
        })
    }

    fn alone(gpu: Gpu) -> Topology {
        Topology::new().with_gpu(gpu)
    }

    #[track_caller]
    fn refusal(stored: &Topology, current: &Topology, check: DeviceCheck) -> (Vec<String>, String) {
        match compare(stored, current, check) {
            Err(Error::Mismatch {
                differences,
                advice,
            }) => (differences.iter().map(|d| d.to_string()).collect(), advice),
            other => panic!("not a mismatch: {other:?}"),
        }
    }

    #[test]
    fn the_same_devices_match_physically_under_every_check() {
        for check in [Strict, SameModel, Any] {
            assert!(compare(&machine("ab"), &machine("ab"), check).unwrap());
            assert!(compare(&Topology::new(), &Topology::new(), check).unwrap());
        }
    }

    #[test]
    fn four_gpus_resume_on_two_only_under_any() {
        for check in [Strict, SameModel] {
            let (lines, advice) = refusal(&machine("abcd"), &machine("ab"), check);
            assert_eq!(
                lines,
                [
                    "devices.pools.quantize: checkpoint has [cuda:0, cuda:1, cuda:2, cuda:3], \
                     this run has [cuda:0, cuda:1]",
                    "devices.gpus.2: checkpoint has \"A100\", this run has nothing",
                    "devices.gpus.3: checkpoint has \"A100\", this run has nothing",
                ]
            );
            assert!(advice.contains("`any`") && !advice.contains("same-model"));
        }
        assert!(!compare(&machine("abcd"), &machine("ab"), Any).unwrap());
    }

    #[test]
    fn a_cpu_checkpoint_does_not_resume_on_a_gpu() {
        let (lines, _) = refusal(&Topology::new(), &machine("a"), SameModel);
        assert_eq!(
            lines,
            [
                "devices.pools.quantize: checkpoint has nothing, this run has [cuda:0]",
                "devices.gpus.0: checkpoint has nothing, this run has \"A100\"",
            ]
        );
    }

    #[test]
    fn reordered_gpus_are_refused_with_the_way_back() {
        let (lines, advice) = refusal(&machine("ab"), &machine("ba"), Strict);
        assert_eq!(
            lines,
            [
                "devices.gpus.0.uuid: checkpoint has a, this run has b",
                "devices.gpus.1.uuid: checkpoint has b, this run has a",
            ]
        );
        assert!(advice.contains("CUDA_VISIBLE_DEVICES") && advice.contains("`same-model`"));
    }

    #[test]
    fn other_gpus_of_the_same_model_pass_only_when_relaxed() {
        let (_, advice) = refusal(&machine("ab"), &machine("ac"), Strict);
        assert!(advice.contains("`same-model`") && !advice.contains("CUDA_VISIBLE_DEVICES"));
        assert!(!compare(&machine("ab"), &machine("ac"), SameModel).unwrap());
    }

    #[test]
    fn another_model_is_refused_under_either_check() {
        let stored = alone(Gpu::new(0, "a", "A100", (8, 0)));
        let current = alone(Gpu::new(0, "b", "H100", (9, 0)));
        let expected = [
            "devices.gpus.0.model: checkpoint has \"A100\", this run has \"H100\"",
            "devices.gpus.0.compute_capability: checkpoint has 8.0, this run has 9.0",
            "devices.gpus.0.uuid: checkpoint has a, this run has b",
        ];
        let (lines, advice) = refusal(&stored, &current, Strict);
        assert_eq!(lines, expected);
        assert!(!advice.contains("same-model"));
        assert_eq!(refusal(&stored, &current, SameModel).0, expected[..2]);
    }

    #[test]
    fn order_within_a_pool_matters() {
        let pool = |order: [u32; 2]| machine("ab").with_pool("forward", order.map(Device::cuda));
        let (lines, _) = refusal(&pool([0, 1]), &pool([1, 0]), SameModel);
        assert!(lines.len() == 1 && lines[0].starts_with("devices.pools.forward: "));
    }

    #[test]
    fn serials_count_only_when_both_are_known() {
        let with = |serial| alone(Gpu::new(0, "a", "A100", (8, 0)).with_serial(serial));
        assert!(compare(&with("1"), &with(""), Strict).unwrap());
        assert!(compare(&with(""), &with("1"), Strict).unwrap());
        let (lines, advice) = refusal(&with("1"), &with("2"), Strict);
        assert_eq!(
            lines,
            ["devices.gpus.0.serial: checkpoint has 1, this run has 2"]
        );
        assert!(!advice.contains("another order"));
        assert!(!compare(&with("1"), &with("2"), SameModel).unwrap());
    }
}
