//! The `stepkeep` command, as an operator uses it.

#![allow(clippy::unwrap_used, clippy::panic)]

mod advice;
mod changing;
#[path = "../common/mod.rs"]
mod common;
mod export;
mod following;
mod listing;
mod numbers;
mod reading;
mod rivals;
mod roots;
mod running;
mod unattended;
mod watching;

use std::path::Path;
use std::process::{Command, Stdio};

use roots::{Kind, Place};

/// What one run of the command printed.
#[derive(Debug)]
struct Ran {
    code: i32,
    out: String,
    err: String,
}

fn command(folder: &Path, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stepkeep"));
    command
        .args(words.split(' '))
        .current_dir(folder)
        .env_remove("CLICOLOR_FORCE")
        .stdin(Stdio::null());
    command
}

impl Place {
    fn run(&self, words: &str) -> Ran {
        let output = command(self.folder(), words).output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(
            !out.contains('\x1b') && !err.contains('\x1b'),
            "{out:?} {err:?}"
        );
        Ran {
            code: output.status.code().unwrap(),
            out,
            err,
        }
    }

    fn json(&self, words: &str) -> serde_json::Value {
        let ran = self.run(&format!("{words} --json"));
        serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{ran:?}"))
    }
}

impl Ran {
    /// Asserts the exit code, and that the output holds each part, with runs of spaces as one.
    #[track_caller]
    fn says(&self, code: i32, parts: &[&str]) {
        let text = format!("{} {}", self.out, self.err)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        assert!(
            self.code == code && parts.iter().all(|part| text.contains(part)),
            "{self:#?} lacks {parts:?}"
        );
    }
}

#[test]
fn every_command_answers_on_every_kind_of_root() {
    const BUSY: (i32, &str) = (1, "is in use by pid");
    const NO_RUN: (i32, &str) = (1, "no run is live");
    const WHOLE: (i32, &str) = (1, "needs no repair");
    // For a live, a stopped, a killed, a finished and a damaged root.
    let table = [
        (
            "status root",
            [
                (0, "running"),
                (0, "stopped (caller)"),
                (0, "interrupted"),
                (0, "finished"),
                (0, "stopped"),
            ],
        ),
        (
            "log root",
            [
                (0, "committed 3"),
                (0, "stopped at 3"),
                (0, "committed 3"),
                (0, "committed 5"),
                (0, "committed 3"),
            ],
        ),
        (
            "show root",
            [
                (0, "3 of 5"),
                (0, "3 of 5"),
                (0, "3 of 5"),
                (0, "5 of 5"),
                (0, "3 of 5"),
            ],
        ),
        (
            "verify root",
            [
                (0, "after 3"),
                (0, "after 3"),
                (0, "after 3"),
                (0, "after 5"),
                (1, "would start after 2"),
            ],
        ),
        ("diff root root", [(0, "the same"); 5]),
        (
            "export root --out a",
            [
                (1, "3 of 5"),
                (1, "3 of 5"),
                (1, "3 of 5"),
                (0, "wrote 10"),
                (1, "2 of 5"),
            ],
        ),
        (
            "export root --out b --partial",
            [
                (0, "wrote 6"),
                (0, "wrote 6"),
                (0, "wrote 6"),
                (0, "wrote 10"),
                (0, "is damaged, so the one after 2 is used"),
            ],
        ),
        ("repair root --yes", [WHOLE; 5]),
        (
            "gc root --dry-run",
            [
                BUSY,
                (0, "would free 0 B"),
                (0, "temporary files 2 files"),
                (0, "would free 0 B"),
                (0, "would free 0 B"),
            ],
        ),
        (
            "gc root",
            [
                BUSY,
                (0, "freed 0 B"),
                (0, "scratch space 2 files"),
                (0, "freed 0 B"),
                (0, "freed 0 B"),
            ],
        ),
        (
            "rewind root --to 2 --yes",
            [
                BUSY,
                (0, "from 3 to 2"),
                (0, "from 3 to 2"),
                (0, "from 5 to 2"),
                (0, "from 3 to 2"),
            ],
        ),
        (
            "stop root",
            [(0, "asked pid"), NO_RUN, NO_RUN, NO_RUN, NO_RUN],
        ),
    ];
    for (column, kind) in [
        Kind::Live,
        Kind::Stopped,
        Kind::Killed,
        Kind::Finished,
        Kind::Damaged,
    ]
    .into_iter()
    .enumerate()
    {
        let place = Place::new(kind);
        for (words, answers) in table {
            println!("{kind:?}: {words}");
            place
                .run(words)
                .says(answers[column].0, &[answers[column].1]);
        }
    }
}

#[test]
fn path_that_is_no_root_gets_a_message_and_is_not_created() {
    let place = Place::empty();
    std::fs::create_dir(place.path("plain")).unwrap();
    std::fs::write(place.path("file"), "").unwrap();
    let before = stepkeep::fingerprint(place.folder()).unwrap();
    for (root, why) in [
        ("absent", "it does not exist"),
        ("plain", "no job has saved"),
        ("file", "it is a file"),
    ] {
        for words in [
            "status @",
            "log @",
            "show @",
            "verify @",
            "diff @ @",
            "export @ --out o",
            "rewind @ --to 1 -y",
            "repair @",
            "gc @",
            "stop @",
            "top @",
        ] {
            place
                .run(&words.replace('@', root))
                .says(1, &[&format!("{root} is not a stepkeep root: {why}")]);
        }
    }
    assert_eq!(stepkeep::fingerprint(place.folder()).unwrap(), before);
}

#[test]
fn wrong_usage_exits_with_2_and_help_and_completions_with_0() {
    let place = Place::empty();
    place.run("rewind root").says(2, &["--to"]);
    place.run("statsu root").says(2, &["status"]);
    place.run("--help").says(0, &["Usage: stepkeep", "verify"]);
    for shell in ["bash", "zsh", "fish"] {
        place
            .run(&format!("completions {shell}"))
            .says(0, &["dry-run"]);
    }
}

#[test]
fn closed_pipe_is_no_panic() {
    let place = Place::new(Kind::Finished);
    for words in ["log root", "show root --json", "completions bash", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(place.folder(), words)
            .stdout(writer)
            .output()
            .unwrap();
        assert_eq!(
            (output.status.code(), &output.stderr[..]),
            (Some(0), &b""[..])
        );
    }
}
