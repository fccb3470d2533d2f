//! `status`, `log`, `show`, `verify` and `diff`.

use std::fs;

use serde_json::json;
use stepkeep::{Artifact, Checkpoint, Config};

use crate::common::{Chain, looper};
use crate::roots::{Job, Kind, Place};

#[test]
fn status_has_the_holder_the_progress_and_what_to_do() {
    let place = Place::new(Kind::Live);
    let pid = place.worker.as_ref().unwrap().child.id();
    let status = place.json("status root");
    let generations = json!([{"cursor": 3}, {"cursor": 2}, {"cursor": 1}]);
    let expected = json!({"state": "running", "stop_reason": null, "cursor": 3, "steps": 5, "generations": generations});
    assert!(
        expected
            .as_object()
            .unwrap()
            .iter()
            .all(|(key, value)| status[key] == *value),
        "{status}"
    );
    assert!(
        status["time_left_s"].as_f64().unwrap() > 0.0
            && status["size_bytes"].as_u64().unwrap() > 4_000_000
    );
    let parts = [
        "3 of 5 steps (60%)",
        &format!("pid {pid} on"),
        "ago",
        "time left about",
        "MiB",
        "stepkeep stop root",
    ];
    place.run("status root").says(0, &parts);
}

#[test]
fn status_follows_the_attempts_that_committed_nothing() {
    let place = Place::empty();
    let (root, state) = (place.path("root"), || {
        place.json("status root")["state"].clone()
    });
    drop(Checkpoint::open(Config::new(&root)).unwrap());
    assert_eq!(state(), "empty");
    // Stopped at the last step, so its export is still to come.
    let _ = Job::new().run(&root, 5, |_| {});
    assert_eq!(state(), "stopped");
    place.finish();
    assert_eq!(
        (state(), &place.json("status root")["stop_reason"]),
        (json!("finished"), &json!(null))
    );

    let place = Place::new(Kind::Stopped);
    looper(Config::new(place.path("root")), 5)
        .unwrap()
        .start(&mut Chain::new())
        .unwrap_err();
    place.run("status root").says(
        0,
        &[
            "interrupted",
            "last error the checkpoint does not match",
            "fix the cause",
        ],
    );
}

