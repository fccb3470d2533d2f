//! `rewind`, `repair`, `gc` and `stop`.

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::command;
use crate::roots::{Kind, Place};

impl Place {
    /// Runs the command on a terminal, types `answer`, and returns the exit code.
    fn answer(&self, words: &str, answer: &str) -> i32 {
        let keyboard: OwnedFd = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        grantpt(&keyboard)
            .and_then(|()| unlockpt(&keyboard))
            .unwrap();
        let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::NOCTTY;
        let terminal = rustix::fs::open(
            ptsname(&keyboard, Vec::new()).unwrap(),
            flags,
            rustix::fs::Mode::empty(),
        );
        let mut keyboard = fs::File::from(keyboard);
        writeln!(keyboard, "{answer}").unwrap();
        command(self.folder(), words)
            .stdin(terminal.unwrap())
            .output()
            .unwrap()
            .status
            .code()
            .unwrap()
    }

    fn objects(&self) -> stepkeep::Digest {
        stepkeep::fingerprint(self.path("root/objects")).unwrap()
    }

    fn timeline(&self) -> String {
        let current = fs::read_to_string(self.path("root/CURRENT")).unwrap();
        current
            .split(',')
            .find(|field| field.contains("timeline"))
            .unwrap()
            .into()
    }
}

#[test]
fn rewind_asks_first_and_the_job_goes_on_from_there() {
    let place = Place::new(Kind::Finished);
    let before = place.objects();
    place
        .run("rewind root --to 2")
        .says(2, &["drops 3 finished steps", "--yes"]);
    assert_eq!(
        [
            place.answer("rewind root --to 2", "n"),
            place.answer("rewind root --to 2", "")
        ],
        [1, 1]
    );
    place
        .run("rewind root --to 5")
        .says(0, &["is the newest already"]);
    place
        .run("rewind root --to 7 --yes")
        .says(1, &["it retains 5; 4; 3"]);
    assert_eq!(
        (place.objects(), place.timeline()),
        (before, "\"timeline\":0".into())
    );

    assert_eq!(place.answer("rewind root --to 2", "Y"), 0);
    assert_eq!(place.timeline(), "\"timeline\":1");
    place
        .run("status root")
        .says(0, &["interrupted", "generations 2, 1"]);
    place
        .run("gc root --dry-run")
        .says(0, &["unreachable objects 0 files"]);
    assert_eq!(place.finish(), [2, 3, 4]);
}

#[test]
fn rewind_to_a_damaged_generation_changes_nothing() {
    let place = Place::new(Kind::Finished);
    place.replace(&place.artifact("layer.7"), b"cut");
    let before = place.objects();
    place
        .run("rewind root --to 4 --yes")
        .says(1, &["\"layer.7\" from step 2"]);
    assert_eq!(
        (
            place.objects(),
            place.json("status root")["cursor"].as_u64()
        ),
        (before, Some(5))
    );
}

#[test]
fn rewind_collects_although_an_older_generation_is_damaged() {
    let place = Place::new(Kind::Stopped);
    let older = place.manifest();
    place.finish();
    fs::remove_file(older).unwrap();
    place
        .run("rewind root --to 4")
        .says(2, &["will be dropped", "--yes"]);
    place
        .run("rewind root --to 4 --yes")
        .says(0, &["will be dropped"]);
    fs::remove_file(place.path("root/CURRENT")).unwrap();
    place
        .run("repair root --yes")
        .says(0, &["a resume starts from the checkpoint after 4"]);
}

#[test]
fn operators_request_is_remembered_if_the_run_fails_before_it_can_stop() {
    let place = Place::new(Kind::Stopped);
    let checkpoint = stepkeep::Checkpoint::open(stepkeep::Config::new(place.path("root")));
    place.run("stop root").says(0, &["asked pid"]);
    drop(checkpoint);
    assert_eq!(place.json("status root")["stop_reason"], "operator");
    place.finish();
    assert!(place.json("status root")["stop_reason"].is_null());
}

