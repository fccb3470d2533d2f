//! `log --follow`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};
use stepkeep::operate::{self, Follower};

use crate::common::eventually;
use crate::roots::{Kind, Place};

fn names(follower: &mut Follower) -> Vec<String> {
    let events = follower.poll().unwrap().into_iter();
    events.map(|event| event.event).collect()
}

#[test]
fn each_event_comes_once_however_the_journal_is_replaced() {
    let place = Place::new(Kind::Stopped);
    let (root, journal) = (place.path("root"), place.path("root/journal.jsonl"));
    let mut follower = operate::follow(&root).unwrap();
    let logged = operate::log(&root).unwrap().events.into_iter();
    assert_eq!(
        names(&mut follower),
        Vec::from_iter(logged.map(|e| e.event))
    );
    assert_eq!(names(&mut follower), [""; 0]);

    // More than one look at the end takes in.
    let burst = Vec::from_iter((0..400).map(|number| format!("burst {number}")));
    (burst.iter()).for_each(|name| place.record("root", name, json!({})));
    assert_eq!(names(&mut follower), burst);

    // The older half goes, as when the journal is full.
    place.record("root", "before", json!({}));
    let text = fs::read_to_string(&journal).unwrap();
    let kept = String::from_iter(text.split_inclusive('\n').skip(200));
    place.replace(&journal, kept.as_bytes());
    place.record("root", "after", json!({}));
    assert_eq!(names(&mut follower), ["before", "after"]);

    // A line that is written in two parts.
    let line = kept.lines().last().unwrap().replace("before", "halves") + "\n";
    let mut file = fs::File::options().append(true).open(&journal).unwrap();
    file.write_all(&line.as_bytes()[..30]).unwrap();
    assert_eq!(names(&mut follower), [""; 0]);
    file.write_all(&line.as_bytes()[30..]).unwrap();
    assert_eq!(names(&mut follower), ["halves"]);

    fs::rename(&journal, place.path("rotated")).unwrap();
    assert_eq!(names(&mut follower), [""; 0]);
    place.record("root", "anew", json!({}));
    assert_eq!(names(&mut follower), ["anew"]);
}

#[test]
fn group_is_followed_with_the_ranks_that_come_later() {
    let place = Place::new(Kind::Stopped);
    place.copy("root", "group/rank-0");
    let mut follower = operate::follow(place.path("group")).unwrap();
    let first = names(&mut follower);
    place.record("group/rank-0", "last", json!({}));
    place.copy("root", "group/rank-1");
    let events = follower.poll().unwrap();
    let ranks = Vec::from_iter(events.iter().map(|event| event.rank.unwrap()));
    assert_eq!(ranks, [vec![1; first.len()], vec![0]].concat());
    let parts = ["rank 0 committed 3", "rank 1 committed 3", "rank 0 last"];
    place.run("log group").says(0, &parts);
    assert_eq!(place.json("log group")["generations"][0]["cursor"], 3);
}

#[test]
fn command_prints_the_next_attempt_and_ends_with_its_reader() {
    let place = Place::new(Kind::Stopped);
    let [mut text, mut json] = ["log root -f", "log root --follow --json"].map(|words| {
        let mut command = crate::command(place.folder(), words);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        (child, lines.map(Result::unwrap))
    });
    assert!(text.1.any(|line| line.ends_with("stopped at 3 (caller)")));
    place.finish();
    assert!(
        text.1
            .any(|line| line.contains("committed 5: wrote 1.45 MiB"))
    );
    let events = (json.1.by_ref()).map(|line| serde_json::from_str::<Value>(&line).unwrap());
    let commits = events.filter(|event| event["event"] == "checkpoint_committed");
    let cursors = commits.take(5).map(|event| event["cursor"].clone());
    assert_eq!(Vec::from_iter(cursors), [1, 2, 3, 4, 5]);
    for (mut child, lines) in [text, json] {
        drop(lines);
        assert!(eventually(|| child.try_wait().unwrap()).success());
    }
}
