//! `stepkeep run` and `stop` around the loop: loading, export, giving up, and what is left on record.

use std::fs;

use rustix::process::Signal;

use crate::common::{eventually, verified_cursor};
use crate::roots::{Kind, Place};
use crate::running::STEPS;

/// A job that loads until there is a file named `loaded`.
pub const LOADING: [&str; 4] = [
    "sh",
    "-c",
    r#"echo $$ >helpers; until [ -e loaded ]; do sleep 0.05; done; exec "$@""#,
    "sh",
];

impl Place {
    /// Asserts what `status` and `log` say of the last attempt.
    #[track_caller]
    fn shows_ending(&self, cause: &str, message: &str) {
        assert_eq!(self.json("status root")["last_ending"]["cause"], cause);
        for words in ["status root", "log root"] {
            self.run(words).says(0, &[message]);
        }
    }

    fn has_trace_of_supervisor(&self) -> bool {
        let entries = [".", "root"].map(|folder| fs::read_dir(self.path(folder)));
        (entries.into_iter().flatten().flatten().flatten())
            .any(|entry| entry.file_name().to_string_lossy().starts_with(".stepkeep"))
    }
}

#[test]
fn giving_up_runs_the_hook_and_shows_until_the_next_attempt() {
    let place = Place::empty();
    fs::write(
        place.path("hook"),
        "echo $STEPKEEP_ROOT $STEPKEEP_REASON; exit 3",
    )
    .unwrap();
    let flags = "--patience 1 --on-give-up sh<hook";
    let reason = "giving up, as an attempt made no new commit: the job was killed (SIGKILL)";
    let said = [
        &format!("/root {reason}"),
        "for giving up failed: exit status: 3",
    ];
    place
        .supervise(flags, &[], "kill@2 kill@2")
        .end()
        .says(1, &said);
    place.shows_ending("signal", "the job was killed (SIGKILL)");
    for words in ["status root", "log root"] {
        place.run(words).says(0, &["an attempt made no new commit"]);
    }

    let ran = place.supervise(flags, &[], "").end();
    assert_eq!((ran.code, &*ran.err), (0, ""));
    let status = place.json("status root");
    assert!(status["gave_up"].is_null() && status["last_ending"].is_null());
    assert!(!place.has_trace_of_supervisor());
}

