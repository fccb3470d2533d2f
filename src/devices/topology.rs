//! The description of a run's devices, and the rules that it must keep.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Gpu;
use crate::limits::check_name;
use crate::state::Device;
use crate::{Error, Result};

/// The devices that a run uses for each role, and the GPUs that it can see.
///
/// The default has no pools and no GPUs: a run on the CPU. The builder methods never fail; a
/// checkpoint refuses a topology with a repeated role or index, an empty UUID, or a pool that
/// names a CUDA device that is not among its GPUs.
///
/// The JSON form is stored in manifests and events, and is stable.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    pools: Vec<Pool>,
    gpus: Vec<Gpu>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Pool {
    role: String,
    devices: Vec<Device>,
}

impl Topology {
    /// No pools and no GPUs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the devices that play a role, such as `quantize`. Their order matters, since it
    /// usually decides which one gets which work; the order of the roles does not.
    #[must_use]
    pub fn with_pool(
        mut self,
        role: impl Into<String>,
        devices: impl IntoIterator<Item = Device>,
    ) -> Self {
        self.pools.push(Pool {
            role: role.into(),
            devices: devices.into_iter().collect(),
        });
        self.pools.sort_by(|a, b| a.role.cmp(&b.role));
        self
    }

    /// Describes a visible GPU by hand, in place of discovery.
    #[must_use]
    pub fn with_gpu(mut self, gpu: Gpu) -> Self {
        self.gpus.push(gpu);
        self.gpus.sort_by_key(Gpu::index);
        self
    }

    /// Replaces the GPUs with those that the CUDA driver shows to this process.
    ///
    /// This loads and initialises the driver, but creates no context. Set
    /// `CUDA_VISIBLE_DEVICES` first, and fork first if a child is to use CUDA.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the driver is absent or fails, a GPU has no UUID, or a pool names a
    /// GPU that is not visible. A driver with no GPUs to show is not an error.
    #[cfg(feature = "cuda")]
    pub fn discover(mut self) -> Result<Self> {
        self.gpus = super::discovery::visible_gpus()?;
        self.validate()?;
        Ok(self)
    }

    /// Discovers the GPUs without initialising the driver in this process. If that fails, it is
    /// done here after all, which also names the error.
    #[cfg(feature = "cuda")]
    pub(crate) fn discover_in_child(mut self) -> Result<Self> {
        let Some(gpus) = super::child::visible_gpus() else {
            return self.discover();
        };
        self.gpus = gpus;
        self.validate()?;
        Ok(self)
    }

    /// Discovers the GPUs only if a pool names a CUDA device, so that a run on the CPU loads no
    /// GPU library.
    ///
    /// # Errors
    ///
    /// Those of `discover`. Without the `cuda` feature, [`Error::Device`] if it is needed.
    pub fn discover_if_needed(self) -> Result<Self> {
        if self.cuda_devices().next().is_none() {
            return Ok(self);
        }
        #[cfg(feature = "cuda")]
        return self.discover();
        #[cfg(not(feature = "cuda"))]
        Err(Error::device(
            "a pool names a CUDA device, but stepkeep was built without its `cuda` feature; \
             turn that on, or describe the GPUs with `Topology::with_gpu`",
        ))
    }

    /// Each role with its devices, sorted by role.
    pub fn pools(&self) -> impl Iterator<Item = (&str, &[Device])> {
        (self.pools.iter()).map(|pool| (pool.role.as_str(), pool.devices.as_slice()))
    }