#[test]
fn writer_on_another_host_is_judged_by_its_heartbeat() {
    let place = Place::new(Kind::Killed);
    let work = fs::read_dir(place.path("root/work"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let beat_at = |time: u64| {
        let lease = json!({"host": "far", "pid": 7, "count": 9, "renewed_ms": time});
        fs::write(work.join("LEASE"), lease.to_string()).unwrap();
    };
    beat_at(now);
    place.run("stop root").says(0, &["asked pid 7 on far"]);
    assert!(work.join("STOP").exists());
    beat_at(now - 3_600_000);
    place
        .run("status root")
        .says(0, &["interrupted (operator)"]);
}

#[test]
fn damaged_manifest_and_lost_current_say_what_to_run() {
    let place = Place::new(Kind::Stopped);
    place.replace(&place.manifest(), b"");
    place
        .run("status root")
        .says(1, &["2 of 5", "stepkeep verify root"]);
    place
        .run("log root")
        .says(0, &["3 its manifest is damaged"]);
    place
        .run("show root")
        .says(1, &["has 0 bytes", "try: stepkeep verify"]);
    place.run("show root --at 2").says(0, &["2 of 5"]);
    fs::remove_file(place.path("root/CURRENT")).unwrap();
    place
        .run("status root")
        .says(1, &["CURRENT is missing", "try: stepkeep repair"]);
    place
        .run("verify root")
        .says(1, &["CURRENT is missing", "stepkeep repair root"]);
}

#[test]
fn log_has_each_steps_time_and_each_commits_bytes() {
    let place = Place::new(Kind::Finished);
    let log = place.json("log root");
    let events = log["events"].as_array().unwrap();
    let last = events
        .iter()
        .rfind(|event| event["event"] == "checkpoint_committed")
        .unwrap();
    assert!(
        last["bytes_reused"].as_u64().unwrap() > 4_800_000 && last["steps_s"][0].is_f64(),
        "{last}"
    );
    assert_eq!(log["generations"][0]["attempt"], last["attempt"]);
    place.run("log root").says(
        0,
        &[
            "step took memory CPU written reused blocked",
            "1.45 MiB 4.58 MiB",
        ],
    );

    let config = Config::new(place.path("sparse")).interval("step:3".parse().unwrap());
    let _ = looper(config, 3)
        .unwrap()
        .run(&mut Chain::new(), Chain::step)
        .unwrap();
    place
        .run("log sparse")
        .says(0, &["step 1 ", "step 2 ", "committed 3 "]);
}

#[test]
fn show_has_the_identity_the_tree_and_the_artifacts_with_control_characters_escaped() {
    let place = Place::empty();
    let mut job = Job::new();
    job.unsaved
        .push(("red\x1b[31m\nline".into(), Artifact::bytes("x")));
    let _ = job.run(&place.path("root"), 0, |_| {});
    let parts = [
        "quantization.bits 4",
        "the CPU",
        r#"state["done"] 2"#,
        r#"state["hidden"] F32 [2, 40000] on cpu"#,
    ];
    place.run("show root --at 2").says(0, &parts);
    place.run("show root --at 2").says(
        0,
        &[
            "5 artifacts",
            r"red\u{1b}[31m\nline 1 B",
            "layer.8 1.14 MiB step 1",
        ],
    );
    let summary = place.json("show root");
    assert_eq!(summary["identity"], json!({"quantization": {"bits": 4}}));
    assert_eq!(
        (
            &summary["state"][1]["shape"],
            &summary["artifacts"][10]["name"]
        ),
        (&json!([2, 40_000]), &json!("notes/4"))
    );
    place
        .run("show root --at 9")
        .says(1, &["no checkpoint after 9 steps; it retains 5; 4"]);
}

#[test]
fn verify_names_the_object_its_artifacts_and_its_generations() {
    let place = Place::new(Kind::Finished);
    let [late, early] = ["layer.6", "layer.9"].map(|name| place.artifact(name));
    let mut bytes = fs::read(&late).unwrap();
    bytes[500_000] ^= 1;
    place.replace(&late, &bytes);
    let name = late.file_name().unwrap().to_str().unwrap();
    let parts = [
        name,
        "does not match",
        "\"layer.6\" from step 3 (layer 3)",
        "generations: 5, 4 a resume would start after 3",
    ];
    place.run("verify root").says(1, &parts);

    fs::remove_file(early).unwrap();
    let found = place.json("verify root");
    assert_eq!(
        (&found["resume_at"], &found["damage"][0]["generations"]),
        (&json!(null), &json!([5, 4, 3, 2, 1]))
    );
    assert_eq!(found["damage"][0]["artifacts"][0]["name"], "layer.9");
}

#[test]
fn readers_find_no_damage_beside_a_writer_that_keeps_collecting() {
    let place = Place::empty();
    let looper = looper(Config::new(place.path("root")).background(false), 3000).unwrap();
    let (stop, (started, wait)) = (looper.stop_handle(), std::sync::mpsc::channel());
    let writer = std::thread::spawn(move || {
        looper.run(&mut Chain::new(), |job, step| {
            let _ = started.send(());
            job.unsaved.push((
                "replaced".into(),
                Artifact::bytes(vec![step.index() as u8; 300_000]),
            ));
            std::thread::sleep(std::time::Duration::from_millis(20));
            Ok(())
        })
    });
    wait.iter().nth(1).unwrap();
    let commands = [
        "status root",
        "log root",
        "show root",
        "verify root",
        "export root --out o --partial --overwrite",
    ];
    let ran: Vec<_> = commands
        .iter()
        .cycle()
        .take(25)
        .map(|words| place.run(words))
        .collect();
    stop.request(stepkeep::StopReason::Caller);
    assert!(!writer.join().unwrap().unwrap().is_finished());
    assert!(
        ran.iter().all(|ran| ran.code == 0 && ran.err.is_empty()),
        "{ran:#?}"
    );
}

#[test]
fn diff_lists_identity_state_and_artifacts_earliest_step_first() {
    let place = Place::new(Kind::Finished);
    let mut other = Job::new();
    (other.bits, other.drifts_at) = (8, 2);
    let _ = other.run(&place.path("other"), 4, |_| {});
    place.run("diff root other").says(
        1,
        &["A has 5 steps and B has 4", "quantization.bits A: 4 B: 8"],
    );
    let diff = place.json("diff root other --at 4");
    let paths = |kind: &str| {
        diff[kind]
            .as_array()
            .unwrap()
            .iter()
            .map(|d| d["path"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        paths("artifacts"),
        [r#"artifacts["layer.7"]"#, r#"artifacts["layer.6"]"#]
    );
    assert_eq!(paths("state"), [r#"state["hidden"]"#]);
    place
        .run("diff root other --at 2")
        .says(1, &["but not in their artifacts"]);
    place
        .run("diff root other --at 2 --artifacts")
        .says(0, &["the same after 2 steps"]);
    let results = place.json("diff root other --at 4 --artifacts");
    assert_eq!(results["artifacts"], diff["artifacts"]);
    assert_eq!(results["state"], serde_json::json!([]));
    place
        .run("diff root other --at 3 --artifacts")
        .says(1, &["layer.7"]);
    // From digests alone: the artifacts are not even there.
    fs::remove_file(place.artifact("layer.9")).unwrap();
    assert_eq!(place.json("diff root other --at 4"), diff);
}
