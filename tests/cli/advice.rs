//! What the command tells one to do next, and errors as JSON.

use std::fs;

use serde_json::json;
use stepkeep::{Checkpoint, Config};

use crate::common::{Chain, looper};
use crate::roots::{Kind, Place};

/// Does as each command says until one names no other, and returns what they were.
fn follow_advice(place: &Place, first: &str) -> Vec<String> {
    let inside = format!("{}/", place.folder().canonicalize().unwrap().display());
    let (mut trail, mut answers) = (vec![first.to_owned()], Vec::new());
    loop {
        let ran = place.run(trail.last().unwrap());
        assert_ne!(ran.code, 2, "{trail:?}: {ran:?}");
        let text = format!("{}{}", ran.out, ran.err).replace(&inside, "");
        let Some((_, advised)) = text.lines().find_map(|line| line.split_once(": stepkeep "))
        else {
            return trail;
        };
        // What a person would answer, or fill in.
        let advised = advised
            .split(';')
            .next()
            .unwrap()
            .replace("rank-N", "rank-1");
        let yes = if advised.starts_with("repair") {
            " --yes"
        } else {
            ""
        };
        trail.push(format!("{advised}{yes}"));
        assert!(!answers.contains(&advised), "a circle: {trail:?}");
        answers.push(advised);
    }
}

#[test]
fn advice_never_goes_in_a_circle() {
    type Harm = fn(&Place);
    fn lose_current(place: &Place) {
        fs::remove_file(place.path("root/CURRENT")).unwrap();
    }
    fn lose_first_artifact(place: &Place) {
        fs::remove_file(place.artifact("layer.9")).unwrap();
    }
    fn lose_objects(place: &Place) {
        fs::remove_dir_all(place.path("root/objects")).unwrap();
    }
    // Each with where `status` leads from a stopped root.
    let harms: [(Harm, &[&str]); 8] = [
        (|_| {}, &[]),
        (|p| p.replace(&p.manifest(), b""), &["verify root"]),
        (lose_first_artifact, &[]),
        (lose_objects, &["verify root"]),
        (lose_current, &["repair root --yes"]),
        (
            |p| p.replace(&p.path("root/CURRENT"), b"{"),
            &["repair root --yes"],
        ),
        (
            |p| {
                [lose_first_artifact, lose_current]
                    .iter()
                    .for_each(|harm| harm(p))
            },
            &["repair root --yes"],
        ),
        (
            |p| [lose_objects, lose_current].iter().for_each(|harm| harm(p)),
            &["repair root --yes"],
        ),
    ];
    let commands = [
        "status @",
        "log @",
        "show @",
        "verify @",
        "export @ --out out",
        "rewind @ --to 2 --yes",
        "repair @ --yes",
        "gc @",
        "stop @",
    ];
    for kind in [Kind::Stopped, Kind::Killed, Kind::Finished] {
        // Only the advice of `status` depends on the state.
        let commands = &commands[..if kind == Kind::Stopped { 9 } else { 1 }];
        let place = Place::new(kind);
        place.copy("root", "whole");
        for (harm, from_status) in harms {
            place.copy("whole", "root");
            harm(&place);
            place.copy("root", "harmed");
            for (words, root) in commands.iter().flat_map(|w| [(w, "root"), (w, "group")]) {
                match root {
                    "root" => place.copy("harmed", "root"),
                    _ => [("whole", "group/rank-0"), ("harmed", "group/rank-1")]
                        .iter()
                        .for_each(|(from, to)| place.copy(from, to)),
                }
                let trail = follow_advice(&place, &words.replace('@', root));
                if kind == Kind::Stopped && trail[0] == "status root" {
                    assert_eq!(trail[1..], *from_status);
                }
                // So that the next export is not refused for that.
                for out in ["out", "FOLDER"] {
                    let _ = fs::remove_dir_all(place.path(out));
                }
            }
        }
    }
}