#[test]
fn stalls_in_loading_in_a_step_and_in_export_have_their_own_limits() {
    let exporting = ["sh", "-c", r#""$@"; exec sleep 100"#, "sh"];
    for (flag, wrapper, script, message) in [
        ("--stall-loading", &LOADING[..], "", "300ms while loading"),
        ("--stall", &[], "hang@3", "300ms, and was killed"),
        (
            "--stall-export",
            &exporting,
            "",
            "300ms after its last step",
        ),
    ] {
        let place = Place::empty();
        place.supervise("", &[], "stop@1").end().says(75, &[]);
        let flags = format!("{flag} 300ms --max-restarts 0");
        let mut supervisor = place.supervise(&flags, wrapper, &format!("stop@1 {script}"));
        supervisor.end().says(1, &[message]);
        place.shows_ending("stall", message);
    }
}

#[test]
fn job_that_loads_under_a_supervisor_is_not_dead() {
    let place = Place::new(Kind::Killed);
    let mut supervisor = place.supervise("", &LOADING, "");
    eventually(|| place.noted("helpers").pop());
    place.run("ls root --check").says(0, &[]);
    place
        .run("status root")
        .says(0, &["is looking after the job"]);
    supervisor.signal(Signal::KILL);
    supervisor.end();
    place.run("ls root --check").says(1, &["dead"]);
}

#[test]
fn earlier_stop_is_not_that_of_an_attempt_that_ends_before_its_loop() {
    for (first, fate) in [
        ("await-operator@1", "kill-opened"),
        ("stop@1", "fail-opened"),
    ] {
        let (place, script) = (Place::empty(), format!("{first} {fate} {fate}"));
        let mut supervisor = place.supervise("", &[], &script);
        eventually(|| place.noted("helpers").pop());
        (first != "stop@1").then(|| place.run("stop root"));
        supervisor.end().says(75, &[]);

        let mut supervisor = place.supervise("--patience 1", &[], &script);
        supervisor.end().says(1, &["made no new commit"]);
        let status = place.json("status root");
        assert!(status["stop_reason"].is_null(), "{status}");
        place.run("ls").says(0, &["interrupted", "dead"]);
        let mut supervisor = place.supervise("", &[], &script);
        supervisor.end().says(0, &["starting it again"]);
    }
}

#[test]
fn later_writer_that_died_with_no_record_ends_an_operators_stop() {
    let (place, killed) = (Place::new(Kind::Stopped), Place::new(Kind::Killed));
    place.record("root", "checkpoint_stop_requested", serde_json::json!({}));
    place.run("ls --check").says(0, &["(operator)"]);
    let _ = fs::remove_dir(place.path("root/work"));
    fs::rename(killed.path("root/work"), place.path("root/work")).unwrap();
    place.run("ls --check").says(1, &["dead"]);
}

#[test]
fn job_that_is_killed_in_its_export_is_dead() {
    let (place, killed) = (Place::empty(), ["sh", "-c", r#""$@"; kill -9 $$"#, "sh"]);
    let mut supervisor = place.supervise("--max-restarts 0", &killed, "");
    supervisor.end().says(1, &[]);
    place.run("ls").says(0, &["finished", "dead"]);
}

#[test]
fn job_that_is_frozen_on_another_host_is_stalled() {
    let place = Place::empty();
    let _supervisor = place.supervise("", &[], "pause@2");
    let job = eventually(|| place.noted("attempts").pop());
    let state = || fs::read_to_string(format!("/proc/{job}/stat")).unwrap();
    eventually(|| state().contains(") T").then_some(()));
    // As another host sees it.
    let silent = serde_json::json!({"host": "far", "renewed_ms": 1});
    place.edit_writer("root", "LEASE", silent);
    // The silence that counts. A longer one changes nothing.
    std::thread::sleep(std::time::Duration::from_secs(10));
    let said = ["flags stalled progress", "the job is suspended"];
    place.run("status root").says(0, &said);
}

#[test]
fn hangup_is_ignored_by_the_job_only_under_nohup() {
    let place = Place::empty();
    for (launcher, code) in [("nohup", 0), ("env", 1)] {
        let mut run = std::process::Command::new("env");
        run.args([
            "--default-signal=HUP",
            launcher,
            env!("CARGO_BIN_EXE_stepkeep"),
        ]);
        run.args([
            "run",
            "root",
            "--patience=1",
            "--",
            "sh",
            "-c",
            "kill -HUP $$",
        ]);
        let ran = run.current_dir(place.folder()).output().unwrap();
        assert_eq!(ran.status.code(), Some(code), "{ran:?}");
    }
}

#[test]
fn job_prints_to_a_file_once_its_pipe_is_closed() {
    let (place, (reader, writer)) = (Place::empty(), std::io::pipe().unwrap());
    drop(reader);
    let mut run = crate::command(place.folder(), "run root -- echo done");
    assert!(run.stdout(writer).output().unwrap().status.success());
    let printed = fs::read_to_string(place.path("stepkeep.out"));
    assert_eq!(printed.unwrap(), "done\n");
}

#[test]
fn hangup_ends_nothing() {
    let place = Place::empty();
    let mut supervisor = place.supervise("", &LOADING, "kill@2");
    supervisor.signal(Signal::HUP);
    fs::write(place.path("loaded"), "").unwrap();
    supervisor.end().says(0, &["starting it again"]);
    assert_eq!(verified_cursor(&place.path("root")), STEPS);
}

#[test]
fn stop_holds_while_the_job_loads_and_no_later_job_sees_it() {
    let place = Place::empty();
    // Before the root exists, and after.
    for script in ["await-operator@0", "- await-operator@1"] {
        let _ = ["loaded", "helpers"].map(|file| fs::remove_file(place.path(file)));
        let mut supervisor = place.supervise("", &LOADING, script);
        eventually(|| place.noted("helpers").pop());
        let said = ["is still running; the request to stop stands"];
        place.run("stop root --timeout 200ms").says(1, &said);
        fs::write(place.path("loaded"), "").unwrap();
        supervisor.end().says(75, &[]);
        place.run("status root").says(0, &["stopped (operator)"]);
    }
    assert!(!place.has_trace_of_supervisor());
    place.supervise("", &[], "").end().says(0, &[]);
}

#[test]
fn job_that_dies_while_loading_is_not_started_again_after_a_stop() {
    let place = Place::empty();
    let mut supervisor = place.supervise("", &[&LOADING[..], &["false"]].concat(), "");
    eventually(|| place.noted("helpers").pop());
    place.run("stop root").says(0, &["asked pid"]);
    fs::write(place.path("loaded"), "").unwrap();
    supervisor.end().says(75, &["it was asked to stop"]);
    assert!(!place.path("root").exists() && !place.has_trace_of_supervisor());
}

#[test]
fn stop_with_a_timeout_waits_for_the_end_and_kills_nothing() {
    let place = Place::empty();
    let _supervisor = place.supervise("", &[], "await-operator@2");
    eventually(|| place.noted("helpers").pop());
    let said = ["stopped (operator)", "run the job again"];
    place.run("stop root --timeout 1m").says(0, &said);

    let place = Place::new(Kind::Live);
    let said = ["cannot stop the job within 200ms"];
    place.run("stop root --timeout 200ms").says(1, &said);
    assert_eq!(place.json("status root")["state"], "running");
}

#[test]
fn job_that_uses_another_root_is_warned_of() {
    let place = Place::empty();
    fs::create_dir(place.path("elsewhere")).unwrap();
    let mut supervisor = place.supervise("", &["env", "-C", "elsewhere"], "");
    let said = ["elsewhere/root, and not", "the job never opened"];
    supervisor.end().says(0, &said);
}
