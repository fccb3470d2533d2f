//! Writing a tracked model as a Hugging Face folder.
//!
//! The root has only what the steps saved (`tracked`), by *paths* in the tracked module. The *base*
//! is the folder that the model was loaded from, and has every tensor under a *key*. `matching`
//! finds the key of each path, and checks by `origin` that this base is the run's. The export is
//! the base with the saved tensors in place of its own (`shards`).

mod base;
mod config;
mod matching;
mod origin;
mod problems;
mod shards;
mod tracked;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::base::{Base, CONFIG, INDEX, is_weights};
use self::problems::Problems;
use self::tracked::Tracked;
use super::destination::{Destination, Staged, publish, seal, temp_in};
use super::report::Export;
use crate::error::IoContext;
use crate::store::History;
use crate::{Error, Result, Snapshot, paths};

/// An export that has passed its checks, and of which nothing is written yet.
pub(super) struct Model {
    base: Base,
    tracked: Tracked,
    matched: matching::Matched,
}

impl Model {
    /// The model after the first `report.finished` steps.
    pub(super) fn check(
        history: &History,
        snapshot: &Snapshot,
        base: &Path,
        report: &mut Export,
    ) -> Result<Self> {
        let mut problems = Problems::default();
        let tracked = Tracked::read(history, snapshot, report.finished, &mut problems)?;
        let base = Base::open(base)?;
        let matched = matching::check(&tracked, &base, &mut problems)?;
        report.caveats = problems.into_caveats()?;
        Ok(Self {
            base,
            tracked,
            matched,
        })
    }

    /// Writes the files under temporary names. The index is the last.
    pub(super) fn write(
        self,
        destination: &Destination,
        out: &Path,
        report: &mut Export,
    ) -> Result<Vec<Staged>> {
        let Self {
            base,
            tracked,
            matched,
        } = self;
        if fs::canonicalize(out).ok() == Some(paths::resolve(&base.folder)) {
            let out = out.display();
            return Err(Error::invalid(format!(
                "{out} is the base itself; export somewhere else"
            )));
        }
        let (copied, left_out) = base.other_files()?;
        let shards = shards::names(&base);
        let names = (shards.iter().map(PathBuf::from))
            .chain(copied.iter().cloned())
            .chain([CONFIG, INDEX].map(PathBuf::from));
        destination.reserve(out, names.map(|name| out.join(name)).collect(), report)?;
        let mut others = report.other_files.iter().map(Path::new);
        if let Some(file) = others.find(|file| file.parent() == Some(out) && is_weights(file)) {
            return Err(Error::invalid(format!(
                "{} could be loaded in place of the exported weights; remove it, or export to an \
                 empty folder",
                file.display()
            )));
        }

        report.left_out = left_out;
        let (mut files, index) = shards::write(&base, tracked, &matched, out, report)?;
        for name in copied {
            let (from, mut file) = (base.folder.join(&name), temp_in(out)?);
            let copy = |mut source| io::copy(&mut source, file.as_file_mut());
            report.bytes += File::open(&from).and_then(copy).at("copy", &from)?;
            files.push(seal(file, out.join(name))?);
        }
        let config = base.config.with_dtype(matched.dtype)?;
        for (name, text) in [(CONFIG, config), (INDEX, index)] {
            let (path, mut file) = (out.join(name), temp_in(out)?);
            file.write_all(text.as_bytes()).at("write", &path)?;
            report.bytes += text.len() as u64;
            files.push(seal(file, path)?);
        }
        Ok(files)
    }
}

/// Puts the files of [`Model::write`] in place. No loader finds weights without the index, so an
/// old one goes first and the new one comes last: a kill never leaves a mix that loads.
pub(super) fn publish_index_last(mut files: Vec<Staged>, overwrite: bool) -> Result<()> {
    let index = files.pop();
    if let Some((_, path)) = index.as_ref().filter(|_| overwrite) {
        super::destination::remove_durably(path)?;
    }
    publish(files, overwrite)?;
    publish(index.into_iter().collect(), overwrite)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn export_that_ends_among_its_renames_leaves_no_index() {
        let out = tempfile::tempdir().unwrap();
        let [first, blocked, index] = ["first", "blocked", INDEX].map(|name| out.path().join(name));
        fs::write(&index, "of an earlier export").unwrap();
        fs::create_dir(&blocked).unwrap();
        let stage = |path: &PathBuf| seal(temp_in(out.path()).unwrap(), path.clone()).unwrap();
        publish_index_last([&first, &blocked, &index].map(stage).into(), true).unwrap_err();
        assert!(first.exists() && !index.exists());
    }
}
