//! What the program prints: a progress bar on a terminal, and plain lines elsewhere.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// Prints a line. A closed pipe is no reason to give up hours of work, so errors are ignored.
pub fn print(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub fn warn(line: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {line}");
}

pub fn error(line: impl Display) {
    let _ = writeln!(io::stderr(), "error: {line}");
}

/// The kinds of progress line. The drill parses them from its child's output.
#[derive(Clone, Copy)]
pub enum Line {
    Resumed,
    Quantized,
    Saved,
}

impl Line {
    fn prefix(self) -> &'static str {
        match self {
            Self::Resumed => "resuming after layer ",
            Self::Quantized => "quantized layer ",
            Self::Saved => "saved up to layer ",
        }
    }

    /// The kind of line and its layer, counting from 1.
    pub fn parse(line: &str) -> Option<(Self, usize)> {
        [Self::Resumed, Self::Quantized, Self::Saved]
            .into_iter()
            .find_map(|kind| {
                let (layer, _) = line.strip_prefix(kind.prefix())?.split_once('/')?;
                Some((kind, layer.parse().ok()?))
            })
    }
}

/// The progress of the loop. Clones share one bar.
#[derive(Clone)]
pub struct Report {
    bar: ProgressBar,
}

impl Report {
    pub fn new() -> Self {
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
        let bar = styled(bar, "[{bar:30}] {pos}/{len} layers, {eta} left{msg}");
        Self { bar }
    }

    /// `blocked` is the time spent in checkpoint calls so far.
    pub fn start(&self, cursor: usize, layers: usize, blocked: Duration) -> Stopwatch {
        if cursor > 0 {
            print(format_args!("{}{cursor}/{layers}", Line::Resumed.prefix()));
        }
        self.bar.update(|state| {
            state.set_len(layers as u64);
            state.set_pos(cursor as u64);
        });
        self.bar.reset_eta();
        Stopwatch {
            began: Instant::now(),
            blocked,
        }
    }

    pub fn quantized(&self, took: Duration) {
        self.bar.inc(1);
        self.print_if_no_bar(
            Line::Quantized,
            self.bar.position(),
            format_args!(" in {:.2} s", took.as_secs_f64()),
        );
    }

    pub fn saved(&self, cursor: u64) {
        self.bar.set_message(format!(", {cursor} saved"));
        self.print_if_no_bar(Line::Saved, cursor, "");
    }

    fn print_if_no_bar(&self, kind: Line, layer: u64, rest: impl Display) {
        if self.bar.is_hidden() {
            let layers = self.bar.length().unwrap_or(0);
            print(format_args!("{}{layer}/{layers}{rest}", kind.prefix()));
        }
    }

    pub fn warn(&self, line: impl Display) {
        self.bar.suspend(|| warn(line));
    }

    /// Takes the bar off the screen.
    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    pub fn finish(&self, start: Stopwatch, blocked: Duration) {
        self.clear();
        let times = [
            start.began.elapsed(),
            blocked.saturating_sub(start.blocked),
            start.blocked,
        ];
        let [whole, blocked, before] = times.map(|time| time.as_secs_f64());
        let share = 100.0 * blocked / whole;
        print(format_args!(
            "checkpoint calls took {share:.2}% of the loop ({blocked:.3} s of {whole:.1} s), \
             and {before:.3} s before it to open and check"
        ));
    }
}

/// When the loop began, and the time spent in checkpoint calls before that.
pub struct Stopwatch {
    began: Instant,
    blocked: Duration,
}

/// A bar for one download.
pub fn download(file: &str, len: Option<u64>) -> ProgressBar {
    print(format_args!("downloading {file}"));
    let bar = ProgressBar::with_draw_target(len, ProgressDrawTarget::stdout());
    styled(bar, "[{bar:30}] {bytes} of {total_bytes}, {eta} left")
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    bar.with_style(style.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear)
}