    /// The visible GPUs, sorted by index.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    fn cuda_devices(&self) -> impl Iterator<Item = (&str, &Device)> {
        self.pools()
            .flat_map(|(role, devices)| devices.iter().map(move |device| (role, device)))
            .filter(|(_, device)| device.kind() == "cuda")
    }

    /// Refuses a topology that contradicts itself, or that could not identify its GPUs.
    pub(crate) fn validate(&self) -> Result<()> {
        let mut roles = HashSet::new();
        for (role, _) in self.pools() {
            check_name("the role of a device pool", role)?;
            if !roles.insert(role) {
                let message = format!(
                    "there are two device pools for the role {role:?}; give each pool a role of \
                     its own"
                );
                return Err(Error::invalid(message));
            }
        }
        let mut indexes = HashSet::new();
        for gpu in &self.gpus {
            let index = gpu.index();
            if !indexes.insert(index) {
                return Err(Error::invalid(format!("cuda:{index} is described twice")));
            }
            if gpu.uuid().trim().is_empty() {
                return Err(Error::device(format!(
                    "cuda:{index} has no UUID, so a resume could not tell it from another GPU"
                )));
            }
        }
        for (role, device) in self.cuda_devices() {
            match device.index() {
                Some(index) if indexes.contains(&index) => {}
                Some(_) => return Err(self.absent(role, device)),
                None => {
                    return Err(Error::invalid(format!(
                        "the pool {role:?} names `cuda` with no index; say which, such as `cuda:0`"
                    )));
                }
            }
        }
        Ok(())
    }

    fn absent(&self, role: &str, device: &Device) -> Error {
        let visible = self.gpus.iter().map(|gpu| format!("cuda:{}", gpu.index()));
        let known = match Vec::from_iter(visible).join(", ") {
            none if none.is_empty() => "no GPU was discovered or described".to_owned(),
            some => format!("the visible GPUs are {some}"),
        };
        Error::device(format!(
            "the pool {role:?} names {device}, but {known}; indexes count from 0 within \
             CUDA_VISIBLE_DEVICES"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(index: u32, uuid: &str) -> Gpu {
        Gpu::new(index, uuid, "H100", (9, 0))
    }

    #[test]
    fn json_is_pinned_whatever_the_order_of_building() {
        let topology = Topology::new()
            .with_pool("quantize", [Device::cuda(1), Device::cuda(0)])
            .with_pool("offload", [Device::cpu()])
            .with_gpu(gpu(1, "b").with_serial(""))
            .with_gpu(gpu(0, "a").with_serial("165"));
        let golden = concat!(
            r#"{"pools":[{"role":"offload","devices":["cpu"]},"#,
            r#"{"role":"quantize","devices":["cuda:1","cuda:0"]}],"gpus":["#,
            r#"{"index":0,"uuid":"a","serial":"165","model":"H100","compute_capability":[9,0]},"#,
            r#"{"index":1,"uuid":"b","serial":null,"model":"H100","compute_capability":[9,0]}]}"#
        );
        assert_eq!(serde_json::to_string(&topology).unwrap(), golden);
        assert_eq!(serde_json::from_str::<Topology>(golden).unwrap(), topology);
        topology.validate().unwrap();

        let cpu = serde_json::to_string(&Topology::default()).unwrap();
        assert_eq!(cpu, r#"{"pools":[],"gpus":[]}"#);
    }

    #[test]
    fn contradictions_are_refused() {
        let pool = |tag: &str| Topology::new().with_pool("q", [tag.parse().unwrap()]);
        let one = |tag| pool(tag).with_gpu(gpu(0, "a"));
        for (topology, expected) in [
            (pool("cuda:0"), "no GPU was discovered"),
            (one("cuda:1"), "cuda:1, but the visible GPUs are cuda:0"),
            (one("cuda"), "no index"),
            (pool("cpu").with_pool("q", []), "two device pools"),
            (one("cpu").with_gpu(gpu(0, "b")), "described twice"),
            (one("cpu").with_gpu(gpu(1, " ")), "cuda:1 has no UUID"),
            (pool("cpu").with_pool("r".repeat(5000), []), "5000 bytes"),
        ] {
            let message = topology.validate().unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        pool("mps:0").validate().unwrap();
    }

    #[cfg(not(feature = "cuda"))]
    #[test]
    fn discovery_without_the_feature_says_so() {
        let topology = Topology::new().with_pool("q", [Device::cuda(0)]);
        let message = topology.discover_if_needed().unwrap_err().to_string();
        assert!(message.contains("`cuda` feature"), "{message}");
    }
}
