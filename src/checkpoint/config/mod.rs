//! The settings of a checkpoint.

pub(super) mod budget;
pub(super) mod deadline;
pub(super) mod options;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use self::budget::Budget;
use self::deadline::Deadline;
use self::options::{Interval, OnCommitError, Resume, SnapshotMode, Verify};
use super::identity::differences::check_pattern;
use super::ranks::group::Group;
use crate::devices::placement::{DeviceCounter, check_map};
use crate::devices::{DeviceCheck, Placement, Topology};
use crate::mirror::{Address, Patience, Store};
use crate::paths::UserPath;
use crate::state::Device;
use crate::state::allocator::Allocator;
use crate::store::Retention;
use crate::{Error, Result, root_path};

/// Where and how to checkpoint. None of this is part of the identity, so it may differ from one
/// attempt to the next, except for the devices.
#[derive(Debug, Clone)]
#[must_use]
pub struct Config {
    root: UserPath,
    pub(crate) resume: Resume,
    pub(crate) verify: Verify,
    pub(crate) interval: Interval,
    pub(crate) retention: Retention,
    pub(crate) background: bool,
    pub(crate) snapshot: SnapshotMode,
    pub(crate) staging: Budget,
    pub(crate) devices: Topology,
    pub(super) device_check: DeviceCheck,
    device_map: Vec<(Device, Device)>,
    device_counter: Option<Callback<DeviceCounter>>,
    pub(crate) allow_changes: Vec<String>,
    pub(super) replay: bool,
    pub(super) reshard: bool,
    pub(super) per_rank: Vec<String>,
    pub(crate) deadline: Deadline,
    pub(super) deadline_margin: Option<Duration>,
    pub(super) on_commit_error: OnCommitError,
    pub(crate) check_finite: bool,
    pub(crate) watch: bool,
    pub(crate) stall_after: Option<Duration>,
    pub(crate) abort: Option<Arc<AtomicBool>>,
    pub(super) memory_may_move: bool,
    pub(super) checks_after_start: bool,
    pub(super) allocator: Option<Callback<Allocator>>,
    /// Or why it is no address.
    pub(crate) mirror: Option<Result<Address, String>>,
    mirror_patience: Duration,
    pub(super) mirror_wait: Option<Duration>,
    pub(crate) group: Option<Callback<dyn Group>>,
    pub(crate) connector: Connector,
    #[cfg(feature = "cuda")]
    gpus_in_use: Option<Callback<dyn Fn() -> bool + Send + Sync>>,
    /// Whether the GPUs among the devices are those that a child process saw.
    #[cfg(feature = "cuda")]
    gpus_from_child: bool,
}

/// The way to a mirror's server. It takes the abort flag.
type Connector = Callback<dyn Fn(Address, Option<Arc<AtomicBool>>) -> Result<Store> + Send + Sync>;

/// Code among the settings, which are cloned and printed.
pub(crate) struct Callback<T: ?Sized>(pub(crate) Arc<T>);

