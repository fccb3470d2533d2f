//! One frame: the progress, the logged numbers, the graphs, and the tables of workers and commits.

use std::path::Path;

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, LineGauge, Row, Table, Widget};

use super::{graphs, plots};
use crate::cli::output::{duration, escaped, row, size};
use crate::operate::{LoggedEvent, State, Top};
use crate::workers::{Health, Report};

/// From this width on, the two tables stand side by side.
const WIDE: u16 = 110;

pub(super) struct Screen<'a> {
    pub(super) root: &'a Path,
    pub(super) top: &'a Top,
    pub(super) footer: String,
}

impl Widget for Screen<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let Top {
            workers,
            commits,
            readings,
            numbers,
            ..
        } = self.top;
        let [header, body, footer] = area.layout(&Layout::vertical([
            Constraint::Length(3),
            Constraint::Fill(1),
            Constraint::Length(u16::from(area.height > 12)),
        ]));
        self.header(header, buffer);
        escaped(&self.footer).dim().render(footer, buffer);

        let graphs = graphs::of(readings);
        let share = if graphs.is_empty() { 70 } else { 45 };
        let room = (u32::from(body.height) * share / 100) as u16;
        let plotted = plots::height(numbers, area.width).min(room);
        let [plotted, body] = body.layout(&Layout::vertical([
            Constraint::Length(if plotted < 4 { 0 } else { plotted }),
            Constraint::Fill(1),
        ]));
        plots::render(numbers, plotted, buffer);

        // A table takes three rows beside its own, and the graphs come first where room is short.
        let height = |rows: usize| {
            if rows == 0 {
                0
            } else {
                rows.min(100) as u16 + 3
            }
        };
        let is_wide = area.width >= WIDE;
        let wanted = match is_wide {
            true => height(workers.len()).max(height(commits.len())),
            false => height(workers.len()) + height(commits.len()),
        };
        let room = match (graphs.is_empty(), body.height) {
            (true, all) => all,
            (false, all) => Some(all / 2).filter(|room| *room >= 4).unwrap_or(0),
        };
        let [above, below] = body.layout(&Layout::vertical([
            Constraint::Fill(1),
            Constraint::Length(wanted.min(room)),
        ]));
        let tables = if graphs.is_empty() { body } else { below };
        graphs::render(&graphs, above, buffer);

        let first = match (is_wide, workers.len()) {
            (_, 0) => Constraint::Length(0),
            (true, _) => Constraint::Percentage(55),
            // The commits get a place only if one of them fits.
            (false, count) if height(count) + 4 > tables.height => Constraint::Percentage(100),
            (false, count) => Constraint::Length(height(count)),
        };
        let layout = if is_wide {
            Layout::horizontal
        } else {
            Layout::vertical
        };
        let [one, other] = tables.layout(&layout([first, Constraint::Fill(1)]));
        workers_table(workers).render(one, buffer);
        commits_table(commits).render(other, buffer);
    }
}

impl Screen<'_> {
    fn header(&self, area: Rect, buffer: &mut Buffer) {
        let status = &self.top.status;
        let [title, bar, step] = area.layout(&Layout::vertical([Constraint::Length(1); 3]));
        let colour = match status.state {
            State::Running | State::Finished => Color::Green,
            _ => Color::Yellow,
        };
        let notes = [
            status.stop_reason.map(|reason| format!("({reason})")),
            status
                .time_left_s
                .filter(|left| *left > 0.0)
                .map(|left| format!("{} left", duration(left))),
            status
                .last_commit_age_s
                .map(|age| format!("committed {} ago", duration(age))),
            Some(self.root.display().to_string()),
            status
                .holder
                .as_ref()
                .map(|holder| format!("pid {} on {}", holder.pid, holder.host)),
        ];
        let notes = notes
            .into_iter()
            .flatten()
            .map(|note| Span::raw(format!("  {}", escaped(note))));
        Line::from_iter(
            [status.state.to_string().fg(colour).bold()]
                .into_iter()
                .chain(notes),
        )
        .render(title, buffer);

        let steps = status.steps.unwrap_or(0).max(status.cursor);
        LineGauge::default()
            .ratio(status.cursor as f64 / steps.max(1) as f64)
            .label(format!("{} of {steps} steps", status.cursor))
            .filled_symbol("━")
            .filled_style(colour)
            .unfilled_style(Color::DarkGray)
            .render(bar, buffer);
        let seen = status.last_seen.as_ref().map(|seen| match status.state {
            State::Running => seen.to_string(),
            _ => format!("last seen: {seen}"),
        });
        escaped(seen.unwrap_or_default()).render(step, buffer);
    }
}

