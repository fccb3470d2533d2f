//! What a command prints on standard output: aligned text in human units, or JSON.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use console::{Style, measure_text_width};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;

use super::failure::Failure;
use crate::operate::Series;
pub(super) use crate::paths::quoted;
use crate::{Error, Result};

/// The most rows of logged numbers that are printed as text.
pub(super) const NUMBER_ROWS: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Code {
    Fine,
    Failure,
    Usage,
    /// That of a job which was run.
    Job(u8),
}

impl Code {
    pub(super) fn number(self) -> u8 {
        match self {
            Self::Fine => 0,
            Self::Failure => 1,
            Self::Usage => 2,
            Self::Job(code) => code,
        }
    }

    pub(super) fn fine_if(fine: bool) -> Self {
        if fine { Self::Fine } else { Self::Failure }
    }
}

/// Collects the output. All text passes through [`escaped`], since names come from the root.
pub(super) struct Output {
    json: bool,
    bytes: Vec<u8>,
    /// Whether the reader has gone.
    closed: bool,
}

impl Output {
    pub(super) fn new(json: bool) -> Self {
        Self {
            json,
            bytes: Vec::new(),
            closed: false,
        }
    }

    pub(super) fn is_json(&self) -> bool {
        self.json
    }

    /// Prints `report` as JSON if that was asked for, and otherwise lets `text` describe it. The
    /// JSON also has the error that the command has shown, if there is one.
    pub(super) fn report(
        &mut self,
        report: &impl Serialize,
        text: impl FnOnce(&mut Self),
    ) -> Result<()> {
        #[derive(Serialize)]
        struct Failed<'a, T> {
            #[serde(flatten)]
            report: &'a T,
            error: Failure,
        }
        if !self.json {
            text(self);
            return Ok(());
        }
        let written = match Failure::take_shown() {
            Some(error) => serde_json::to_writer_pretty(&mut self.bytes, &Failed { report, error }),
            None => serde_json::to_writer_pretty(&mut self.bytes, report),
        };
        self.end_json(written)
    }

    /// Prints JSON on one line, as an item of a stream.
    pub(super) fn json_line(&mut self, item: &impl Serialize) -> Result<()> {
        let written = serde_json::to_writer(&mut self.bytes, item);
        self.end_json(written)
    }

    fn end_json(&mut self, written: serde_json::Result<()>) -> Result<()> {
        self.bytes.push(b'\n');
        written.map_err(|error| Error::internal(format!("cannot write JSON: {error}")))
    }

    /// Under `--json`, prints the error that the command has shown in place of half a report.
    pub(super) fn report_failure(&mut self) {
        if let Some(error) = Failure::take_shown().filter(|_| self.json) {
            self.bytes.clear();
            // It is on standard error already.
            let _ = (self.json_line(&serde_json::json!({ "error": error }))).and(self.flush());
        }
    }

    pub(super) fn line(&mut self, text: impl Display) {
        self.styled(&Style::new(), text);
    }

    /// The style shows only on a terminal.
    pub(super) fn styled(&mut self, style: &Style, text: impl Display) {
        let _ = writeln!(self.bytes, "{}", style.apply_to(escaped(text)));
    }

    /// Starts a section.
    pub(super) fn heading(&mut self, text: impl Display) {
        if !self.bytes.is_empty() {
            self.bytes.push(b'\n');
        }
        self.styled(&Style::new().bold(), text);
    }

    /// Prints rows in aligned columns. The last cell of a row sets no width, and may be long.
    pub(super) fn table(&mut self, indent: &str, rows: impl IntoIterator<Item = Vec<String>>) {
        let rows: Vec<Vec<_>> = rows
            .into_iter()
            .map(|row| row.iter().map(escaped).collect())
            .collect();
        let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
        for (_, leading) in rows.iter().filter_map(|row| row.split_last()) {
            for (width, cell) in widths.iter_mut().zip(leading) {
                *width = measure_text_width(cell).max(*width);
            }
        }
        for row in rows {
            let padded = row.iter().zip(&widths).map(|(cell, width)| {
                format!(
                    "{cell}{}  ",
                    " ".repeat(width.saturating_sub(measure_text_width(cell)))
                )
            });
            let _ = writeln!(
                self.bytes,
                "{indent}{}",
                padded.collect::<String>().trim_end()
            );
        }
    }

    pub(super) fn raw(&mut self) -> &mut impl Write {
        &mut self.bytes
    }

    /// Writes out what was collected. A reader that has gone, as `head` does, is no error.
    pub(super) fn flush(&mut self) -> Result<()> {
        let (bytes, mut stdout) = (std::mem::take(&mut self.bytes), io::stdout().lock());
        match stdout.write_all(&bytes).and_then(|()| stdout.flush()) {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => self.closed = true,
            written => written.map_err(|cause| Error::system("write the output", cause))?,
        }
        Ok(())
    }

    /// Sleeps, and returns `false` as soon as the reader has gone.
    pub(super) fn is_read_after(&self, time: Duration) -> bool {
        let stdout = io::stdout();
        // With no event asked for, only an error or a hang-up ends the wait.
        let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
        !self.closed && poll(&mut polled, time.try_into().ok().as_ref()) != Ok(1)
    }
}