#[test]
fn repair_lists_the_whole_generations_and_publishes_the_one_picked() {
    let place = Place::new(Kind::Damaged);
    fs::write(place.path("root/CURRENT"), "").unwrap();
    let before = place.objects();
    place.run("repair root").says(
        1,
        &[
            "intact checkpoints cursor written manifest 2 20",
            "--to CURSOR",
        ],
    );
    let found = place.json("repair root");
    let cursors: Vec<_> = found["candidates"]
        .as_array()
        .unwrap()
        .iter()
        .map(|c| c["cursor"].clone())
        .collect();
    assert_eq!(cursors, [2, 1]);
    place
        .run("repair root --to 3 --yes")
        .says(1, &["none of the intact checkpoints"]);
    place
        .run("repair root --to 2")
        .says(2, &["after 3 steps", "\"layer.7\" from step 2", "--yes"]);
    place
        .run("repair root --to 1")
        .says(2, &["deleted for good", "--yes"]);
    assert!(place.objects() == before && fs::read(place.path("root/CURRENT")).unwrap().is_empty());

    assert_eq!(
        place.answer(
            "repair root",
            &format!(
                "{}\ny",
                found["candidates"][0]["manifest"].as_str().unwrap()
            )
        ),
        0
    );
    assert_eq!(place.timeline(), "\"timeline\":1");
    place.run("verify root").says(0, &["in 2 generations"]);
    assert_eq!(place.finish(), [2, 3, 4]);
}

#[test]
fn repair_works_on_every_kind_of_root_that_lost_current() {
    for (kind, cursor) in [(Kind::Stopped, 3), (Kind::Killed, 3), (Kind::Finished, 5)] {
        let place = Place::new(kind);
        fs::remove_file(place.path("root/CURRENT")).unwrap();
        place.run("repair root --yes").says(
            0,
            &[&format!(
                "a resume starts from the checkpoint after {cursor}"
            )],
        );
        assert_eq!(place.finish(), (cursor..5).collect::<Vec<_>>());
    }
    let live = Place::new(Kind::Live);
    fs::remove_file(live.path("root/CURRENT")).unwrap();
    live.run("repair root --yes").says(1, &["is in use by pid"]);
}

#[test]
fn gc_frees_what_its_dry_run_says_and_nothing_else() {
    let place = Place::new(Kind::Killed);
    let orphan = place.path(&format!("root/objects/{}", stepkeep::Digest::of(b"orphan")));
    fs::write(&orphan, "orphan").unwrap();
    fs::write(place.path("root/objects/mine"), "foreign").unwrap();
    let before = stepkeep::fingerprint(place.path("root")).unwrap();
    let mut planned = place.json("gc root --dry-run");
    assert_eq!(
        planned["objects"],
        serde_json::json!({"files": 1, "bytes": 6})
    );
    assert_eq!(stepkeep::fingerprint(place.path("root")).unwrap(), before);

    planned["dry_run"] = false.into();
    assert_eq!(place.json("gc root"), planned);
    assert!(!orphan.exists() && place.path("root/objects/mine").exists());
    place.run("verify root").says(0, &["in 3 generations"]);

    fs::write(&orphan, "orphan").unwrap();
    place.replace(&place.manifest(), b"");
    let before = place.objects();
    place
        .run("gc root")
        .says(1, &["all stay, because a checkpoint is damaged"]);
    assert_eq!(place.objects(), before);
}

#[test]
fn stop_waits_for_the_next_boundary_and_the_run_reports_an_operator() {
    let mut place = Place::new(Kind::Live);
    let waiting = command(place.folder(), "stop root --wait")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let work = fs::read_dir(place.path("root/work"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    while !work.join("STOP").exists() {
        std::thread::yield_now();
    }
    let worker = place.worker.as_mut().unwrap();
    drop(worker.child.stdin.take());
    assert_eq!(worker.hear().unwrap(), "stopped at 4 (operator)");
    let output = waiting.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"stopped (operator)\n"));
}

#[test]
fn stale_stop_request_never_stops_a_later_run() {
    let mut place = Place::new(Kind::Live);
    place.run("stop root").says(0, &["asked pid"]);
    place.worker = None;
    assert_eq!(place.finish(), [3, 4]);
}
