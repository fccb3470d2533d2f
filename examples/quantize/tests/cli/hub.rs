//! Downloading, from a stand-in for the hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use crate::support::{Run, Workdir};
use crate::tiny::{TINY, Tiny};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SNAPSHOTS: &str = "hf/hub/models--owner--tiny/snapshots";
const MARKERS: &str = "hf/hub/models--owner--tiny/.no_exist";

/// What the hub does with a request.
enum Answer {
    /// The file, or a 404 that says `EntryNotFound`.
    Normal,
    /// Half of the file.
    Cut,
    /// This status, with this `x-error-code` if any.
    Error(u16, Option<&'static str>),
    /// It closes the connection.
    Nothing,
}

/// Serves a folder to the token `secret`. `answer` gets the method and the file's name. Returns
/// the endpoint.
fn serve(folder: PathBuf, mut answer: impl FnMut(&str, &str) -> Answer + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let (method, rest) = request[0].split_once(' ').unwrap();
            let name = rest.split(' ').next().unwrap().rsplit('/').next().unwrap();
            let answer = answer(method, name);
            let has_token = request.iter().any(|line| line.ends_with("Bearer secret"));
            let (status, code, mut body) = match (&answer, fs::read(folder.join(name))) {
                _ if !has_token => (401, None, vec![]),
                (Answer::Nothing, _) => continue,
                (&Answer::Error(status, code), _) => (status, code, vec![]),
                (_, Ok(body)) => (200, None, body),
                (_, Err(_)) => (404, Some("EntryNotFound"), vec![]),
            };
            let len = body.len();
            let code = code.map_or(String::new(), |code| format!("x-error-code: {code}\r\n"));
            let head = format!(
                "HTTP/1.1 {status} X\r\nx-repo-commit: {COMMIT}\r\n{code}\
                 content-length: {len}\r\nconnection: close\r\n\r\n"
            );
            if method == "HEAD" {
                body.clear();
            } else if matches!(answer, Answer::Cut) {
                body.truncate(len / 2);
            }
            let _ = stream.write_all(&[head.into_bytes(), body].concat());
        }
    });
    endpoint
}

fn by_name(dir: &Workdir) -> Command {
    dir.command(&TINY.replace("tiny", "owner/tiny"))
}

fn online(dir: &Workdir, answer: impl FnMut(&str, &str) -> Answer + Send + 'static) -> Command {
    let mut command = by_name(dir);
    command
        .env_remove("HF_HUB_OFFLINE")
        .env("NO_PROXY", "*")
        .env("HF_TOKEN", "secret")
        .env("HF_ENDPOINT", serve(dir.path("tiny"), answer));
    command
}

/// Downloads from a hub that sends only half of the file `cut`.
fn download(dir: &Workdir, token: &str, cut: &'static str) -> Run {
    let answer = move |_: &str, name: &str| match name == cut {
        true => Answer::Cut,
        false => Answer::Normal,
    };
    Run::of(online(dir, answer).env("HF_TOKEN", token))
}

#[test]
fn a_named_model_goes_to_the_cache_and_a_rerun_needs_no_network() {
    let dir = Tiny {
        shards: 2,
        ..Tiny::new()
    }
    .workdir();
    Run::of(&mut by_name(&dir)).refused("HF_HUB_OFFLINE is set");
    download(&dir, "secret", "").succeeded();
    assert_eq!(dir.digest(), Tiny::new().workdir().finish(TINY));
    assert_eq!(dir.list(&format!("{SNAPSHOTS}/{COMMIT}")), dir.list("tiny"));
    assert_eq!(Run::of(&mut by_name(&dir)).succeeded().err, "");
}

#[test]
fn a_download_that_is_cut_short_is_not_kept() {
    let dir = Tiny::new().workdir();
    download(&dir, "secret", "model.safetensors").refused("cannot download");
    assert_eq!(
        dir.list(&format!("{SNAPSHOTS}/{COMMIT}")),
        ["config.json", "tokenizer.json"]
    );
    download(&dir, "secret", "").succeeded();
}

