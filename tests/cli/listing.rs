//! `ls`, and the flags that it shares with `status`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::sync::mpsc;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use stepkeep::Config;

use crate::common::{Chain, eventually, looper};
use crate::roots::{Kind, Place, now_ms};

impl Place {
    /// Each root that `ls` finds, as its path in this folder, its state and its flags.
    fn listed(&self, words: &str) -> Vec<String> {
        let inside = format!("{}/", self.folder().canonicalize().unwrap().display());
        let line = |root: &Value| {
            let text = format!("{} {} {}", root["root"], root["state"], root["flags"]);
            text.replace(&inside, "").replace('"', "")
        };
        let listing = self.json(words);
        Vec::from_iter(listing["roots"].as_array().unwrap().iter().map(line))
    }

    fn finish_chain(&self, root: impl AsRef<OsStr>) {
        let looper = looper(Config::new(self.folder().join(root.as_ref())), 2).unwrap();
        let outcome = looper.run(&mut Chain::new(), Chain::step);
        assert!(outcome.unwrap().is_finished());
    }
}

#[test]
fn every_root_is_found_once_and_a_bad_one_ends_nothing() {
    let (place, elsewhere) = (Place::new(Kind::Killed), Place::new(Kind::Stopped));
    place.finish_chain("work/objects/deep");
    for copy in [
        "root/nested",
        "sweep/rank-0",
        "sweep/rank-8",
        "sweep/rank-8/own",
    ] {
        place.copy("work/objects/deep", copy);
    }
    for copy in ["lost", "odd", "root/objects/hidden", "root/scratch/hidden"] {
        place.copy("work/objects/deep", copy);
    }
    fs::remove_file(place.path("lost/CURRENT")).unwrap();
    // Permissions would not hold for the superuser.
    fs::remove_file(place.path("odd/CURRENT")).unwrap();
    symlink("CURRENT", place.path("odd/CURRENT")).unwrap();
    fs::create_dir_all(place.path("database/rank-0")).unwrap();
    fs::write(place.path("database/CURRENT"), "MANIFEST-000004\n").unwrap();
    for (target, link) in [("..", "work/up"), ("root", "alias"), ("gone", "broken")] {
        symlink(target, place.path(link)).unwrap();
    }
    symlink(elsewhere.folder(), place.path("far")).unwrap();
    symlink(place.folder(), elsewhere.path("back")).unwrap();

    let all = [
        "far/root stopped []",
        "lost null [damaged]",
        "odd null [unreadable]",
        "root interrupted [dead]",
        "root/nested finished []",
        "sweep/rank-0 finished []",
        "sweep/rank-8 finished []",
        "sweep/rank-8/own finished []",
        "work/objects/deep finished []",
    ];
    assert_eq!(place.listed("ls"), all);
    assert_eq!(place.listed("ls . sweep root/ database/CURRENT"), all);
    assert_eq!(place.listed("ls work"), all[8..]);
    let parts = [
        "root state progress last commit time left flags far/root stopped (caller) 3/5",
        "lost - - - - damaged:",
        "odd - - - - unreadable: cannot",
        "root interrupted 3/5",
    ];
    place.run("ls").says(0, &parts);
    place.run("ls --check").says(1, &parts);
    place.run("ls --check far/root sweep").says(0, &["2/2"]);
    place.run("ls database").says(0, &["no root was found"]);
    place.run("ls . absent").says(1, &["absent: No such file"]);
}

#[test]
fn metrics_have_every_flag_and_escape_the_path() {
    let place = Place::new(Kind::Killed);
    place.finish_chain(OsStr::from_bytes(b"a\"b\\c\nd\xff"));
    let ran = place.run("ls --prometheus --check");
    let inside = format!("{}/", place.folder().canonicalize().unwrap().display());
    let text = ran.out.replace(&inside, "");
    for line in [
        r#"stepkeep_state{root="root",state="interrupted"} 1"#,
        r#"stepkeep_state{root="root",state="running"} 0"#,
        r#"stepkeep_flag{root="root",flag="dead"} 1"#,
        r#"stepkeep_flag{root="root",flag="mirror_behind"} 0"#,
        r#"stepkeep_durable_steps{root="root"} 3"#,
        r#"stepkeep_planned_steps{root="a\"b\\c\nd\\xff"} 2"#,
        "# TYPE stepkeep_time_left_seconds gauge",
    ] {
        assert!(text.lines().any(|other| other == line), "{line} in {text}");
    }
    assert_eq!(ran.code, 1);
    assert_eq!(place.listed("ls").len(), 2);
    let both = place.run("ls --prometheus --json");
    both.says(2, &["cannot be used with"]);
}

