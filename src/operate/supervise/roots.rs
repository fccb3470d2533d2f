//! The roots that one command writes: the given one, those of its later jobs, and their ranks'.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::events::{self, Event};
use crate::operate::status::JOURNAL_BYTES;
use crate::operate::{LoggedEvent, Status, log, root_at, status};
use crate::store::{Holder, Journal, Liveness, Root, Writers};
use crate::{Digest, Result};

/// A script with several of a plug-in's jobs gives the later ones `job-2`, `job-3` and so on.
fn jobs(root: &Root) -> Vec<Root> {
    let later = (2..).map(|number| root.path.join(format!("job-{number}")));
    let later = later.map_while(|path| path.is_dir().then(|| root_at(&path).ok())?);
    std::iter::once(root.clone()).chain(later).collect()
}

/// Whether a folder of this name is a later job's or a rank's.
pub(super) fn is_member(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("job-") || crate::store::rank_of(&name).is_some()
}

/// The root that this one is a later job or a rank of.
pub(super) fn enclosing(root: &Root) -> Option<Root> {
    root.path.file_name().filter(|name| is_member(name))?;
    root_at(root.path.parent()?).ok()
}

/// Every root that has a writer of its own.
pub(in crate::operate) fn members(root: &Root) -> Result<Vec<Root>> {
    let members: Result<Vec<_>> = jobs(root).iter().map(Root::members).collect();
    Ok(members?.concat())
}

/// The writers that have a folder, dead or alive.
pub(super) fn attempts(root: &Root) -> Vec<String> {
    let members = members(root).into_iter().flatten();
    (members.flat_map(|member| member.attempts().unwrap_or_default())).collect()
}

pub(super) fn writers(root: &Root) -> Result<Writers> {
    let mut all = Writers::default();
    for member in members(root)? {
        let Writers { live, died } = member.writers()?;
        all.died |= died;
        // One on this machine, if there is any: the others are not ours to signal.
        let is_here = |holder: &Holder| root.host.liveness(&holder.process) == Liveness::Alive;
        all.live = all
            .live
            .filter(|known| live.is_none() || is_here(known))
            .or(live);
    }
    Ok(all)
}

/// The root's path without links, which is the same before the root is made and after.
pub(super) fn real_path(root: &Root) -> PathBuf {
    let resolve = |made: &Path| {
        let rest = root.path.strip_prefix(made).ok()?;
        Some(made.canonicalize().ok()?.join(rest))
    };
    let path = root.path.ancestors().find_map(resolve).unwrap_or_default();
    path.components().collect()
}

/// A short name for a path.
pub(super) fn digest(path: &Path) -> String {
    format!("{:.16}", Digest::of(path.as_os_str().as_encoded_bytes()))
}

/// The roots at one moment. One that cannot be read is the job's to complain of.
#[derive(Default)]
pub(super) struct Survey(Vec<JobRoot>);

/// The root of one job, or the folder of its ranks.
pub(super) struct JobRoot {
    pub(super) status: Option<Status>,
    /// Each root in it, with the end of its journal.
    members: Vec<(Root, Vec<LoggedEvent>)>,
    /// The writers that have a folder, and the last that wrote to each journal.
    attempts: Vec<String>,
}

impl Survey {
    pub(super) fn of(root: &Root) -> Self {
        Self(jobs(root).iter().map(JobRoot::of).collect())
    }

    /// How many steps are durable, over all the jobs.
    pub(super) fn steps(&self) -> usize {
        self.statuses().map(|status| status.cursor).sum()
    }

    /// How many the mirrors hold.
    pub(super) fn mirrored(&self) -> usize {
        (self
            .statuses()
            .filter_map(|status| Some(status.mirror.as_ref()?.cursor)))
        .sum()
    }

    pub(super) fn has_root(&self) -> bool {
        self.statuses().next().is_some()
    }

    /// The last job whose root was opened since `earlier`. The others show the traces of older
    /// attempts.
    pub(super) fn opened_since(&self, earlier: &Self) -> Option<&JobRoot> {
        let known = Vec::from_iter(earlier.0.iter().flat_map(|job| &job.attempts));
        (self.0.iter()).rfind(|job| job.attempts.iter().any(|writer| !known.contains(&writer)))
    }

    /// The job that the script has got to.
    pub(super) fn furthest(&self) -> Option<&JobRoot> {
        self.0.last()
    }

    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.0.iter().filter_map(|job| job.status.as_ref())
    }
}

impl JobRoot {
    fn of(root: &Root) -> Self {
        let (mut members, mut attempts) = (Vec::new(), Vec::new());
        for member in root.members().unwrap_or_default() {
            let events = log::events(&member, JOURNAL_BYTES).unwrap_or_default();
            attempts.extend(member.attempts().unwrap_or_default());
            attempts.extend(events.last().map(|event| event.attempt.clone()));
            members.push((member, events));
        }
        Self {
            status: status(&root.path).ok(),
            members,
            attempts,
        }
    }

    /// What the last writer said of its own bad end, if anything.
    pub(super) fn last_words(&self) -> impl Iterator<Item = &str> {
        self.members.iter().filter_map(|(_, events)| {
            let writer = &events.last()?.attempt;
            let mut own = events.iter().rev().take_while(|e| e.attempt == *writer);
            Some(&*own.find(|e| e.event == events::ATTEMPT_ENDED)?.message)
        })
    }

    /// Adds an event to the journals, as part of their last attempt or else as a new one.
    pub(super) fn record(&self, mut event: Event, continues: bool) {
        event.cursor = self.status.as_ref().map_or(0, |s| s.cursor as u64);
        for (member, events) in &self.members {
            let attempt = events.last().filter(|_| continues).map(|e| &*e.attempt);
            if let Err(error) = Journal::add_from_outside(member, attempt, &event) {
                events::warn(&format!("{error}; the journal will lack events"));
            }
        }
    }
}