#[test]
fn live_run_is_not_told_to_stop_twice() {
    let mut place = Place::new(Kind::Live);
    let advice = place.json("gc root")["error"]["next"].clone();
    assert!(
        advice
            .as_str()
            .unwrap()
            .starts_with("try: stepkeep stop --wait")
    );
    assert_eq!(
        follow_advice(&place, "status root"),
        ["status root", "stop root"]
    );
    assert_eq!(follow_advice(&place, "status root"), ["status root"]);
    place.worker = None;
    let status = place.run("status root");
    status.says(0, &["interrupted (operator)", "it resumes after 3 steps"]);
    place.run("ls --check").says(0, &[]);
}

#[test]
fn job_is_not_just_run_again_once_that_was_in_vain() {
    let place = Place::empty();
    let fail_in = |failing| {
        let looper = looper(Config::new(place.path("root")).background(false), 3).unwrap();
        let mut job = Chain::new();
        let mut run = looper.start(&mut job).unwrap();
        while let Some(step) = run.next_step().filter(|step| step.index() < failing) {
            run.boundary(&mut job, &step).unwrap();
        }
    };
    let next = || {
        place.json("status root")["next"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    drop(Checkpoint::open(Config::new(place.path("root"))).unwrap());
    assert_eq!(next(), "run the job; it starts at the first step");
    fail_in(1);
    assert_eq!(next(), "run the job again; it resumes after 1 step");
    fail_in(1);
    fail_in(1);
    assert!(next().starts_with("the last 2 attempts committed nothing"));

    for (cause, advice, flags) in [
        ("error", "fix the cause of that error", "dead, failing"),
        ("exit", "in the job's own output", "dead, failing"),
        (
            "signal",
            "attempts committed nothing",
            "flags dead progress",
        ),
        ("out_of_memory", "more memory", "flags dead progress"),
        ("stall", "what the job waited for", "stalled, dead"),
    ] {
        fail_in(1);
        let detail = json!({"cause": cause, "message": "what befell it"});
        place.record("root", "attempt_ended", detail);
        let status = place.run("status root");
        status.says(0, &["last attempt what befell it", advice, flags]);
        assert_eq!(place.json("status root")["last_ending"]["cause"], cause);
    }
    place.record("root", "supervisor_gave_up", json!({"message": "no use"}));
    let parts = ["what befell it", "no use"];
    place.run("status root").says(0, &parts);
    place.run("log root").says(0, &parts);
    place
        .run("ls")
        .says(0, &["stalled, dead, failing: what befell it"]);

    let looper = looper(Config::new(place.path("root")), 3).unwrap();
    let _ = looper.run(&mut Chain::new(), Chain::step).unwrap();
    let status = place.json("status root");
    let trouble = ["flags", "last_ending", "gave_up"].map(|key| status[key].clone());
    assert_eq!(json!(trouble), json!([[], null, null]));
}

#[test]
fn errors_under_json_are_json_and_still_on_standard_error() {
    let place = Place::new(Kind::Stopped);
    place.copy("root", "lost");
    fs::remove_file(place.path("lost/CURRENT")).unwrap();
    for (words, code, kind, message) in [
        ("status absent", 1, "not_found", "is not a stepkeep root"),
        (
            "log absent --follow",
            1,
            "not_found",
            "is not a stepkeep root",
        ),
        ("status lost", 1, "corrupt", "CURRENT is missing"),
        ("repair root", 1, "invalid", "needs no repair"),
        ("repair lost", 1, "failed", "pick a checkpoint"),
        ("rewind root --to 1", 2, "usage", "pass --yes"),
        ("rewind root", 2, "usage", "--to <CURSOR>"),
        ("statsu root", 2, "usage", "unrecognized subcommand"),
    ] {
        let (plain, ran) = (place.run(words), place.run(&format!("{words} --json")));
        let error = &place.json(words)["error"];
        assert_eq!(
            (plain.code, ran.code, &error["kind"]),
            (code, code, &json!(kind))
        );
        assert!(
            error["message"].as_str().unwrap().contains(message),
            "{error}"
        );
        assert!(plain.err.contains(message) && ran.err.contains(message));
    }
    assert_eq!(place.json("repair lost")["candidates"][0]["cursor"], 3);
    assert_eq!(place.run("run root --wrong -- job --json").out, "");
    assert!(!place.run("--json --help").out.contains(r#""error""#));
}
