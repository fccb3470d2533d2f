//! GPU discovery, against the stand-in driver libraries in `tests/drivers`.
//!
//! The loader reads `LD_LIBRARY_PATH` only when a process starts, so each test runs itself again
//! in a child. That path comes first, so a real driver on the machine is never reached.

#![cfg(all(target_os = "linux", feature = "cuda"))]
#![allow(clippy::panic, clippy::unwrap_used)]

mod common;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs};

use stepkeep::devices::{DeviceCheck, Gpu, Topology};
use stepkeep::state::Device;
use stepkeep::{Adapter, Artifacts, Capture, Checkpoint, Config, Error, Identity};
use stepkeep::{Looper, Outcome, Plan, Tensor};

const IN_CHILD: &str = "STEPKEEP_TEST_STAND_IN_DRIVERS";

struct Machine {
    /// `CUDA_VISIBLE_DEVICES`.
    visible: &'static str,
    /// Macros for the C compiler.
    faults: &'static [&'static str],
    /// A library that cannot be loaded.
    without: &'static str,
    /// The libraries that the test must load, and no others.
    loads: &'static [&'static str],
}

const HEALTHY: Machine = Machine {
    visible: "0,1",
    faults: &[],
    without: "",
    loads: &["cuda", "nvml"],
};

const CUDA_ONLY: Machine = Machine {
    loads: &["cuda"],
    ..HEALTHY
};

impl Machine {
    fn build(&self, folder: &Path) {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers");
        for (library, file) in [("cuda", "libcuda.so.1"), ("nvml", "libnvidia-ml.so.1")] {
            let output = folder.join(file);
            if library == self.without {
                // The loader gives up at an empty file; past a missing one it would search on.
                fs::write(output, "").unwrap();
                continue;
            }
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-fPIC", "-o"]).arg(output);
            cc.args(self.faults.iter().map(|fault| format!("-D{fault}")));
            let status = cc.arg(sources.join(format!("{library}.c"))).status();
            assert!(status.unwrap().success(), "cannot compile {library}.c");
        }
    }