/// Builds a row of a table from anything that displays.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(super) use row;

/// Spells out the characters that would move the cursor, or change the colours or the direction.
pub(super) fn escaped(text: impl Display) -> String {
    let mut safe = String::new();
    for c in text.to_string().chars() {
        match c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe
}

/// A message for one cell of a table.
pub(super) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(super) fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub(super) fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match seconds {
        ..1.0 => format!("{:.0} ms", seconds * 1000.0),
        ..59.95 => format!("{seconds:.1} s"),
        ..3599.5 => format!("{} min {} s", whole / 60, whole % 60),
        ..172_800.0 => format!("{} h {} min", whole / 3600, whole % 3600 / 60),
        _ => format!("{} days", whole / 86_400),
    }
}

/// A number to four digits.
pub(super) fn figure(value: f64) -> String {
    let rounded: f64 = format!("{value:.3e}").parse().unwrap_or(value);
    match rounded.abs() {
        _ if value.fract() == 0.0 && value.abs() < 1e9 => value.to_string(),
        1e-4..1e4 => rounded.to_string(),
        f64::INFINITY => format!("{value:.3e}"),
        _ => format!("{rounded:e}"),
    }
}

/// The number that stands out most, beside the usual one.
pub(super) fn summary(series: &Series) -> String {
    let oddest = series.thinned(1).into_iter().map(|point| {
        let rank = point.rank.map(|rank| format!(", rank {rank}"));
        let (value, name, step) = (figure(point.value), &point.step_name, point.step);
        format!(
            "{value} at {name} (step {step}{})",
            rank.unwrap_or_default()
        )
    });
    let median = series
        .median
        .map(|median| format!("median {}", figure(median)));
    Vec::from_iter(oddest.chain(median)).join(", ")
}

/// A time in UTC.
pub(super) fn instant(milliseconds: u64) -> String {
    // The formatter fails after the year 9999.
    let since = Duration::from_millis(milliseconds.min(253_402_300_799_000));
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string()
}

pub(super) fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// The others may lie on other machines.
pub(super) fn ranks_here(here: usize, world_size: Option<usize>) -> String {
    match world_size.filter(|all| *all > here) {
        Some(all) => format!("{here} of {all} are here, and this speaks for those alone"),
        None => count(here, "rank"),
    }
}

pub(super) fn cursors(cursors: impl IntoIterator<Item = usize>) -> String {
    const SHOWN: usize = 12;
    let all: Vec<_> = cursors
        .into_iter()
        .map(|cursor| cursor.to_string())
        .collect();
    match all.split_at_checked(SHOWN) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => all.join(", "),
    }
}
