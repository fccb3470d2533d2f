//! `stepkeep.fork`

use std::path::PathBuf;

use pyo3::prelude::*;
use stepkeep::operate::{self, ForkOptions, ForkPoint};

use crate::runtime::blocking::interruptible;

#[derive(FromPyObject)]
pub(crate) enum Point {
    Cursor(usize),
    /// A step's name, and whether that step is kept.
    Step(String, bool),
}

/// Returns the fork's cursor, and whether it has to be replayed.
#[pyfunction]
pub(crate) fn fork(
    py: Python,
    root: PathBuf,
    new: PathBuf,
    point: Point,
    allow_changes: Vec<String>,
    replay: bool,
) -> PyResult<(usize, bool)> {
    let point = match point {
        Point::Cursor(cursor) => ForkPoint::Cursor(cursor),
        Point::Step(name, true) => ForkPoint::After(name),
        Point::Step(name, false) => ForkPoint::Before(name),
    };
    let options = ForkOptions::default()
        .allow_changes(allow_changes)
        .replay(replay);
    let fork = interruptible(py, move || operate::fork(root, new, &point, &options))?;
    Ok((fork.cursor, fork.replay))
}