    fn run(&self, test: &str, body: fn()) {
        if env::var_os(IN_CHILD).is_some() {
            return body();
        }
        // Not the system's temporary folder, which may forbid executable mappings.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        self.build(folder.path());
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let search = [folder.path().into()]
            .into_iter()
            .chain(env::split_paths(&inherited));
        let child = Command::new(env::current_exe().unwrap())
            .args(["--exact", test, "--nocapture"])
            .env(IN_CHILD, "1")
            .env("LD_LIBRARY_PATH", env::join_paths(search).unwrap())
            .env("CUDA_VISIBLE_DEVICES", self.visible)
            .output()
            .unwrap();
        let [out, err] = [&child.stdout, &child.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(
            child.status.success() && out.contains(" 1 passed"),
            "{out}{err}"
        );
        let loaded = err
            .lines()
            .filter_map(|line| line.strip_prefix("loaded stand-in "));
        assert_eq!(Vec::from_iter(loaded), self.loads);
    }
}

macro_rules! on_machine {
    ($($name:ident: $machine:expr => $body:block)*) => {$(
        #[test]
        fn $name() {
            $machine.run(stringify!($name), || $body);
        }
    )*};
}

/// The stand-in GPU whose UUID begins with `id`, without its serial.
fn gpu(index: u32, id: &str) -> Gpu {
    let (model, capability) = match id {
        "0a" => ("Stand-in A", (8, 0)),
        "b0" => ("Stand-in B", (9, 0)),
        "c0" => ("Stand-in C", (8, 9)),
        _ => ("Stand-in D MIG 1g.10gb", (9, 0)),
    };
    let uuid = format!("{id}010203-0405-0607-0809-0a0b0c0d0e0f");
    Gpu::new(index, uuid, model, capability)
}

fn pool(index: u32) -> Topology {
    Topology::new().with_pool("quantize", [Device::cuda(index)])
}

fn discovered() -> Vec<Gpu> {
    Topology::new().discover().unwrap().gpus().to_vec()
}

#[track_caller]
fn assert_refused(topology: Topology, expected: &str) {
    match topology.discover_if_needed() {
        Err(Error::Device { message, .. }) => assert!(message.contains(expected), "{message}"),
        other => panic!("not a device error: {other:?}"),
    }
}

on_machine! {
    every_visible_gpu_is_recorded_in_place_of_those_described: HEALTHY => {
        let expected = pool(1)
            .with_gpu(gpu(0, "0a").with_serial("serial-a"))
            .with_gpu(gpu(1, "b0").with_serial("serial-b"));
        assert_eq!(pool(1).with_gpu(gpu(0, "c0")).discover_if_needed().unwrap(), expected);
    }

    serials_follow_reordered_gpus: Machine { visible: "1,0", ..HEALTHY } => {
        let b = gpu(0, "b0").with_serial("serial-b");
        assert_eq!(discovered(), [b, gpu(1, "0a").with_serial("serial-a")]);
    }

    a_mig_instance_has_its_own_uuid: Machine { visible: "3", ..HEALTHY } => {
        assert_eq!(discovered(), [gpu(0, "d1").with_serial("serial-d")]);
    }

    a_gpu_may_have_no_serial: Machine { visible: "2,1", ..HEALTHY } => {
        assert_eq!(discovered(), [gpu(0, "c0"), gpu(1, "b0").with_serial("serial-b")]);
    }

    nvml_may_be_absent: Machine { without: "nvml", visible: "0,3", ..CUDA_ONLY } => {
        assert_eq!(discovered(), [gpu(0, "0a"), gpu(1, "d1")]);
    }

    nvml_may_fail_to_start: Machine { faults: &["NVML_INIT_STATUS=9"], ..HEALTHY } => {
        assert_eq!(discovered(), [gpu(0, "0a"), gpu(1, "b0")]);
    }

    an_older_driver_still_gives_uuids: Machine { faults: &["NO_UUID_V2"], ..HEALTHY } => {
        assert_eq!(discovered()[1], gpu(1, "b0").with_serial("serial-b"));
    }

    a_driver_with_no_uuid_call_is_refused:
    Machine { faults: &["NO_UUID_V1", "NO_UUID_V2"], ..CUDA_ONLY } => {
        assert_refused(pool(0), "has no cuDeviceGetUuid");
    }

    a_failing_uuid_call_is_refused: Machine { faults: &["UUID_STATUS=999"], ..CUDA_ONLY } => {
        assert_refused(pool(0), "cuda:0 has no UUID");
        assert_refused(pool(0), "cuDeviceGetUuid_v2 failed with an unknown error (999)");
    }

    a_uuid_of_zeros_is_refused: Machine { faults: &["UUID_STATUS=0"], ..CUDA_ONLY } => {
        assert_refused(pool(0), "all zeros");
    }

    no_device_is_an_error_only_for_a_pool: Machine { visible: "", ..CUDA_ONLY } => {
        assert_eq!(discovered(), []);
        assert_refused(pool(0), "names cuda:0, but no GPU was discovered");
    }

    a_pool_cannot_name_a_hidden_gpu: Machine { visible: "1", ..HEALTHY } => {
        assert_refused(pool(1), "names cuda:1, but the visible GPUs are cuda:0");
    }

    a_failing_start_names_the_error: Machine { faults: &["INIT_ERROR=803"], ..CUDA_ONLY } => {
        assert_refused(pool(0), "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)");
    }

    an_absent_driver_is_refused: Machine { without: "cuda", loads: &[], ..HEALTHY } => {
        assert_refused(pool(0), "cannot load the CUDA driver");
    }

    a_cpu_only_topology_loads_no_driver: Machine { loads: &[], ..HEALTHY } => {
        let cpu = Topology::new().with_pool("quantize", [Device::cpu()]);
        assert_eq!(cpu.clone().discover_if_needed().unwrap(), cpu);
    }
}

on_machine! {
    usage_has_each_gpu_and_our_share_of_it: Machine { loads: &["nvml"], ..HEALTHY } => {
        let gpus = stepkeep::usage::Sampler::new(std::process::id()).now().gpus.unwrap();
        let figures = |g: &stepkeep::usage::GpuReading| {
            (g.total_memory, g.total_memory_used, g.memory, g.total_load, g.load)
        };
        assert_eq!(figures(&gpus[0]), (Some(8000), Some(5000), Some(2000), Some(0.75), Some(0.25)));
        assert_eq!(figures(&gpus[1]), (None, None, None, None, None));
    }

    usage_without_nvml_is_unknown: Machine { without: "nvml", loads: &[], ..HEALTHY } => {
        let reading = stepkeep::usage::Sampler::new(std::process::id()).now();
        assert!(reading.gpus.is_none() && reading.memory.is_some());
    }

    watching_a_run_on_the_cpu_loads_no_driver: Machine { loads: &[], ..HEALTHY } => {
        let root = tempfile::tempdir().unwrap();
        let checkpoint = stepkeep::Checkpoint::open(stepkeep::Config::new(root.path())).unwrap();
        assert_eq!(checkpoint.handle().sampler().now().gpus, None);
    }
}

/// Does the first of two steps on a described GPU, and resumes as a job that cannot name its own.
fn resume_from(stored: Gpu, mut step: impl FnMut(&AtomicBool)) -> stepkeep::Result<Outcome> {
    static IN_USE: AtomicBool = AtomicBool::new(false);
    let (root, job) = (tempfile::tempdir().unwrap(), &mut common::Chain::new());
    let config = Config::new(root.path()).watch(false);
    let described = config.clone().devices(Topology::new().with_gpu(stored));
    let first = common::looper(described, 2).unwrap();
    first.stop_handle().request(stepkeep::StopReason::Caller);
    assert!(!first.run(job, common::Chain::step).unwrap().is_finished());
    let config = config.record_gpus_when(|| IN_USE.load(Ordering::SeqCst));
    common::looper(config, 2)?.run(job, |_, _| {
        step(&IN_USE);
        Ok(())
    })
}

/// A state with a tensor that it holds twice, and a device.
struct Placed((Tensor, Tensor, Device));

impl Adapter for Placed {
    type State = (Tensor, Tensor, Device);

