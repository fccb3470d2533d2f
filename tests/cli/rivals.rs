//! `stepkeep run` beside another job in the same root.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use stepkeep::{Checkpoint, Config, Looper, Plan};

use crate::common::{Chain, eventually};
use crate::roots::{Kind, Place, now_ms};
use crate::running::STEPS;
use crate::unattended::LOADING;

impl Place {
    /// Runs the other job to its end, and calls `between` in each step.
    fn rival(&self, mut between: impl FnMut(usize)) {
        let config = Config::new(self.path("root")).background(false);
        let checkpoint = Checkpoint::open(config).unwrap();
        let looper = Looper::new(Plan::numbered("link", STEPS).unwrap()).with(checkpoint);
        let outcome = looper.run(&mut Chain::new(), |job, step| {
            between(step.index());
            job.step(step)
        });
        assert!(outcome.unwrap().is_finished());
    }

    fn await_said(&self, text: &str) {
        let said = || fs::read_to_string(self.path("stderr")).unwrap();
        eventually(|| said().contains(text).then_some(()));
    }
}

#[test]
fn duplicate_waits_no_longer_than_it_may_and_never_opens_the_finished_run() {
    for (flags, awaited, said) in [
        ("--max-wait 500ms", "giving up", "it has waited for 500ms"),
        ("", "once the root is free", "another job has finished"),
    ] {
        let place = Place::empty();
        let mut supervisor = place.supervise(flags, &LOADING, "");
        eventually(|| place.noted("helpers").pop());
        place.rival(|step| {
            if step == 2 {
                fs::write(place.path("loaded"), "").unwrap();
                place.await_said(awaited);
            }
        });
        supervisor.end().says(1, &[said]);
        assert_eq!(place.noted("attempts").len(), 1);
        place.run("ls --check").says(0, &["finished"]);
    }
}

#[test]
fn holder_that_ran_nothing_keeps_no_job_from_its_finished_run() {
    let place = Place::empty();
    place.rival(|_| {});
    let mut supervisor = place.supervise("", &LOADING, "");
    eventually(|| place.noted("helpers").pop());
    let holder = Checkpoint::open(Config::new(place.path("root"))).unwrap();
    fs::write(place.path("loaded"), "").unwrap();
    place.await_said("once the root is free");
    drop(holder);
    supervisor.end().says(0, &[]);
}

#[test]
fn job_is_not_started_while_another_host_holds_the_root() {
    let place = Place::new(Kind::Killed);
    // A clock that is ahead keeps the heartbeat fresh for longer.
    let live = json!({"host": "far", "renewed_ms": now_ms() + 9000});
    place.edit_writer("root", "LEASE", live);
    let ran = place.json("run root --max-wait 0s --json -- true");
    assert!(ran["attempts"] == 0 && ran["exit_code"] == 1, "{ran}");
}

#[test]
fn job_that_is_busy_against_itself_uses_up_its_attempts() {
    let place = Place::empty();
    let mut supervisor = place.supervise("--patience 1", &[], "nested");
    supervisor.end().says(1, &["an attempt"]);
}

#[test]
fn job_that_was_fenced_leaves_nothing_in_its_successors_run() {
    for is_successor_live in [true, false] {
        let place = Place::empty();
        let mut supervisor = place.supervise("--max-restarts 0", &[], "pause@2");
        let job = eventually(|| place.noted("attempts").pop());
        let state = || fs::read_to_string(format!("/proc/{job}/stat")).unwrap();
        eventually(|| state().contains(") T").then_some(()));
        // What a writer on another host does once the heartbeat has been silent.
        place.copy("root", "taken");
        fs::remove_dir_all(place.path("taken/work")).unwrap();
        fs::rename(place.path("root"), place.path("lost")).unwrap();
        fs::rename(place.path("taken"), place.path("root")).unwrap();
        let mut end = || {
            kill_process(Pid::from_raw(job).unwrap(), Signal::KILL).unwrap();
            supervisor.end().says(1, &["giving up"]);
        };
        place.rival(|step| _ = (is_successor_live && step == 4).then(&mut end));
        (!is_successor_live).then(end);
        let status = place.json("status root");
        let trouble = ["flags", "last_ending", "gave_up"].map(|key| status[key].clone());
        assert_eq!(json!(trouble), json!([[], null, null]));
    }
}
