//! Copying a root's artifacts out of it.

mod destination;
mod merge;
mod report;

use std::path::Path;

use self::destination::{Destination, publish};
pub use self::report::Export;
use super::{read_steadily, root_at};
use crate::checkpoint::load_without_state;
use crate::error::IoContext;
use crate::paths::UserPath;
use crate::{Error, Result};

/// How to [`export`]. By default: a finished run, to a folder, replacing nothing.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ExportOptions {
    safetensors: bool,
    partial: bool,
    overwrite: bool,
}

impl ExportOptions {
    /// Merges all tensor artifacts into one safetensors file, with keys `<artifact>.<key>`.
    pub fn safetensors(mut self, merge: bool) -> Self {
        self.safetensors = merge;
        self
    }

    /// Accepts a run that has steps left.
    pub fn partial(mut self, accept: bool) -> Self {
        self.partial = accept;
        self
    }

    /// Replaces files that exist.
    pub fn overwrite(mut self, replace: bool) -> Self {
        self.overwrite = replace;
        self
    }
}

/// Verifies the newest whole generation, and streams its artifacts to `out`. No file appears
/// until all are written and synced.
///
/// # Errors
///
/// [`Error::Invalid`] if the options do not allow a run with steps left or a file that exists, or
/// the artifacts cannot be merged. [`Error::Corrupt`] if no generation is whole, and
/// [those of any root](crate::operate#errors).
pub fn export(
    root: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &ExportOptions,
) -> Result<Export> {
    let (path, given) = (root.as_ref(), UserPath::file(out.as_ref()));
    let root = root_at(path)?;
    // The report names files as the caller does, unless that was with a `~`.
    let (merged, out) = (given.check()?, out.as_ref());
    let is_literal = std::path::absolute(out).at("find", out)? == merged;
    let out = if is_literal { out } else { merged };
    let (report, files, _lock) = read_steadily(&root, |history| {
        let snapshot = load_without_state(&root)?;
        let (cursor, steps) = (snapshot.cursor(), snapshot.plan().len());
        let newer = history
            .cursors()
            .into_iter()
            .rev()
            .map(|listed| listed as usize);
        let damaged: Vec<_> = newer.filter(|listed| *listed > cursor).collect();
        if let (Some(newest), false) = (damaged.first(), options.partial) {
            return Err(Error::invalid(format!(
                "the generation after {newest} steps is damaged, and the newest whole one has only \
                 {cursor} of {steps}; `stepkeep verify` names the files to restore"
            )));
        }
        if !snapshot.is_finished() && !options.partial {
            return Err(Error::invalid(format!(
                "{} has only {cursor} of {steps} steps; ask for a partial export (--partial) to get those",
                path.display()
            )));
        }
        let mut report = Export {
            cursor,
            damaged,
            ..Export::default()
        };
        let destination = Destination {
            root: &root.path,
            overwrite: options.overwrite,
        };
        let folder = merged
            .parent()
            .filter(|_| options.safetensors)
            .unwrap_or(out);
        let lock = destination.open_folder(folder)?;
        let files = match options.safetensors {
            true => vec![destination.merge(snapshot.artifacts(), folder, merged, &mut report)?],
            false => destination.copy(snapshot.artifacts(), out, &mut report)?,
        };
        Ok((report, files, lock))
    })?;
    publish(files, options.overwrite)?;
    Ok(report)
}