#[test]
fn stall_shows_with_no_supervisor_until_the_job_advances() {
    let place = Place::empty();
    let config = Config::new(place.path("root")).stall_after(Duration::from_millis(300));
    let (looper, (release, held)) = (looper(config, 2).unwrap(), mpsc::channel::<()>());
    let job = std::thread::spawn(move || {
        looper.run(&mut Chain::new(), |job, step| {
            let _ = held.recv();
            job.step(step)
        })
    });
    eventually(|| (place.listed("ls") == ["root running [stalled]"]).then_some(()));
    let status = place.run("status root");
    status.says(0, &["flags stalled", "last advanced", "kill the job (pid"]);
    assert_eq!(place.listed("ls --stall 01:00:00"), ["root running []"]);
    drop(release);
    assert!(job.join().unwrap().unwrap().is_finished());
    assert_eq!(place.listed("ls"), ["root finished []"]);
}

#[test]
fn job_with_no_limit_is_stalled_by_its_own_pace_or_when_it_is_frozen() {
    let place = Place::new(Kind::Live);
    place.worker.as_ref().unwrap().signal(Signal::STOP);
    let pid = place.worker.as_ref().unwrap().child.id();
    let is_stopped = || {
        fs::read_to_string(format!("/proc/{pid}/stat"))
            .unwrap()
            .contains(") T")
    };
    eventually(|| is_stopped().then_some(()));
    let flags_after = |quiet_s: u64| {
        place.edit_writer("root", "LEASE", json!({"renewed_ms": now_ms()}));
        place.edit_writer("root", "PULSE", json!({"quiet_s": quiet_s}));
        place.json("status root")["flags"].clone()
    };
    assert_eq!(flags_after(500), json!([]));
    assert_eq!(flags_after(700), json!(["stalled"]));
    place.record("root", "checkpoint_committed", json!({"steps_s": [100]}));
    assert_eq!(flags_after(1100), json!(["stalled"]));
    assert_eq!(flags_after(900), json!([]));
    place.edit_writer("root", "LEASE", json!({"renewed_ms": now_ms() - 20_000}));
    assert_eq!(place.listed("ls"), ["root running [stalled]"]);
}

#[test]
fn holder_on_a_host_with_a_slow_clock_is_not_taken_for_dead() {
    let place = Place::new(Kind::Killed);
    let old = json!({"host": "far", "renewed_ms": now_ms() - 60_000});
    place.edit_writer("root", "LEASE", old);
    place.copy("root", "slow");
    let listed = std::thread::scope(|scope| {
        let ls = scope.spawn(|| place.listed("ls"));
        for beat in (100..).take_while(|_| !ls.is_finished()) {
            place.edit_writer("slow", "PULSE", json!({"beat": beat}));
            std::thread::sleep(Duration::from_millis(50));
        }
        ls.join().unwrap()
    });
    assert_eq!(listed, ["root interrupted [dead]", "slow running []"]);
}

#[test]
fn mirror_is_behind_once_it_is_not_catching_up() {
    let mut place = Place::new(Kind::Live);
    let flags_after = |place: &Place, event, mirrored: usize| {
        let detail = json!({"mirror": "s3://bucket/job", "mirrored": mirrored});
        place.record("root", event, detail);
        place.json("status root")["flags"].clone()
    };
    let behind = json!(["mirror_behind"]);
    assert_eq!(flags_after(&place, "checkpoint_mirrored", 1), json!([]));
    assert_eq!(flags_after(&place, "checkpoint_mirror_failed", 1), behind);
    assert_eq!(flags_after(&place, "checkpoint_mirrored", 2), json!([]));
    // An upload that has taken an hour.
    place.record("root", "checkpoint_committed", json!({"cursor": 2}));
    let old = json!({"cursor": 3, "time_ms": now_ms() - 3_600_000});
    place.record("root", "checkpoint_committed", old);
    assert_eq!(place.json("status root")["flags"], behind);
    place.worker = None;
    place.run("ls").says(0, &["dead, mirror behind"]);
    let status = place.run("status root");
    status.says(0, &["stepkeep push root s3://bucket/job"]);
    let pushed = flags_after(&place, "checkpoint_mirror_pushed", 3);
    assert_eq!(pushed, json!(["dead"]));
}
