//! Running the program in a folder of its own.

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_quantize");

/// The built-in model, with few tokens.
pub const BUILT_IN: &str = "--samples 3 --seq-len 96";
pub const BUILT_IN_LAYERS: usize = 24;

/// The digest of an undisturbed run of [`BUILT_IN`].
pub static STRAIGHT: LazyLock<blake3::Hash> = LazyLock::new(|| Workdir::new().finish(BUILT_IN));

/// A working directory, so the default `--root` and `--out` lie in it.
pub struct Workdir(TempDir);

impl Workdir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command
            .current_dir(self.0.path())
            .args(flags.split_whitespace());
        command
            .env("HF_HOME", self.path("hf"))
            .env("HF_HUB_OFFLINE", "1");
        for name in ["HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"] {
            command.env_remove(name);
        }
        command
    }

    pub fn run(&self, flags: &str) -> Run {
        Run::of(&mut self.command(flags))
    }

    /// Runs to the end, and returns the digest of the weights.
    pub fn finish(&self, flags: &str) -> blake3::Hash {
        self.run(flags).succeeded();
        self.digest()
    }

    pub fn digest(&self) -> blake3::Hash {
        blake3::hash(&fs::read(self.path("quantize-out/model.safetensors")).unwrap())
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries
            .map(|e| e.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn spawn(&self, flags: &str) -> Running {
        let mut child = self.command(flags).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Running {
            child,
            lines,
            seen: String::new(),
        }
    }
}

/// A process that has ended.
#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let Output {
            status,
            stdout,
            stderr,
        } = command.output().unwrap();
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            code: status.code(),
            out,
            err,
        }
    }

    /// The layers of the lines that begin with `prefix`, counting from 1.
    pub fn layers(&self, prefix: &str) -> Vec<usize> {
        let lines = self
            .out
            .lines()
            .filter_map(|line| line.strip_prefix(prefix));
        lines
            .map(|rest| rest.split_once('/').unwrap().0.parse().unwrap())
            .collect()
    }

    pub fn quantized(&self) -> Vec<usize> {
        self.layers("quantized layer ")
    }

    pub fn saved(&self) -> Vec<usize> {
        self.layers("saved up to layer ")
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    /// Checks that the run failed with this message, before any step.
    #[track_caller]
    pub fn refused(&self, message: &str) {
        assert_eq!(self.code, Some(1), "{self:#?}");
        assert!(self.err.contains(message), "no {message:?} in {self:#?}");
        assert!(self.quantized().is_empty(), "{self:#?}");
    }
}

/// A running process, which is killed if the test fails.
pub struct Running {
    pub child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    seen: String,
}

impl Running {
    pub fn wait_for(&mut self, prefix: &str) {
        for line in self.lines.by_ref().map(Result::unwrap) {
            self.seen += &format!("{line}\n");
            if line.starts_with(prefix) {
                return;
            }
        }
        panic!("the run ended without {prefix:?}:\n{}", self.seen);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn end(mut self) -> Run {
        let rest: String = self
            .lines
            .by_ref()
            .map(|line| line.unwrap() + "\n")
            .collect();
        let code = self.child.wait().unwrap().code();
        Run {
            code,
            out: self.seen.clone() + &rest,
            err: String::new(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