#[test]
fn a_gated_model_asks_for_a_token() {
    download(&Tiny::new().workdir(), "wrong", "").refused("set HF_TOKEN");
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_downloaded() {
    let mut tiny = Tiny::new();
    tiny.config["model_type"] = "gpt2".into();
    let dir = tiny.workdir();
    download(&dir, "secret", "").refused("unsupported architecture");
    assert_eq!(dir.list(&format!("{SNAPSHOTS}/{COMMIT}")), ["config.json"]);
}

#[test]
fn only_entry_not_found_marks_a_file_as_absent() {
    let dir = Tiny::new().workdir();
    let answer = |_: &str, name: &str| match name {
        "added_tokens.json" => Answer::Error(404, Some("EntryNotFound")),
        "tokenizer_config.json" => Answer::Error(404, Some("RevisionNotFound")),
        "config.json" | "tokenizer.json" | "model.safetensors" => Answer::Normal,
        _ => Answer::Error(404, None),
    };
    Run::of(&mut online(&dir, answer)).succeeded();
    assert_eq!(
        dir.list(&format!("{MARKERS}/{COMMIT}")),
        ["added_tokens.json"]
    );
}

#[test]
fn a_stray_404_does_not_hide_a_file_from_the_next_run() {
    let dir = Tiny::new().workdir();
    let answer = |_: &str, name: &str| match name {
        "tokenizer.json" => Answer::Error(404, None),
        _ => Answer::Normal,
    };
    Run::of(&mut online(&dir, answer)).refused("tokenizer.json does not exist");
    download(&dir, "secret", "").succeeded();
}

#[test]
fn the_token_comes_from_hf_token_then_hf_token_path_then_hf_home() {
    for (variable, at_path, at_home) in [
        ("secret", Some("wrong"), "wrong"),
        ("", Some("secret\n"), "wrong"),
        ("", None, "secret\n"),
    ] {
        let dir = Tiny::new().workdir();
        fs::create_dir(dir.path("hf")).unwrap();
        fs::write(dir.path("hf/token"), at_home).unwrap();
        let mut command = online(&dir, |_, _| Answer::Normal);
        if let Some(token) = at_path {
            fs::write(dir.path("my-token"), token).unwrap();
            command.env("HF_TOKEN_PATH", dir.path("my-token"));
        }
        Run::of(command.env("HF_TOKEN", variable)).succeeded();
    }
}

#[test]
fn a_busy_hub_and_a_broken_connection_are_tried_again() {
    let dir = Tiny::new().workdir();
    let mut faults = vec![
        ("HEAD config.json", Answer::Error(503, None)),
        ("GET config.json", Answer::Error(429, None)),
        ("GET tokenizer.json", Answer::Nothing),
        ("GET model.safetensors", Answer::Cut),
    ];
    let answer = move |method: &str, name: &str| {
        let request = format!("{method} {name}");
        let due = faults.iter().position(|fault| fault.0 == request);
        due.map_or(Answer::Normal, |at| faults.remove(at).1)
    };
    Run::of(&mut online(&dir, answer)).succeeded();
    assert_eq!(dir.digest(), Tiny::new().workdir().finish(TINY));
}

#[test]
fn a_failing_hub_is_asked_five_times_and_a_refusing_one_once() {
    for (status, times) in [(500, 5), (400, 1), (403, 1)] {
        let (dir, (sender, requests)) = (Tiny::new().workdir(), mpsc::channel());
        let answer = move |_: &str, _: &str| {
            sender.send(()).unwrap();
            Answer::Error(status, None)
        };
        let run = Run::of(&mut online(&dir, answer));
        run.refused(&format!(" {status}"));
        assert_eq!(requests.try_iter().count(), times, "{status}");
    }
}
