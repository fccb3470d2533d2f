//! Usage over time, with our share inside the machine's total.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Widget};

use crate::cli::output::duration;
use crate::usage::{GpuReading, Reading, size};

const OURS: Color = Color::Cyan;
const OTHERS: Color = Color::DarkGray;
pub(super) const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The spans that a graph can show, in milliseconds. It takes the first that holds its readings.
const SPANS: [u64; 4] = [30_000, 60_000, 120_000, 300_000];

/// Our share, all that is in use, and the most that there can be.
type Levels = [Option<f64>; 3];

pub(super) struct Graph {
    name: &'static str,
    unit: fn(f64) -> String,
    points: Vec<(u64, Levels)>,
}

/// The graphs of which anything is known.
pub(super) fn of(readings: &[Reading]) -> Vec<Graph> {
    fn bytes(values: [Option<u64>; 3]) -> Levels {
        values.map(|bytes| bytes.map(|bytes| bytes as f64))
    }
    fn memory(r: &Reading) -> Levels {
        // Under a limit, the machine's total is not what runs out.
        let used = r
            .memory_limit
            .zip(r.memory_available)
            .map(|(limit, room)| limit.saturating_sub(room));
        bytes([
            r.memory,
            used.or(r.machine_memory_used),
            r.memory_limit.or(r.machine_memory),
        ])
    }
    /// Over the GPUs that answer: one under MIG gives no load, and one out of reach nothing.
    fn over_gpus(r: &Reading, each: fn(&GpuReading) -> Levels) -> Levels {
        let values = |level: usize| r.gpus.iter().flatten().map(move |gpu| each(gpu)[level]);
        let [ours, all, most] = [0, 1, 2].map(|level| values(level).flatten().reduce(|a, b| a + b));
        // If we use none of those, our work may be on one that does not say.
        let is_known = |sum: &f64| *sum > 0.0 || values(0).all(|value| value.is_some());
        [ours.filter(is_known), all, most]
    }
    fn gpu_load(r: &Reading) -> Levels {
        let sums = over_gpus(r, |gpu| match gpu.total_load {
            Some(all) => [gpu.load, Some(all), Some(1.0)],
            None => [None; 3],
        });
        sums.map(|sum| Some(100.0 * sum? / sums[2]?))
    }
    let graph = |name, unit: fn(f64) -> String, levels: fn(&Reading) -> Levels| {
        let points: Vec<_> = readings.iter().map(|r| (r.time_ms, levels(r))).collect();
        let is_known = points
            .iter()
            .any(|(_, [ours, all, _])| ours.or(*all).is_some());
        is_known.then_some(Graph { name, unit, points })
    };
    let in_bytes = |bytes| size(bytes as u64);
    let graphs = [
        graph("memory", in_bytes, memory),
        graph(
            "cores",
            |cores| format!("{cores:.1}"),
            |r| {
                [
                    r.cores_busy,
                    r.machine_cores_busy,
                    r.machine_cores.map(f64::from),
                ]
            },
        ),
        graph("GPU memory", in_bytes, |r| {
            over_gpus(r, |g| {
                bytes([g.memory, g.total_memory_used, g.total_memory])
            })
        }),
        graph("GPU load", |percent| format!("{percent:.0}%"), gpu_load),
    ];
    graphs.into_iter().flatten().collect()
}

/// In two columns if there is room, and as one line each if there is none for a graph.
pub(super) fn render(graphs: &[Graph], area: Rect, buffer: &mut Buffer) {
    let columns = if area.width >= 100 { 2 } else { 1 };
    let rows = Layout::vertical(graphs.chunks(columns).map(|_| Constraint::Fill(1))).split(area);
    if rows.iter().any(|row| row.height < 3) {
        return graphs
            .iter()
            .zip(area.rows())
            .for_each(|(graph, row)| graph.title().render(row, buffer));
    }
    for (graphs, row) in graphs.chunks(columns).zip(rows.iter()) {
        let cells = Layout::horizontal(graphs.iter().map(|_| Constraint::Fill(1))).split(*row);
        (graphs.iter().zip(cells.iter())).for_each(|(graph, cell)| graph.render(*cell, buffer));
    }
}

impl Graph {
    fn title(&self) -> Line<'static> {
        let levels = self.points.last().map_or([None; 3], |(_, levels)| *levels);
        let [ours, all, most] = levels.map(|level| level.map_or("?".into(), self.unit));
        Line::from(vec![
            format!(" {}: ", self.name).bold(),
            format!("ours {ours}").fg(OURS),
            format!(", all {all} of {most} ").into(),
        ])
    }

    fn render(&self, area: Rect, buffer: &mut Buffer) {
        let Some(((first, _), (last, [.., most]))) = self.points.first().zip(self.points.last())
        else {
            return;
        };
        let span = SPANS
            .into_iter()
            .find(|span| last.saturating_sub(*first) <= *span)
            .unwrap_or(SPANS[3]);
        let block = Block::bordered()
            .border_style(OTHERS)
            .title_style(Color::Reset)
            .title(self.title());
        let block = block.title_bottom(
            format!(" {} ", duration(span as f64 / 1000.0))
                .replace(" 0 s", "")
                .dim(),
        );
        let plot = block.inner(area);
        block.render(area, buffer);

        // Columns are fixed on the clock, so that the picture moves and does not flicker.
        let width = span / u64::from(plot.width).max(1) + 1;
        let eighths = |level: Option<f64>| {
            let part = level
                .zip(*most)
                .map_or(0.0, |(level, most)| (level / most).min(1.0));
            (part * f64::from(plot.height) * 8.0).ceil() as usize
        };
        for (age, x) in (0..).zip((plot.left()..plot.right()).rev()) {
            let column = (last / width).checked_sub(age);
            let Some((_, [ours, all, _])) = self
                .points
                .iter()
                .rfind(|(time, _)| Some(time / width) <= column)
            else {
                break;
            };
            for (below, y) in (0..).step_by(8).zip((plot.top()..plot.bottom()).rev()) {
                let [ours, all] =
                    [*ours, *all].map(|level| eighths(level).saturating_sub(below).min(8));
                let cell = &mut buffer[(x, y)];
                match (ours, all) {
                    (0, _) => cell.set_char(EIGHTHS[all]).set_fg(OTHERS),
                    (_, 8) => cell.set_char(EIGHTHS[ours]).set_fg(OURS).set_bg(OTHERS),
                    _ => cell.set_char(EIGHTHS[ours]).set_fg(OURS),
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn titles(gpus: &[GpuReading]) -> Vec<String> {
        let reading = Reading {
            gpus: Some(gpus.into()),
            ..Reading::default()
        };
        let title = |graph: &Graph| graph.title().to_string().trim().to_owned();
        of(&[reading]).iter().map(title).collect()
    }

    #[test]
    fn gpu_that_does_not_answer_is_left_out_of_the_sums() {
        let plain = |load| GpuReading {
            load: Some(load),
            total_load: Some(0.75),
            ..GpuReading::default()
        };
        let under_mig = GpuReading {
            load: Some(0.0),
            ..GpuReading::default()
        };
        assert_eq!(
            titles(&[plain(0.25), under_mig, GpuReading::default()]),
            ["GPU load: ours 25%, all 75% of 100%"]
        );
        assert_eq!(
            titles(&[plain(0.0), GpuReading::default()]),
            ["GPU load: ours ?, all 75% of 100%"]
        );
    }
}
