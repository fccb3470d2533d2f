//! Making a new root that goes on from any finished step of another.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{group, read_steadily, root_at};
use crate::checkpoint::fork::Parent;
use crate::checkpoint::{Lineage, differences};
use crate::error::IoContext;
use crate::looper::{Plan, Step};
use crate::store::{History, Root, Seed, Staging, rank_name};
use crate::sys::disk::optional;
use crate::{Error, Result, events};

/// Where the plug-ins keep the generators with which a script first drew its calibration rows.
const GENERATORS: &str = "generators";

/// Which steps a fork keeps.
///
/// A name is a step's whole name or, if no step has that, the end of one after a space or a dot.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ForkPoint {
    /// So many.
    Cursor(usize),
    /// The step of this name, and those before it.
    After(String),
    /// Those before the step of this name, which is done again.
    Before(String),
}

/// How to [`fork`].
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ForkOptions {
    allow_changes: Vec<String>,
    replay: bool,
}

impl ForkOptions {
    /// Adds paths of the identity that may differ until the fork has finished a step of its own.
    /// They are given as for [`Config::allow_changes`](crate::Config::allow_changes).
    pub fn allow_changes(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.allow_changes.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Whether to leave the state out even where it is retained, so that the job makes it again.
    pub fn replay(mut self, replay: bool) -> Self {
        self.replay = replay;
        self
    }
}

/// What [`fork`] made.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Fork {
    /// How many finished steps the new root has.
    pub cursor: usize,
    /// The name of the last of them.
    pub last_step: String,
    /// The name of the first step that is left to do, if there is one.
    pub next_step: Option<String>,
    /// Whether it lacks their state, so that the job has to [replay](crate::Config::replay) them.
    pub replay: bool,
    /// The size of the objects that could not be linked. The file system may have cloned them.
    pub bytes_copied: u64,
}

/// Makes the root `new`, with the artifacts that `root` had at `point`. For a group's folder it
/// forks every rank that is there.
///
/// `root` is only read, and may be live. Objects are linked where that works, and are not hashed.
/// `new` appears whole or not at all.
///
/// # Errors
///
/// [`Error::NotFound`] if there is no such finished step, or a later one replaced an artifact whose
/// old bytes are gone. [`Error::Invalid`] if `new` holds anything or lies in `root`,
/// [`Error::Corrupt`] if an object is missing, and [those of any root](crate::operate#errors).
pub fn fork(
    root: impl AsRef<Path>,
    new: impl AsRef<Path>,
    point: &ForkPoint,
    options: &ForkOptions,
) -> Result<Fork> {
    fork_to(
        &root_at(root.as_ref())?,
        &root_at(new.as_ref())?,
        point,
        options,
    )
}

pub(crate) fn fork_to(
    root: &Root,
    new: &Root,
    point: &ForkPoint,
    options: &ForkOptions,
) -> Result<Fork> {
    (options.allow_changes.iter()).try_for_each(|path| differences::check_pattern(path))?;
    refuse_inside(root, new)?;
    let ranks = group::ranks_in_use(root)?;
    let first = ranks.first().map_or(root, |(_, first)| first);
    // Any rank's root changes with the others, so the first tells whether to try again.
    read_steadily(first, |history| {
        let mut cursors = history.cursors();
        let mut members = vec![(PathBuf::new(), root.clone())];
        if !ranks.is_empty() {
            let shared = group::shared(&ranks)?;
            cursors.retain(|cursor| shared.cursors.contains(&(*cursor as usize)));
            if let Some(size) = shared.world_size.filter(|size| *size > ranks.len()) {
                events::warn(&format!(
                    "only {} of the {size} ranks are here; fork the others where they are",
                    ranks.len()
                ));
            }
            let member = |(rank, root): &(_, Root)| (rank_name(*rank).into(), root.clone());
            members = ranks.iter().map(member).collect();
        }
        let parent = Parent::open(history, &cursors)?;
        let at = point.cursor(&parent.plan)?;
        let lineage = Lineage {
            id: root.new_token()?,
            parent: root.path.display().to_string(),
            at,
            allow_changes: options.allow_changes.clone(),
        };
        let keeps_state = parent.has_state(at) && !options.replay;
        let mut seeds = Vec::new();
        for (inside, member) in members {
            let history = History::open_serial(member.clone())?;
            let seed = Parent::open(&history, &cursors)?.seed(&lineage, keeps_state)?;
            seeds.push((inside, member, seed));
        }
        seeds.extend(generators(root)?);

        let (mut staging, mut bytes_copied) = (Staging::begin(new)?, 0);
        for (inside, from, seed) in &seeds {
            bytes_copied += seed.plant(from, &staging.folder(inside)?)?;
        }
        staging.publish()?;
        let name = |position| Some(parent.plan.steps().get::<usize>(position)?.name().into());
        Ok(Fork {
            cursor: at,
            last_step: name(at - 1).unwrap_or_default(),
            next_step: name(at),
            replay: !keeps_state,
            bytes_copied,
        })
    })
}