    fn identity(&self) -> stepkeep::Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> stepkeep::Result<Capture<Self::State>> {
        Ok(Capture::new(self.0.clone()))
    }

    fn restore(&mut self, state: Self::State, _: Artifacts) -> stepkeep::Result<()> {
        self.0 = state;
        Ok(())
    }
}

/// Saves a state on `device`, of as many GPUs as that takes. Returns where `any` resumes it, and
/// the root's journal.
fn moved(device: Device, map: &[(Device, Device)]) -> stepkeep::Result<(Device, String)> {
    let root = tempfile::tempdir().unwrap();
    let tensor = Tensor::from_vec([1], vec![1_u8])?.with_device(device.clone());
    let job = &mut Placed((tensor.clone(), tensor, device.clone()));
    let mut attempt = |config| {
        let checkpoint = Checkpoint::open(config)?;
        let (handle, looper) = (
            checkpoint.handle(),
            Looper::new(Plan::numbered("layer", 1)?),
        );
        looper
            .with(checkpoint)
            .run(job, |_, _| Ok(()))
            .map(|_| handle)
    };
    let gpus = (0..device.index().map_or(0, |last| last + 1)).map(|index| gpu(index, "c0"));
    let config = Config::new(root.path()).watch(false);
    attempt(
        config
            .clone()
            .devices(gpus.fold(Topology::new(), Topology::with_gpu)),
    )?;
    let any = config
        .device_check(DeviceCheck::Any)
        .device_map(map.to_vec());
    let expected = attempt(any.record_gpus_when(|| false))?.device_for(&device);
    let (tensor, twin, named) = &job.0;
    assert!(tensor.ptr_eq(twin) && tensor.device() == &expected && named == &expected);
    let journal = fs::read_to_string(root.path().join("journal.jsonl")).unwrap();
    Ok((expected, journal))
}

on_machine! {
    any_moves_the_state_to_fewer_gpus_and_records_that: HEALTHY => {
        let (device, journal) = moved(Device::cuda(3), &[]).unwrap();
        assert_eq!(device, Device::cuda(1));
        assert!(journal.contains("may not be bit-exact") && journal.contains("cuda:3 to cuda:1"));
    }

    any_moves_the_state_to_the_cpu_with_no_driver:
    Machine { without: "cuda", loads: &[], ..HEALTHY } => {
        assert_eq!(moved(Device::cuda(1), &[]).unwrap().0, Device::cpu());
    }

    a_map_moves_the_state_from_the_cpu_to_a_gpu_that_is_there:
    Machine { loads: &["cuda", "nvml", "cuda", "nvml"], ..HEALTHY } => {
        let to = |index| moved(Device::cpu(), &[(Device::cpu(), Device::cuda(index))]);
        assert_eq!(to(1).unwrap().0, Device::cuda(1));
        assert!(to(2).unwrap_err().to_string().contains("cuda:2, which this run does not have"));
    }
}

const ONE_GPU: Machine = Machine {
    visible: "0",
    ..HEALTHY
};

on_machine! {
    resume_checks_the_gpus_without_loading_the_driver_here: ONE_GPU => {
        assert!(resume_from(gpu(0, "0a"), |_| {}).unwrap().is_finished());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    }

    resume_on_another_gpu_is_refused_before_any_step: ONE_GPU => {
        let refused = resume_from(gpu(0, "b0"), |_| panic!("a step ran"));
        assert!(matches!(refused, Err(Error::Mismatch { .. })), "{refused:?}");
    }

    gpus_that_the_job_picks_after_the_resume_are_checked_too:
    Machine { loads: &["cuda", "nvml", "cuda", "nvml"], ..ONE_GPU } => {
        let refused = resume_from(gpu(0, "0a"), |in_use| {
            // SAFETY: no other thread of this process uses the environment now.
            #[allow(unsafe_code)]
            unsafe { env::set_var("CUDA_VISIBLE_DEVICES", "1") };
            in_use.store(true, Ordering::SeqCst);
        });
        assert!(matches!(refused, Err(Error::Mismatch { .. })), "{refused:?}");
    }

    resume_reports_a_driver_that_fails:
    Machine { faults: &["INIT_ERROR=803"], loads: &["cuda", "cuda"], ..ONE_GPU } => {
        let error = resume_from(gpu(0, "0a"), |_| {}).unwrap_err();
        assert!(matches!(error, Error::Device { .. }) && error.to_string().contains("(803)"));
    }

    resume_with_no_driver_says_so: Machine { without: "cuda", loads: &[], ..ONE_GPU } => {
        let error = resume_from(gpu(0, "0a"), |_| {}).unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }));
        assert!(error.to_string().contains("cannot load the CUDA driver"), "{error}");
    }
}