/// Each column is as wide as its widest cell, and the last ones give way first.
fn table(title: String, header: Vec<String>, rows: Vec<(Vec<String>, Style)>) -> impl Widget {
    struct Fitted(String, Vec<(Vec<String>, Style)>);
    impl Widget for Fitted {
        fn render(self, area: Rect, buffer: &mut Buffer) {
            let Self(title, rows) = self;
            let widest = |column: usize| {
                rows.iter()
                    .map(|(row, _)| Span::raw(&row[column]).width())
                    .max()
            };
            let mut room = usize::from(area.width);
            let fits = |width: usize| {
                room = room.checked_sub(width + 2)?;
                Some(width as u16)
            };
            let columns = 0..rows.first().map_or(0, |(header, _)| header.len());
            let widths: Vec<_> = columns.filter_map(widest).map_while(fits).collect();
            let rows = rows
                .into_iter()
                .map(|(cells, style)| Row::new(cells.into_iter().take(widths.len())).style(style));
            let block = Block::bordered()
                .title(title)
                .border_style(Color::DarkGray)
                .title_style(Color::Reset);
            Widget::render(
                Table::new(rows, widths.clone())
                    .column_spacing(2)
                    .block(block),
                area,
                buffer,
            );
        }
    }
    Fitted(
        title,
        [(header, Style::new().bold())]
            .into_iter()
            .chain(rows)
            .collect(),
    )
}

fn known(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| escaped(value.to_string()))
}

fn workers_table(workers: &[Report]) -> impl Widget {
    let mut workers: Vec<_> = workers.iter().collect();
    // Those in trouble must not be the ones that are cut off.
    workers.sort_by_key(|worker| !matches!(worker.health, Health::Stalled | Health::Dead));
    let describe = |worker: &&Report| {
        let style = match worker.health {
            Health::Stalled | Health::Dead => Style::new().red(),
            Health::Slow => Style::new().yellow(),
            Health::Idle => Style::new().dim(),
            Health::Working => Style::new(),
        };
        let time = |seconds: Option<f64>| known(seconds.map(duration));
        let cells = row![
            known(worker.pid),
            worker.health,
            known(worker.job),
            known(worker.phase.as_ref()),
            time(worker.job_s),
            time(worker.quiet_s),
            known(worker.progress)
        ];
        (cells, style)
    };
    let header = row!["pid", "state", "job", "phase", "job took", "quiet", "ticks"];
    table(
        format!(" workers: {} ", workers.len()),
        header,
        workers.iter().map(describe).collect(),
    )
}

fn commits_table(commits: &[LoggedEvent]) -> impl Widget {
    let describe = |commit: &LoggedEvent| {
        let time = |key| known(commit.number(key).map(duration));
        let written = known(
            commit
                .number("bytes_written")
                .map(|bytes| size(bytes as u64)),
        );
        let took = known(commit.step_seconds().pop().map(duration));
        (
            row![
                commit.cursor,
                took,
                written,
                time("blocked_s"),
                time("durable_s")
            ],
            Style::new(),
        )
    };
    let header = row!["cursor", "step took", "written", "blocked", "durable"];
    table(
        " commits ".into(),
        header,
        commits.iter().map(describe).collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::{GpuReading, Reading};

    #[test]
    fn every_size_of_terminal_is_drawn_and_a_large_one_has_it_all() {
        let folder = tempfile::tempdir().unwrap();
        drop(crate::Checkpoint::open(crate::Config::new(folder.path())).unwrap());
        let mut top = crate::operate::top(folder.path()).unwrap();
        let board = crate::workers::Board::create(1).unwrap();
        board
            .register()
            .set_phase(board.phase("a\x1b[2Jb").unwrap());
        top.workers = board.peek();
        let gpu = GpuReading {
            total_memory: Some(80 << 30),
            total_memory_used: Some(40 << 30),
            memory: Some(30 << 30),
            total_load: Some(0.5),
            ..GpuReading::default()
        };
        let reading = |n: u64| Reading {
            time_ms: n * 500,
            machine_memory: Some(8 << 30),
            machine_memory_used: Some(6 << 30),
            memory: Some(n << 24),
            machine_cores: Some(4),
            machine_cores_busy: Some(3.0),
            gpus: Some(vec![gpu.clone(); 2]),
            ..Reading::default()
        };
        top.readings = (0..=128).map(reading).collect();
        let number = |(step, value): (usize, f64)| crate::operate::LoggedNumber {
            step,
            step_name: format!("layer\x1b{step}"),
            rank: None,
            name: ["loss", "error", "gain"][step % 3].into(),
            value,
        };
        let values = [f64::MAX, 0.0, f64::NAN, f64::MIN, 0.0, -2.0, 1.0, 0.0];
        let numbers = Vec::from_iter(values.into_iter().enumerate().map(number));
        top.numbers = crate::operate::Series::all(&numbers);
        let draw = |width, height| {
            let mut page = Buffer::empty(Rect::new(0, 0, width, height));
            Screen {
                root: folder.path(),
                top: &top,
                footer: "quit".into(),
            }
            .render(page.area, &mut page);
            String::from_iter(page.content.iter().map(|cell| cell.symbol()))
        };
        for width in [0, 1, 2, 7, 40, 80, 109, 110, 130] {
            (0..26).for_each(|height| {
                assert_eq!(
                    draw(width, height).chars().count(),
                    usize::from(width * height)
                )
            });
        }
        let parts = [
            "memory: ours 2.0 GiB, all 6.0 GiB of 8.0 GiB",
            "cores: ours ?, all 3.0 of 4.0",
            "ours 60.0 GiB, all 80.0 GiB of 160.0 GiB",
            "GPU load: ours ?, all 50%",
            "a\\u{1b}[2Jb",
            "gain: NaN at layer\\u{1b}2 (step 2), median -2",
        ];
        crate::test_support::assert_says(draw(160, 48), &parts);
    }
}
