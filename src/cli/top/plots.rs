//! The logged numbers, with a bar for each step.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Widget};

use super::graphs::EIGHTHS;
use crate::cli::output::{escaped, summary};
use crate::operate::Series;

/// The fewest and the most rows of a plot, with its title.
const ROWS: (u16, u16) = (2, 7);
const WIDEST_BAR: usize = 4;

fn columns(series: &[Series], width: u16) -> usize {
    if width >= 130 && series.len() > 2 {
        2
    } else {
        1
    }
}

/// The height that the plots can use.
pub(super) fn height(series: &[Series], width: u16) -> u16 {
    match series.len().div_ceil(columns(series, width)) {
        0 => 0,
        rows => rows.min(100) as u16 * ROWS.1 + 2,
    }
}

/// As many as there is room for.
pub(super) fn render(series: &[Series], area: Rect, buffer: &mut Buffer) {
    let (block, columns) = (Block::bordered(), columns(series, area.width));
    let inner = block.inner(area);
    let shown = &series[..series
        .len()
        .min(usize::from(inner.height / ROWS.0) * columns)];
    let title = match shown.len() == series.len() {
        true => " logged numbers ".into(),
        false => format!(
            " logged numbers: {} of {} names ",
            shown.len(),
            series.len()
        ),
    };
    let block = block
        .border_style(Color::DarkGray)
        .title_style(Color::Reset);
    block.title(title).render(area, buffer);
    let rows = Layout::vertical(shown.chunks(columns).map(|_| Constraint::Fill(1))).split(inner);
    for (series, row) in shown.chunks(columns).zip(rows.iter()) {
        let cells = Layout::horizontal(vec![Constraint::Fill(1); columns]).spacing(2);
        (series.iter().zip(cells.split(*row).iter()))
            .for_each(|(one, cell)| plot(one, *cell, buffer));
    }
}

fn plot(series: &Series, area: Rect, buffer: &mut Buffer) {
    let [title, bars] = area.layout(&Layout::vertical([
        Constraint::Length(1),
        Constraint::Fill(1),
    ]));
    let name = format!("{}: ", escaped(&series.name)).bold();
    Line::from(vec![name, escaped(summary(series)).into()]).render(title, buffer);

    let (points, oddest) = (series.thinned(bars.width.into()), series.thinned(1));
    let finite = || {
        points
            .iter()
            .map(|point| point.value)
            .filter(|value| value.is_finite())
    };
    let (low, high) = (finite().fold(0.0, f64::min), finite().fold(0.0, f64::max));
    let pitch = (usize::from(bars.width) / points.len().max(1)).clamp(1, WIDEST_BAR);
    for (point, left) in points
        .iter()
        .zip((bars.left()..bars.right()).step_by(pitch))
    {
        // In halves, so that no range overflows. Even the lowest shows that its step has a number.
        let part = (point.value / 2.0 - low / 2.0) / (high / 2.0 - low / 2.0);
        let eighths = ((part * f64::from(bars.height) * 8.0).round() as usize).max(1);
        let is_oddest = oddest.iter().any(|odd| odd.step == point.step);
        for (below, y) in (0..).step_by(8).zip((bars.top()..bars.bottom()).rev()) {
            let bar = EIGHTHS[eighths.saturating_sub(below).min(8)];
            let (symbol, colour) = match point.value.is_finite() {
                false => ('!', Color::Red),
                true if is_oddest => (bar, Color::Yellow),
                true => (bar, Color::Cyan),
            };
            for x in left..left + (pitch as u16 - 1).max(1) {
                buffer[(x, y)].set_char(symbol).set_fg(colour);
            }
        }
    }
}
