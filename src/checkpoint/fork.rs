//! Working out a fork's first generation from the retained ones of its parent.
//!
//! A generation holds the artifacts of all earlier steps, so a fork can begin at any cursor that
//! lies in none of its [gaps](crate::store::gaps). It has the state only at a retained cursor.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use super::identity::job::{self, Notes};
use super::identity::provenance::Lineage;
use super::step_log;
use crate::looper::Plan;
use crate::paths::quoted;
use crate::state::{Map, Value, codec};
use crate::store::gaps::{self, Cause, Gap};
use crate::store::{
    Entry, Format, History, Manifest, Parts, Seed, SeedState, Table, object_name, read_whole,
    split_damage,
};
use crate::{Damage, Error, Result, events};

/// Where the Python package notes, in a state, what holds for the whole job: the model that it began
/// with. A fork keeps this when it gives the state up.
const PACKAGE_KEY: &str = "__stepkeep__";
const KEPT_KEYS: [&str; 3] = ["tracked", "origin", "changes_only"];

/// The generations of a root that can be forked, oldest first.
pub(crate) struct Parent<'a> {
    history: &'a History,
    sources: Vec<Source>,
    /// That of the newest.
    pub(crate) plan: Plan,
}

struct Source {
    manifest: Manifest,
    notes: Notes,
    /// `None` if it is damaged.
    table: OnceCell<Option<Table>>,
}

impl Source {
    fn finished(&self) -> u64 {
        self.notes.finished(self.manifest.cursor)
    }
}

/// A gap, and the lost artifact if an older generation still has it.
type Filled = (Gap, Option<Entry>);

impl<'a> Parent<'a> {
    /// Takes those of these generations, oldest first, whose manifest and job are whole.
    pub(crate) fn open(history: &'a History, cursors: &[u64]) -> Result<Self> {
        let (mut sources, mut plan, mut damage) = (Vec::new(), None, Vec::new());
        for &cursor in cursors {
            match split_damage(job::read_at(history, cursor))? {
                Ok((job, notes)) => {
                    let (manifest, table) = (history.manifest(cursor)?, OnceCell::new());
                    sources.push(Source {
                        manifest,
                        notes,
                        table,
                    });
                    plan = Some(job.plan);
                }
                Err(found) => damage.extend(found),
            }
        }
        let root = history.root();
        match plan {
            Some(plan) => Ok(Self {
                history,
                sources,
                plan,
            }),
            None if damage.is_empty() => Err(Error::not_found(format!(
                "{} holds no checkpoint yet",
                root.path.display()
            ))),
            None => Err(root.corrupt(damage)),
        }
    }

    /// Whether the state after `at` steps is retained.
    pub(crate) fn has_state(&self, at: usize) -> bool {
        (self.sources.iter()).any(|source| source.manifest.cursor == at as u64)
    }

    /// The generation of a fork after `lineage.at` steps, with their state if `keeps_state`.
    pub(crate) fn seed(&self, lineage: &Lineage, keeps_state: bool) -> Result<Seed> {
        let at = lineage.at as u64;
        let mut obstacle = None;
        for source in &self.sources {
            if source.finished() < at || (keeps_state && source.manifest.cursor != at) {
                continue;
            }
            let mut gaps = self.gaps(source)?;
            gaps.retain(|(gap, _)| gap.contains(at));
            // One that names its artifact says the most.
            gaps.sort_by_key(|(gap, _)| gap.artifact.is_empty());
            match (
                self.table(source)?,
                gaps.iter().find(|(_, old)| old.is_none()),
            ) {
                (Some(table), None) => {
                    let earlier = table.iter().filter(|(_, entry)| entry.step < at);
                    let earlier = earlier.map(|(name, entry)| (name.clone(), *entry));
                    let lost = (gaps.iter())
                        .filter_map(|(gap, old)| Some((Arc::from(&*gap.artifact), (*old)?)));
                    let table = earlier.chain(lost).collect();
                    return self.seed_from(source, table, lineage, keeps_state);
                }
                (Some(_), Some((gap, _))) => _ = obstacle.get_or_insert(describe(gap)),
                (None, _) => _ = obstacle.get_or_insert("its list of artifacts is damaged".into()),
            }
        }
        let finished = self.sources.iter().map(Source::finished).max();
        let unfinished = || format!("only {} are finished", finished.unwrap_or(0));
        Err(Error::not_found(format!(
            "{} cannot be forked after {at} steps: {}; it can be at {}",
            self.history.root().path.display(),
            obstacle.unwrap_or_else(unfinished),
            ranges(&self.cursors()?)
        )))
    }