fn refuse_inside(root: &Root, new: &Root) -> Result<()> {
    let resolve = |above: &Path| {
        let rest = new.path.strip_prefix(above).ok()?;
        Some((root.disk.resolve(above).ok()?, rest.to_owned()))
    };
    let why = match new.path.ancestors().find_map(resolve) {
        Some((above, _)) if above.starts_with(&root.path) => {
            "lies in the root that is forked; give the fork a folder beside it"
        }
        Some((_, rest)) if rest.iter().any(|name| name == "..") => {
            "leads through a folder that does not exist"
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("{} {why}", new.path.display())))
}

/// A copy of each root in which a plug-in keeps generators, with its place and its source.
fn generators(root: &Root) -> Result<Vec<(PathBuf, Root, Seed)>> {
    let folder = root.join(GENERATORS);
    let names = match optional(root.disk.list(&folder)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => None,
        listed => listed.at("list", &folder)?,
    };
    let mut seeds = Vec::new();
    let is_ours = |(name, _): &(OsString, _)| name.as_encoded_bytes().starts_with(b"process-");
    for (name, _) in names.into_iter().flatten().filter(is_ours) {
        let history = History::open(Root::new(&folder.join(&name), root.env())?)?;
        if let Some(cursor) = history.cursors().pop() {
            let seed = Seed::copy_of(history.outline(cursor)?);
            seeds.push((Path::new(GENERATORS).join(name), history.root, seed));
        }
    }
    Ok(seeds)
}

impl ForkPoint {
    fn cursor(&self, plan: &Plan) -> Result<usize> {
        let cursor = match self {
            Self::Cursor(cursor) => *cursor,
            Self::After(name) => position_of(name, plan)? + 1,
            Self::Before(name) => position_of(name, plan)?,
        };
        match cursor {
            0 => Err(Error::invalid(
                "such a fork would keep no step; run the job in a new root instead",
            )),
            cursor => Ok(cursor),
        }
    }
}

fn position_of(name: &str, plan: &Plan) -> Result<usize> {
    let find = |matches: &dyn Fn(&str) -> bool| -> Vec<(usize, &Step)> {
        let steps = plan.steps().iter().enumerate();
        steps.filter(|(_, step)| matches(step.name())).collect()
    };
    let mut found = find(&|whole| whole == name);
    if found.is_empty() {
        let name = name.trim();
        let is_start = |start: &str| start.is_empty() || start.ends_with([' ', '.']);
        found = find(&|whole| whole.strip_suffix(name).is_some_and(is_start));
    }
    let list = |steps: Vec<(usize, &Step)>| {
        let describe = |(before, step): (_, &Step)| format!("{:?} after {before}", step.name());
        events::list(&steps.into_iter().map(describe).collect::<Vec<_>>())
    };
    match found[..] {
        [(position, _)] => Ok(position),
        [] => Err(Error::not_found(format!(
            "no step is named {name:?}; give a cursor, or one of these steps: {}",
            list(find(&|_| true))
        ))),
        _ => Err(Error::invalid(format!(
            "several steps are named {name:?}, so give a whole name or a cursor: {}",
            list(found)
        ))),
    }
}
