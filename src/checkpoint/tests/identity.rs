//! What must match for a resume: the identity, the plan and the devices.

use serde_json::json;

use super::*;
use crate::checkpoint::identity::job::Job;
use crate::devices::{DeviceCheck, Gpu, Topology};
use crate::state::Device;

fn toy(identity: &serde_json::Value) -> Toy {
    Toy {
        identity: Identity::of(identity).unwrap(),
        ..Toy::new()
    }
}

/// Runs one more step of nine.
fn attempt(machine: &Machine, config: Config, toy: &mut Toy) -> Result<()> {
    let looper = looper(&machine.process(), config, 9)?;
    looper.stop_handle().request(StopReason::Caller);
    looper.run(toy, Toy::step).map(drop)
}

/// The differences for which `resume` is refused. It must leave the job and the root alone.
#[track_caller]
fn refusal(
    machine: &Machine,
    mut toy: Toy,
    resume: impl FnOnce(&mut Toy) -> Result<()>,
) -> (Vec<String>, String) {
    let before = stored(machine);
    let (result, events) = logged(|| resume(&mut toy));
    let Err(Error::Mismatch {
        differences,
        advice,
    }) = result
    else {
        panic!("{result:?}")
    };
    assert!(toy.calls.is_empty() && stored(machine) == before);
    assert_eq!(events.last().unwrap().name, "checkpoint_prepare_rejected");
    (
        differences.iter().map(ToString::to_string).collect(),
        advice,
    )
}

fn differences(
    stored: serde_json::Value,
    current: serde_json::Value,
    allow: &[&str],
) -> Vec<String> {
    let machine = machine();
    attempt(&machine, config(), &mut toy(&stored)).unwrap();
    let config = config().allow_changes(allow.iter().copied());
    refusal(&machine, toy(&current), |toy| {
        attempt(&machine, config, toy)
    })
    .0
}

#[test]
fn mismatch_lists_every_path_with_both_values() {
    let stored = json!({"quantization": {"bits": 4, "sym": true, "damp": 1.0}, "tokens": [5, 6, 7], "old": "x"});
    let current = json!({"tokens": [5, 9, 7, 8], "quantization": {"sym": true, "bits": 8, "damp": 1}, "new": {"a": null}});
    let expected = [
        "new: checkpoint has nothing, this run has {\"a\": null}",
        "old: checkpoint has \"x\", this run has nothing",
        "quantization.bits: checkpoint has 4, this run has 8",
        "quantization.damp: checkpoint has 1.0, this run has 1",
        "tokens.1: checkpoint has 6, this run has 9",
        "tokens.3: checkpoint has nothing, this run has 8",
    ];
    assert_eq!(differences(stored, current, &[]), expected);
}

#[test]
fn long_values_are_shown_where_they_differ() {
    let text = |word| json!({"text": format!("{0}{word}{0}", "é".repeat(5000))});
    let [difference] = &differences(text("cat"), text("dog"), &[])[..] else {
        panic!()
    };
    assert_says(difference, &["…é", "cat", "dog", "é…"]);
    assert!(difference.chars().count() < 500);
}

#[test]
fn allow_changes_covers_only_what_it_names() {
    let identity = |n: u8| {
        let gpu = json!({"uuid": n, "model": n});
        json!({"runtime": {"torch": [n], "torchao": n}, "gpus": [gpu], "files": {"a.bin": {"size": n, "hash": n}}})
    };
    let found = differences(
        identity(1),
        identity(2),
        &["runtime.torch", "gpus.*.uuid", "files.a.bin.size"],
    );
    let paths: Vec<_> = found
        .iter()
        .map(|line| line.split_once(':').unwrap().0)
        .collect();
    assert_eq!(
        paths,
        ["files.a.bin.hash", "gpus.0.model", "runtime.torchao"]
    );
}

#[test]
fn allowed_change_is_logged_and_recorded_in_the_next_manifest() {
    let machine = machine();
    attempt(&machine, config(), &mut toy(&json!({"torch": "2.1"}))).unwrap();
    let mut newer = toy(&json!({"torch": "2.2"}));
    let (result, warnings) =
        warnings(|| attempt(&machine, config().allow_changes(["torch"]), &mut newer));
    result.unwrap();
    assert_says(
        &warnings[0],
        &["torch: checkpoint has \"2.1\", this run has \"2.2\""],
    );

    let root = store::Root::new(ROOT.as_ref(), machine.process().env()).unwrap();
    let changed = || {
        store::load_newest(&root)
            .unwrap()
            .unwrap()
            .loaded
            .generation
            .manifest
            .notes["changed"]
            .clone()
    };
    assert_eq!(
        changed(),
        json!([{"path": "torch", "stored": "\"2.1\"", "current": "\"2.2\""}])
    );
    attempt(&machine, config(), &mut newer).unwrap();
    assert_eq!(changed(), json!([]));
}

