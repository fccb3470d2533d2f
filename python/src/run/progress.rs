//! A bar on standard error. It draws nothing unless that is a terminal.

use indicatif::{ProgressDrawTarget, ProgressFinish, ProgressStyle};
use pyo3::prelude::*;

const TEMPLATE: &str = "{wide_bar} {pos}/{len} [{elapsed}, {eta} left] {msg}";

#[pyclass(frozen, module = "stepkeep._native")]
pub(crate) struct ProgressBar(indicatif::ProgressBar);

#[pymethods]
impl ProgressBar {
    #[new]
    fn new(cursor: u64, steps: u64) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE);
        let bar =
            indicatif::ProgressBar::with_draw_target(Some(steps), ProgressDrawTarget::stderr())
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
                .with_finish(ProgressFinish::Abandon)
                .with_position(cursor);
        // The resumed steps took no time, and must not count towards the rate.
        bar.reset_eta();
        Self(bar)
    }

    fn show(&self, cursor: u64, name: &str) {
        self.0.set_position(cursor);
        self.0.set_message(name.escape_debug().to_string());
    }

    fn close(&self) {
        self.0.abandon();
    }
}