impl<T: ?Sized> Clone for Callback<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> fmt::Debug for Callback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Config {
    /// The defaults, for the folder `root`. It is created if need be, and may hold other files.
    ///
    /// A relative path is fixed now, and a leading `~` or `~user` is expanded. A URL is refused
    /// when the checkpoint opens; see [`Config::mirror`].
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root_path::parse(&root.into()),
            resume: Resume::default(),
            verify: Verify::default(),
            interval: Interval::default(),
            retention: Retention::default(),
            background: true,
            snapshot: SnapshotMode::default(),
            staging: Budget {
                wish: None,
                ranks: 1,
            },
            devices: Topology::default(),
            device_check: DeviceCheck::default(),
            device_map: Vec::new(),
            device_counter: None,
            allow_changes: Vec::new(),
            replay: false,
            reshard: false,
            per_rank: Vec::new(),
            deadline: Deadline::default(),
            deadline_margin: None,
            on_commit_error: OnCommitError::default(),
            check_finite: false,
            watch: true,
            stall_after: None,
            abort: None,
            memory_may_move: false,
            checks_after_start: false,
            allocator: None,
            mirror: None,
            mirror_patience: Patience::DEFAULT_LIMIT,
            mirror_wait: None,
            group: None,
            connector: Callback(Arc::new(Store::connect)),
            #[cfg(feature = "cuda")]
            gpus_in_use: None,
            #[cfg(feature = "cuda")]
            gpus_from_child: false,
        }
    }

    /// The root's folder, as an absolute path.
    pub fn root(&self) -> &Path {
        &self.root.path
    }

    /// Whether to resume. The default is [`Resume::Auto`].
    pub fn resume(mut self, resume: Resume) -> Self {
        self.resume = resume;
        self
    }

    /// When a resume verifies the artifacts. The default is [`Verify::Eager`].
    pub fn verify(mut self, when: Verify) -> Self {
        self.verify = when;
        self
    }

    /// How often to commit. The default is every step.
    pub fn interval(mut self, interval: Interval) -> Self {
        self.interval = interval;
        self
    }

    /// How many of the newest generations to keep. The default and the minimum is 2, so that
    /// there is one to fall back to.
    pub fn keep_last(mut self, generations: usize) -> Self {
        self.retention.keep_last = generations;
        self
    }

    /// Also commits, and keeps, every cursor that is a multiple of `steps`. A later attempt with
    /// other settings drops those that it does not keep itself, and warns first.
    pub fn keep_every(mut self, steps: usize) -> Self {
        self.retention.keep_every = Some(steps as u64);
        self
    }

    /// Whether a boundary returns as soon as the capture is copied, which is the default, or
    /// only once it is durable.
    pub fn background(mut self, background: bool) -> Self {
        self.background = background;
        self
    }

    /// Whether a background commit copies the state first. The default is [`SnapshotMode::Copy`].
    pub fn snapshot(mut self, mode: SnapshotMode) -> Self {
        self.snapshot = mode;
        self
    }

    /// The most memory that a background commit may copy into. What does not fit is written
    /// before the boundary returns. The default is a quarter of the memory that is available
    /// at the first commit, divided among the ranks of a group that share the machine.
    pub fn staging_bytes(mut self, bytes: usize) -> Self {
        self.staging.wish = Some(bytes);
        self
    }

    /// The devices that the job runs on. The default is the CPU alone.
    pub fn devices(mut self, topology: Topology) -> Self {
        self.devices = topology;
        self
    }

    /// For a job that cannot name its devices: records the visible GPUs from the first commit
    /// at which `in_use` returns true, and compares them on resume. Until then, and unless the
    /// checkpoint has GPUs, no GPU library is loaded. A resume that comes before `in_use` asks the
    /// driver in a forked child, so that this process can still fork children that use CUDA.
    #[cfg(feature = "cuda")]
    pub fn record_gpus_when(mut self, in_use: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.gpus_in_use = Some(Callback(Arc::new(in_use)));
        self
    }

    /// How closely the devices must match on resume. The default is [`DeviceCheck::Strict`].
    pub fn device_check(mut self, check: DeviceCheck) -> Self {
        self.device_check = check;
        self
    }

    /// Adds pairs of a stored device and the one that a resume moves its state to. It needs
    /// [`DeviceCheck::Any`], under which a GPU that no pair names stays if it is still there, and
    /// otherwise goes by its index modulo the number of GPUs, or to the CPU if there is none.
    pub fn device_map(mut self, pairs: impl IntoIterator<Item = (Device, Device)>) -> Self {
        self.device_map.extend(pairs);
        self
    }

    /// For bindings whose framework has devices that the topology does not record.
    #[doc(hidden)]
    pub fn device_counter(mut self, counter: Arc<DeviceCounter>) -> Self {
        self.device_counter = Some(Callback(counter));
        self
    }

    /// Adds paths of the identity that may differ on resume, with all below them, such as
    /// `runtime.torch`. `*` stands for one segment. A change is logged and recorded. The path `plan`
    /// lets the plan grow or change after its finished steps.
    pub fn allow_changes(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allow_changes.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Says that the job implements [`Adapter::replay`](crate::Adapter::replay), and does not do a
    /// reused step's work again. Otherwise a fork that lacks its state is refused.
    pub fn replay(mut self, can_replay: bool) -> Self {
        self.replay = can_replay;
        self
    }

    /// Says that the job implements [`Adapter::reshard`](crate::Adapter::reshard). Otherwise what
    /// another number of ranks committed is refused. Each rank must see the old ranks' roots.
    pub fn reshard(mut self, can_reshard: bool) -> Self {
        self.reshard = can_reshard;
        self
    }

    /// Adds paths of the identity that depend on how the work is divided among the ranks, such as
    /// the digest of a rank's rows. They may differ only when the job is resharded.
    pub fn per_rank(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.per_rank.extend(paths.into_iter().map(Into::into));
        self
    }

    /// When this attempt must have ended. The default is Slurm's time limit, if there is one.
    pub fn deadline(mut self, deadline: Deadline) -> Self {
        self.deadline = deadline;
        self
    }

    /// How long before the deadline the last commit should be durable. The default is a minute
    /// for Slurm's deadline, and none for one that you give.
    pub fn deadline_margin(mut self, margin: Duration) -> Self {
        self.deadline_margin = Some(margin);
        self
    }

    /// What to do when the system refuses a commit. The default is [`OnCommitError::Raise`].
    pub fn on_commit_error(mut self, policy: OnCommitError) -> Self {
        self.on_commit_error = policy;
        self
    }

    /// Whether to refuse a commit whose state has NaN or infinity, in a tensor or a float, so
    /// that the good generations stay. Artifacts are not checked. The default is off.
    pub fn check_finite(mut self, check: bool) -> Self {
        self.check_finite = check;
        self
    }

    /// Whether the run reports its phases and its usage, for `stepkeep status`, `log`, `top` and
    /// `run --stall`. The default is on.
    pub fn watch(mut self, watch: bool) -> Self {
        self.watch = watch;
        self
    }

    /// Warns when the loop, or a worker on its board, goes this long with no tick, no boundary
    /// and no change of phase. The default is never.
    pub fn stall_after(mut self, time: Duration) -> Self {
        self.stall_after = Some(time);
        self
    }

    /// Makes the checkpoint's reads and writes fail once `flag` is set, so that a long call
    /// returns early with [`Error::Storage`]. The root stays as a kill would leave it. This is
    /// for interrupting; to stop at the next boundary, use a [`StopHandle`](crate::StopHandle).
    pub fn abort_on(mut self, flag: Arc<AtomicBool>) -> Self {
        self.abort = Some(flag);
        self
    }

    /// For bindings whose [`Bytes`](crate::Bytes) point to memory that the job can free between
    /// boundaries. An artifact that a failed commit cannot copy must then be given again.
    #[doc(hidden)]
    pub fn memory_may_move(mut self, may_move: bool) -> Self {
        self.memory_may_move = may_move;
        self
    }

    /// For bindings whose job can still refuse the checkpoint after the run has started. Such a run
    /// fences the mirror's earlier writer only once it has finished a step, or has one to upload.
    #[doc(hidden)]
    pub fn checks_after_start(mut self, may_refuse: bool) -> Self {
        self.checks_after_start = may_refuse;
        self
    }

    /// For bindings: a resume reads the large values of the state straight into this memory.
    #[doc(hidden)]
    pub fn allocator(mut self, allocator: Arc<Allocator>) -> Self {
        self.allocator = Some(Callback(allocator));
        self
    }

    /// Keeps a copy of the root at `s3://bucket/prefix`, `gs://bucket/prefix`,
    /// `az://container/prefix` or in a folder, uploaded in the background, and resumes and heals
    /// from it. The server and the credentials come from the cloud's usual variables. Without the
    /// feature `mirror`, opening the checkpoint fails.
    pub fn mirror(mut self, url: impl Into<String>) -> Self {
        self.mirror = Some(url.into().parse().map_err(|why: Error| why.to_string()));
        self
    }

    /// How long an open and a resume wait for a mirror that is away, or that throttles its requests.
    /// The default is 5 minutes. The error after that is an [outage](Error::is_outage).
    pub fn mirror_patience(mut self, most: Duration) -> Self {
        self.mirror_patience = most;
        self
    }

    /// How long a stop and the last step wait for the mirror, before they warn that it is behind.
    /// By default they wait until the deadline, or until the upload has stood still for 2 minutes.
    pub fn mirror_wait(mut self, most: Duration) -> Self {
        self.mirror_wait = Some(most);
        self
    }

    /// Makes this process one rank of a job. Its root is then `rank-N` in the folder, and likewise
    /// in the mirror. Every rank must open the checkpoint, and any error ends the run on all.
    pub fn group(mut self, group: impl Group + 'static) -> Self {
        self.group = Some(Callback(Arc::new(group)));
        self
    }

    pub(crate) fn connect(&self) -> Result<Option<Store>> {
        let Some(address) = self.mirror.clone().transpose().map_err(Error::invalid)? else {
            return Ok(None);
        };
        address.check_apart_from(self.root())?;
        let mut store = (self.connector.0)(address, self.abort.clone())?;
        store.patience = Patience::new(self.mirror_patience);
        if let Some(abort) = self.abort.clone() {
            // Relaxed: it only ends a wait.
            (store.patience).end_when(move || abort.load(Ordering::Relaxed));
        }
        Ok(Some(store))
    }

    pub(super) fn maps_to_a_gpu(&self) -> bool {
        self.device_map.iter().any(|(_, to)| to.kind() == "cuda")
    }

    /// Where a resume puts the state that was saved on `stored`.
    pub(super) fn placement_from(&self, stored: &Topology) -> Result<Placement> {
        if self.device_check != DeviceCheck::Any {
            return Ok(Placement::default());
        }
        let counter = self.device_counter.clone().map(|counter| counter.0);
        Placement::between(stored, &self.devices, &self.device_map, counter)
    }

    /// Adds the visible GPUs to the devices, once the job or the checkpoint uses any.
    #[cfg(feature = "cuda")]
    pub(super) fn look_for_gpus(&mut self, resume_needs_gpus: bool) -> Result<()> {
        let Some(Callback(in_use)) = &self.gpus_in_use else {
            return Ok(());
        };
        if in_use() {
            let devices = self.devices.clone().discover()?;
            if self.gpus_from_child {
                // The job may have set `CUDA_VISIBLE_DEVICES` since the resume was checked.
                crate::devices::compare(&self.devices, &devices, self.device_check)?;
            }
            (self.devices, self.gpus_in_use) = (devices, None);
        } else if resume_needs_gpus && !self.gpus_from_child {
            self.devices = self.devices.clone().discover_in_child()?;
            self.gpus_from_child = true;
        }
        Ok(())
    }

    #[cfg(not(feature = "cuda"))]
    pub(super) fn look_for_gpus(&mut self, _: bool) -> Result<()> {
        Ok(())
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.root.check()?;
        let Retention {
            keep_last,
            keep_every,
        } = self.retention;
        if keep_last < 2 {
            return Err(Error::invalid(format!(
                "keep_last is {keep_last}; it must be at least 2, to leave an older checkpoint \
                 to fall back to"
            )));
        }
        if keep_every == Some(0) {
            return Err(Error::invalid("keep_every is 0; it must be at least 1"));
        }
        (self.allow_changes.iter().chain(&self.per_rank)).try_for_each(|p| check_pattern(p))?;
        if !self.device_map.is_empty() && self.device_check != DeviceCheck::Any {
            return Err(Error::invalid(format!(
                "device_map needs the device check `any`, not `{}`; set the device check to \
                 `any`, or leave device_map out",
                self.device_check
            )));
        }
        check_map(&self.device_map)?;
        self.devices.validate()
    }
}