#[test]
fn plan_is_part_of_the_identity_and_cannot_be_allowed_to_change() {
    let machine = machine_at(3, 4);
    let (found, _) = refusal(&machine, Toy::new(), |toy| {
        let checkpoint = open_in(config().allow_changes(["*"]), machine.process().env())?;
        Looper::new(Plan::named("layer", ["0", "mlp"])?)
            .with(checkpoint)
            .start(toy)
            .map(drop)
    });
    let expected = [
        "plan.steps: checkpoint has 4, this run has 2",
        "plan.1: checkpoint has layer 1, this run has layer 1 \"mlp\"",
    ];
    assert_eq!(found, expected);
}

#[test]
fn identity_is_canonical_and_refuses_what_it_cannot_compare() {
    let built = Identity::new()
        .with("b.y", &(1, 2))
        .unwrap()
        .with("a", &f64::NAN)
        .unwrap();
    let other = Identity::new()
        .with("a", &f64::NAN)
        .unwrap()
        .with("b", &json!({"y": [1, 2]}))
        .unwrap();
    assert_eq!(built, other);
    for path in ["a", "a.below", "b", "b.y"] {
        assert_says(
            built.clone().with(path, &1).unwrap_err(),
            &["already has a value", path],
        );
    }
    assert_says(
        Identity::new().with("a..b", &1).unwrap_err(),
        &["is not a path"],
    );
    assert_says(Identity::of(&3).unwrap_err(), &["struct or a map"]);
    assert_says(
        Identity::of(&Toy::new().state).unwrap_err(),
        &["identity.hidden", "fingerprint"],
    );

    let mut huge = toy(&json!({"text": "x".repeat(limits::IDENTITY_BYTES)}));
    assert_says(
        attempt(&machine(), config(), &mut huge).unwrap_err(),
        &["above the limit"],
    );
}

#[test]
fn job_has_its_golden_bytes() {
    let job = Job {
        identity: Identity::new(),
        plan: Plan::new([Step::new("k", 300, "n")]).unwrap(),
    };
    let identity = state::codec::encode(job.identity.as_value())
        .unwrap()
        .body
        .concat();
    let golden = [
        &b"SKEEPJOB\x01\0\0\0\x01\x01k\xfb\x2c\x01\x01n"[..],
        &identity,
    ]
    .concat();
    assert_eq!(job.encode().unwrap(), golden);
    assert_eq!(Job::decode(&golden).unwrap().plan, job.plan);
}

fn on_gpus(uuids: &[&str], model: &str) -> Config {
    let pool = (0..uuids.len() as u32).map(Device::cuda);
    let gpus = (0..)
        .zip(uuids)
        .map(|(index, uuid)| Gpu::new(index, *uuid, model, (9, 0)));
    config().devices(gpus.fold(
        Topology::new().with_pool("quantize", pool),
        Topology::with_gpu,
    ))
}

#[test]
fn other_gpus_are_refused_with_the_difference_before_any_state_changes() {
    let machine = machine();
    attempt(
        &machine,
        on_gpus(&["a", "b", "c", "d"], "H100"),
        &mut Toy::new(),
    )
    .unwrap();
    let cases = [
        (on_gpus(&["a", "b"], "H100"), "cuda:3", false),
        (on_gpus(&["b", "a", "c", "d"], "H100"), "uuid", true),
        (
            on_gpus(&["a", "b", "c", "d"], "A100").device_check(DeviceCheck::SameModel),
            "A100",
            false,
        ),
        (config(), "devices.", false),
    ];
    for (config, text, relaxes) in cases {
        let (found, advice) = refusal(&machine, Toy::new(), |toy| attempt(&machine, config, toy));
        assert_says(found.join("\n"), &[text]);
        assert!(!relaxes || advice.contains("same-model"), "{advice}");
    }
}

#[test]
fn same_model_resumes_on_other_cards_with_a_warning() {
    let machine = machine();
    attempt(&machine, on_gpus(&["a"], "H100"), &mut Toy::new()).unwrap();
    let config = on_gpus(&["z"], "H100").device_check(DeviceCheck::SameModel);
    let (result, events) = logged(|| attempt(&machine, config, &mut Toy::new()));
    result.unwrap();
    let event = events.iter().find(|event| event.warning).unwrap();
    assert_says(&event.message, &["may not be bit-exact"]);
    assert_eq!(event.detail["same_gpus"], false);
    assert_ne!(event.detail["stored"], event.detail["current"]);
    assert_eq!(snapshot(&machine).devices().gpus()[0].uuid(), "z");
}