    fn seed_from(
        &self,
        source: &Source,
        table: Table,
        lineage: &Lineage,
        keeps_state: bool,
    ) -> Result<Seed> {
        let (
            Source {
                manifest, notes, ..
            },
            at,
        ) = (source, lineage.at as u64);
        let mut gaps = manifest.gaps();
        if (gaps.iter()).any(|gap| gap.cause == Cause::Unrecorded && gap.contains(at)) {
            events::warn(
                "stepkeep 0.1.0 ran these steps, and did not note which artifacts later steps \
                 replaced or removed. If your job replaces or removes artifacts, check with \
                 `stepkeep show` that the fork has all that it needs",
            );
        }
        gaps.retain(|gap| gap.cause == Cause::Unrecorded || gap.last < at);
        (gaps.iter_mut()).for_each(|gap| gap.last = gap.last.min(at - 1));

        // The job is the one that the parent has now, whichever generations it happens to retain.
        let newest = self.sources.last().unwrap_or(source);
        let mut spans = newest.notes.spans(newest.manifest.cursor);
        spans.truncate(spans.partition_point(|span| span.end < lineage.at) + 1);
        for span in &mut spans {
            span.end = span.end.min(lineage.at);
            span.root.get_or_insert_with(|| lineage.parent.clone());
        }
        let notes = Notes {
            steps: newest.notes.steps,
            stop: None,
            changed: Vec::new(),
            earlier: Some(spans),
            fork: Some(lineage.clone()),
            ..notes.clone()
        };
        let (cursor, attempt, state) = match keeps_state {
            true => {
                let parts = self.history.outline(at)?.parts;
                (at, manifest.attempt.clone(), SeedState::Kept(parts))
            }
            // The same on all ranks, even if each machine forks its own.
            false => (0, "fork".into(), self.remnant(manifest)?),
        };
        let log = step_log::read(self.history, manifest.cursor);
        let log = step_log::encode(&unless_damaged(log, "the logged numbers")?, at)?;
        let manifest = Manifest {
            version: Format::FORKS_AND_LOGS,
            cursor,
            attempt,
            job: newest.manifest.job,
            time_ms: self.history.root().host.wall_ms(),
            gaps: Some(gaps::tidy(gaps)),
            notes: serde_json::to_value(notes).map_err(Error::internal)?,
            ..manifest.clone()
        };
        let mut seed = Seed::new(manifest, table, state, log)?;
        seed.is_agreed = source.notes.world_size.is_some();
        Ok(seed)
    }

    /// What is left of a generation's state in a fork that gives it up.
    fn remnant(&self, manifest: &Manifest) -> Result<SeedState> {
        let history = self.history;
        let read = history.outline(manifest.cursor).and_then(|generation| {
            let take = |body: &[u8], blanks| Ok((body.to_vec(), blanks));
            let (body, mut parts) = history.continuation(manifest, Parts::Blank, take)?;
            let lens: Vec<_> = generation.parts.iter().map(|p| p.len as usize).collect();
            let kinds = codec::allocations(&body, &lens).unwrap_or_default();
            for ((part, object), kind) in parts.iter_mut().zip(generation.parts).zip(kinds) {
                if kind.tensor.is_none() {
                    *part = read_whole(history.root(), object)?;
                }
            }
            let file = object_name(manifest.continuation.digest);
            let state = codec::decode(&body, parts);
            (state.map(Some)).map_err(|why| history.root().unreadable(&file, why.into()))
        });
        let mut kept = Map::new();
        let what = "the state's record of a tracked model, by which a run notices another one,";
        if let Some(Value::Map(mut state)) = unless_damaged(read, what)?
            && let Some(Value::Map(mut own)) = state.remove(PACKAGE_KEY)
        {
            let own = KEPT_KEYS.map(|key| Some((key, own.remove(key)?)));
            kept.insert(PACKAGE_KEY, Value::Map(own.into_iter().flatten().collect()));
        }
        let encoded = codec::encode(&Value::Map(kept))?;
        let parts = encoded
            .parts
            .into_iter()
            .filter_map(|part| part.in_memory());
        Ok(SeedState::New {
            body: encoded.body.concat(),
            parts: parts.collect(),
        })
    }

    /// Every cursor at which a fork can be made, in order.
    fn cursors(&self) -> Result<Vec<u64>> {
        let mut works = std::collections::BTreeSet::new();
        for source in &self.sources {
            let mut open = vec![self.table(source)?.is_some(); source.finished() as usize + 1];
            for (gap, _) in self.gaps(source)?.iter().filter(|(_, old)| old.is_none()) {
                let range = open.iter_mut().take((gap.last as usize).saturating_add(1));
                (range.skip(gap.first as usize)).for_each(|is_open| *is_open = false);
            }
            works.extend(
                (1..)
                    .zip(&open[1..])
                    .filter_map(|(at, is)| is.then_some(at)),
            );
        }
        Ok(works.into_iter().collect())
    }

