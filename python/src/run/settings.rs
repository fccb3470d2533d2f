//! Turns a run's keywords into the library's `Config`.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use stepkeep::devices::{DeviceCheck, Topology};
use stepkeep::{Config, SnapshotMode};

use crate::runtime::errors::invalid;

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct Settings {
    config: Config,
    /// The pools, if the caller named any.
    devices: Option<Topology>,
    /// Whether the package is to lend the state's tensors to the commits.
    #[pyo3(get)]
    borrows: bool,
    /// Whether a resume may move the state to other devices.
    #[pyo3(get)]
    moves_devices: bool,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Keywords {
    root: PathBuf,
    resume: String,
    verify: String,
    interval: String,
    keep_last: usize,
    keep_every: Option<usize>,
    background: bool,
    snapshot: String,
    staging_bytes: Option<String>,
    devices: Option<Vec<(String, Vec<String>)>>,
    device_check: String,
    device_map: Vec<(String, String)>,
    allow_changes: Vec<String>,
    replay: bool,
    reshard: bool,
    per_rank: Vec<String>,
    deadline: String,
    deadline_margin: Option<Duration>,
    on_commit_error: String,
    check_finite: bool,
    watch: bool,
    stall_after: Option<Duration>,
    mirror: Option<String>,
    mirror_wait: Option<Duration>,
    mirror_patience: Option<Duration>,
}

#[pymethods]
impl Settings {
    #[new]
    fn new(keywords: Keywords) -> PyResult<Self> {
        keywords.parse()
    }

    #[getter]
    fn root(&self) -> PathBuf {
        self.config.root().into()
    }
}

impl Keywords {
    fn parse(self) -> PyResult<Settings> {
        let device_check = parse("device_check", &self.device_check)?;
        let mut config = Config::new(self.root)
            .resume(parse("resume", &self.resume)?)
            .verify(parse("verify", &self.verify)?)
            .interval(parse("interval", &self.interval)?)
            .keep_last(self.keep_last)
            .background(self.background)
            .device_check(device_check)
            .device_counter(Arc::new(torch_device_count))
            .allow_changes(self.allow_changes)
            .replay(self.replay)
            .reshard(self.reshard)
            .per_rank(self.per_rank)
            .deadline(parse("deadline", &self.deadline)?)
            .on_commit_error(parse("on_commit_error", &self.on_commit_error)?)
            .check_finite(self.check_finite)
            .memory_may_move(true)
            .checks_after_start(true)
            .watch(self.watch);
        for (from, to) in self.device_map {
            config = config.device_map([(parse("device_map", &from)?, parse("device_map", &to)?)]);
        }
        if let Some(time) = self.stall_after {
            config = config.stall_after(time);
        }
        if let Some(url) = self.mirror {
            config = config.mirror(url);
        }
        if let Some(most) = self.mirror_wait {
            config = config.mirror_wait(most);
        }
        if let Some(most) = self.mirror_patience {
            config = config.mirror_patience(most);
        }
        if let Some(margin) = self.deadline_margin {
            config = config.deadline_margin(margin);
        }
        if let Some(steps) = self.keep_every {
            config = config.keep_every(steps);
        }
        if let Some(size) = self.staging_bytes {
            config = config.staging_bytes(naming("staging_bytes", stepkeep::parse_size(&size))?);
        }
        let devices = naming("devices", self.devices.map(topology).transpose())?;
        let borrows = parse::<SnapshotMode>("snapshot", &self.snapshot)? == SnapshotMode::Borrow;
        Ok(Settings {
            config,
            devices,
            borrows: borrows && self.background,
            moves_devices: device_check == DeviceCheck::Any,
        })
    }
}

fn parse<T: FromStr<Err = stepkeep::Error>>(keyword: &str, text: &str) -> PyResult<T> {
    naming(keyword, text.parse())
}

/// Adds the keyword to a parser's error, which quotes only the value.
fn naming<T>(keyword: &str, parsed: stepkeep::Result<T>) -> PyResult<T> {
    parsed.map_err(|error| invalid(&format!("{keyword}: {error}")))
}

fn topology(pools: Vec<(String, Vec<String>)>) -> stepkeep::Result<Topology> {
    pools
        .into_iter()
        .try_fold(Topology::new(), |topology, (role, tags)| {
            let devices: stepkeep::Result<Vec<_>> = tags.iter().map(|tag| tag.parse()).collect();
            Ok(topology.with_pool(role, devices?))
        })
}

impl Settings {
    /// The settings with their devices. It may load the GPU driver, so call it without the GIL.
    pub(crate) fn resolve(&self) -> stepkeep::Result<Config> {
        Ok(match self.devices.clone() {
            Some(pools) => self.config.clone().devices(pools.discover_if_needed()?),
            None => self.config.clone().record_gpus_when(torch_uses_cuda),
        })
    }
}

fn torch_uses_cuda() -> bool {
    let ask = |py: Python| {
        py.import("stepkeep._tensors.torch_backend")?
            .call_method0("uses_cuda")?
            .is_truthy()
    };
    matches!(crate::runtime::interpreter::attach(ask), Some(Ok(true)))
}

fn torch_device_count(kind: &str) -> Option<u32> {
    let ask = |py: Python| {
        py.import("stepkeep._tensors.torch_backend")?
            .call_method1("device_count", (kind,))?
            .extract()
    };
    crate::runtime::interpreter::attach(ask)?.ok()?
}
