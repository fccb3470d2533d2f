//! Taking a run's results out of its root: the artifacts, or a tracked model.

mod destination;
mod input;
mod merge;
mod model;
mod report;

use std::path::{Path, PathBuf};

use self::destination::{Destination, publish};
use self::model::Model;
pub use self::report::Export;
use super::{read_steadily, root_at};
use crate::checkpoint::{job, load_without_state};
use crate::error::IoContext;
use crate::paths::UserPath;
use crate::{Error, Result, events};

/// How to [`export`]. By default: a finished run, to a folder, replacing nothing.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ExportOptions {
    safetensors: bool,
    partial: bool,
    overwrite: bool,
    base: Option<PathBuf>,
}

impl ExportOptions {
    /// Merges all tensor artifacts into one safetensors file, with keys `<artifact>.<key>`.
    pub fn safetensors(mut self, merge: bool) -> Self {
        self.safetensors = merge;
        self
    }

    /// Writes the model of a run that Python's `track` or `track_changes` saved, as a Hugging Face
    /// folder. All that the steps left alone comes from `folder`, which the model was loaded from.
    pub fn base(mut self, folder: impl Into<PathBuf>) -> Self {
        self.base = Some(folder.into());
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
/// the artifacts cannot be merged; with a base, also if it is another model than the run began
/// with, or a folder cannot express what the steps did.
/// [`Error::Corrupt`] if no generation is whole, and
/// [those of any root](crate::operate#errors).
pub fn export(
    root: impl AsRef<Path>,
    out: impl AsRef<Path>,
    options: &ExportOptions,
) -> Result<Export> {
    let (path, given) = (root.as_ref(), UserPath::file(out.as_ref()));
    let root = root_at(path)?;
    let base = options.base.as_deref().map(UserPath::file);
    let base = base.as_ref().map(UserPath::check).transpose()?;
    if base.is_some() && options.safetensors {
        return Err(Error::invalid(
            "an export with a base is a folder, and cannot be merged into one file; leave out \
             --safetensors or --base",
        ));
    }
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
                "the checkpoint after {newest} steps is damaged, and the newest intact one has \
                 only {cursor} of {steps}; `stepkeep verify` names the files to restore"
            )));
        }
        let (_, notes) = job::read_at(history, cursor as u64)?;
        let finished = notes.finished(cursor as u64) as usize;
        if finished < steps && !options.partial {
            return Err(Error::invalid(format!(
                "{} has only {finished} of {steps} steps; ask for a partial export (--partial) to get those",
                path.display()
            )));
        }
        let mut report = Export {
            cursor,
            finished,
            damaged,
            ..Export::default()
        };
        let model = base.map(|base| Model::check(history, &snapshot, base, &mut report));
        let model = model.transpose()?;
        let destination = Destination {
            root: &root.path,
            overwrite: options.overwrite,
        };
        let folder = merged
            .parent()
            .filter(|_| options.safetensors)
            .unwrap_or(out);
        let lock = destination.open_folder(folder)?;
        let files = match model {
            Some(model) => model.write(&destination, out, &mut report)?,
            None if options.safetensors => {
                vec![destination.merge(snapshot.artifacts(), folder, merged, &mut report)?]
            }
            None => destination.copy(snapshot.artifacts(), out, &mut report)?,
        };
        Ok((report, files, lock))
    })?;
    match base {
        Some(_) => model::publish_index_last(files, options.overwrite)?,
        None => publish(files, options.overwrite)?,
    }
    report
        .caveats
        .iter()
        .for_each(|caveat| events::warn(caveat));
    Ok(report)
}