    fn gaps(&self, source: &Source) -> Result<Vec<Filled>> {
        let cursor = source.manifest.cursor;
        let older = &self.sources[..self.sources.partition_point(|s| s.manifest.cursor < cursor)];
        let mut all = Vec::new();
        for gap in source.manifest.gaps() {
            if gap.cause == Cause::Unrecorded {
                let before = older.last().map(|older| self.table(older)).transpose()?;
                let [table, before] = [self.table(source)?, before.flatten()];
                let none = Table::new_sync();
                let found = gaps::infer(table.unwrap_or(&none), before.unwrap_or(&none), cursor);
                let clip = |found: Gap| Gap {
                    last: found.last.min(gap.last),
                    ..found
                };
                all.extend(found.into_iter().map(|found| (clip(found), None)));
                continue;
            }
            let keeper = older.iter().find(|older| gap.contains(older.finished()));
            let keeper = keeper.filter(|_| gap.cause == Cause::Replaced);
            let table = keeper.map(|keeper| self.table(keeper)).transpose()?;
            let old = table.flatten().and_then(|table| table.get(&*gap.artifact));
            let old = old.filter(|old| old.step.saturating_add(1) == gap.first);
            all.push((gap, old.copied()));
        }
        Ok(all)
    }

    fn table<'s>(&self, source: &'s Source) -> Result<Option<&'s Table>> {
        if source.table.get().is_none() {
            let table = split_damage(self.history.table(&source.manifest))?;
            source.table.get_or_init(|| table.ok());
        }
        Ok(source.table.get().and_then(Option::as_ref))
    }
}

/// The advice for a root in which this damage spoils every generation, if a fork can save steps.
/// `folder` is the root, or its group's folder.
pub(crate) fn rescue(history: &History, folder: &Path, damage: &[Damage]) -> Option<String> {
    let parent = Parent::open(history, &history.cursors()).ok()?;
    let steps = damage.iter().flat_map(Damage::artifacts);
    let first_lost = steps.map(|(_, step)| step as u64).min();
    let cursors = parent.cursors().ok()?.into_iter();
    let at = (cursors.filter(|at| first_lost.is_none_or(|lost| *at <= lost))).max()?;
    let logs = parent.sources.iter().flat_map(|s| &s.manifest.log);
    let logs: Vec<_> = logs.map(|object| object_name(object.digest)).collect();
    let is_state = |d: &Damage| d.artifacts.is_empty() && !logs.contains(&d.file);
    let replay = match parent.has_state(at as usize) && damage.iter().any(is_state) {
        true => " --replay",
        false => "",
    };
    let mut new = folder.as_os_str().to_owned();
    new.push("-saved");
    Some(format!(
        "to save the first {at} steps, run the job in a fork: stepkeep fork {} {} --at {at}{replay}",
        quoted(folder),
        quoted(new.as_ref())
    ))
}

fn unless_damaged<T: Default>(read: Result<T>, what: &str) -> Result<T> {
    Ok(split_damage(read)?.unwrap_or_else(|damage| {
        let damage = events::list(&damage);
        events::warn(&format!("the fork leaves {what} out: {damage}"));
        T::default()
    }))
}

fn describe(gap: &Gap) -> String {
    let which = match (gap.cause, &*gap.artifact) {
        (Cause::Uncommitted | Cause::Unrecorded, _) => {
            return "no commit was made there, and it is not known which artifacts were finished \
                    by then"
                .into();
        }
        (_, "") => "an artifact".into(),
        (Cause::Replaced, name) => format!("the artifact {name:?}"),
        (Cause::Changed, name) => format!("artifacts such as {name:?}"),
    };
    let meaning = match gap.artifact.strip_prefix(PACKAGE_KEY) {
        Some(_) => ", which has what a step changed in the tracked model",
        None => "",
    };
    format!("a later step replaced or removed {which}{meaning}, and the old bytes are gone")
}

/// Rising cursors, as in `1 to 4, 9`.
fn ranges(cursors: &[u64]) -> String {
    let range = |run: &[u64]| match run {
        [first, .., last] => Some(format!("{first} to {last}")),
        _ => run.first().map(u64::to_string),
    };
    let ranges: Vec<_> = (cursors.chunk_by(|a, b| a + 1 == *b).filter_map(range)).collect();
    match ranges.is_empty() {
        true => "no cursor".into(),
        false => ranges.join(", "),
    }
}
