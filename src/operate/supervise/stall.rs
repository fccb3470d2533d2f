//! Telling from outside that a job has stopped advancing.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::events;
use crate::operate::job_roots;
use crate::store::Root;
use crate::sys::sync;
use crate::workers::Board;

/// A gap this long between two checks does not count: we were paused, and perhaps the job too.
const PAUSE: Duration = Duration::from_secs(2);
/// How long a check waits for the root's file system.
const LISTING: Duration = Duration::from_secs(1);
/// How long after a writer's folder its board may appear.
const GRACE: Duration = Duration::from_secs(30);

/// How long a job may be quiet at each stage.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Limits {
    pub(super) loading: Option<Duration>,
    pub(super) step: Option<Duration>,
    pub(super) export: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Loading,
    Step,
    Export,
    /// A run is open, and its board is out of sight.
    Unknown,
}

pub(super) struct Stall {
    limits: Limits,
    root: Root,
    boards: Vec<Board>,
    /// The writers that were there before this attempt, or whose boards were found.
    settled: HashSet<String>,
    /// The others, and since when each one's board is awaited. `None` once it no longer is.
    unwatched: HashMap<String, Option<Instant>>,
    /// A listing of the writers that has not come back yet.
    listing: Option<Receiver<Vec<String>>>,
    /// Whether any run was seen in this attempt, and whether the latest has begun a step.
    opened: bool,
    stepped: bool,
    checked: Instant,
    stage: Stage,
    /// Kept from check to check, since a worker that leaves takes its record along.
    quiet: Duration,
}

impl Stall {
    /// `None` if there is no limit.
    pub(super) fn new(limits: Limits, root: &Root) -> Option<Self> {
        (limits != Limits::default()).then(|| Self {
            limits,
            root: root.clone(),
            boards: Vec::new(),
            settled: job_roots::attempts(root).into_iter().collect(),
            unwatched: HashMap::new(),
            listing: None,
            opened: false,
            stepped: false,
            checked: Instant::now(),
            stage: Stage::Loading,
            quiet: Duration::ZERO,
        })
    }

    /// Says how the job is stalled, if it is. `has_opened` is whether it has reported that it
    /// opened the root, which it may have closed again between two checks.
    pub(super) fn check(&mut self, has_opened: bool) -> Option<String> {
        let gap = std::mem::replace(&mut self.checked, Instant::now()).elapsed();
        let gap = if gap < PAUSE { gap } else { Duration::ZERO };
        self.opened |= has_opened;
        self.boards.retain(Board::is_open);
        // No rank begins a step before all have opened their roots, so after one more listing the
        // root is left alone until the loop ends.
        if self.stage != Stage::Step {
            self.find_boards();
        }
        let stage = self.stage();
        self.quiet = match stage == std::mem::replace(&mut self.stage, stage) {
            true => (self.boards.iter().map(Board::quiet)).fold(self.quiet + gap, Duration::min),
            false => Duration::ZERO,
        };
        let (limit, when) = match stage {
            Stage::Loading => (self.limits.loading?, " while loading"),
            Stage::Step => (self.limits.step?, ""),
            Stage::Export => (self.limits.export?, " after its last step"),
            Stage::Unknown => return None,
        };
        (self.quiet >= limit && !self.has_new_writer()).then(|| {
            let limit = humantime::format_duration(limit);
            format!("made no progress for {limit}{when}, and was killed")
        })
    }

    fn stage(&mut self) -> Stage {
        let in_step = |board: &Board| board.peek().first().is_some_and(|own| own.job.is_some());
        let is_working = self.boards.iter().any(in_step);
        self.stepped |= is_working;
        match self.boards.is_empty() {
            _ if is_working => Stage::Step,
            true if !self.unwatched.is_empty() => Stage::Unknown,
            true if self.opened => Stage::Export,
            false if self.stepped => Stage::Export,
            _ => Stage::Loading,
        }
    }

    /// Whether a launcher has started ranks again by itself, while a dead one's board lingers.
    fn has_new_writer(&mut self) -> bool {
        let writers = self.list().unwrap_or_default();
        let is_known =
            |writer| self.settled.contains(writer) || self.unwatched.contains_key(writer);
        let is_new = !writers.iter().all(is_known);
        if is_new {
            (self.boards, self.stage, self.quiet) = (Vec::new(), Stage::Loading, Duration::ZERO);
        }
        is_new
    }

    fn find_boards(&mut self) {
        let Some(mut writers) = self.list() else {
            return;
        };
        writers.retain(|writer| !self.settled.contains(writer));
        self.unwatched.retain(|writer, _| writers.contains(writer));
        for writer in writers {
            self.opened = true;
            if let Ok(board) = Board::attach(&writer) {
                self.boards.push(board);
                self.stepped = false;
                self.unwatched.remove(&writer);
                self.settled.insert(writer);
                continue;
            }
            let awaited = self.unwatched.entry(writer).or_insert(Some(Instant::now()));
            // The boards of other hosts' ranks are not needed, as those here wait for them.
            if awaited.take_if(|since| since.elapsed() > GRACE).is_some() && self.boards.is_empty()
            {
                events::warn(
                    "a stall will go unnoticed: the job has watching off, or is in another \
                     container; turn its `watch` setting on, and let it share /dev/shm with \
                     `stepkeep run`",
                );
            }
        }
    }

    /// The writers that have a folder. It may be the root's file system that hangs, so this is
    /// done on a thread that can be left behind.
    fn list(&mut self) -> Option<Vec<String>> {
        let listing = self.listing.take().or_else(|| {
            let (root, (sender, listing)) = (self.root.clone(), mpsc::channel());
            let list = move || _ = sender.send(job_roots::attempts(&root));
            sync::spawn("stepkeep-list", list).ok().map(|_| listing)
        })?;
        let listed = listing.recv_timeout(LISTING);
        self.listing = (listed == Err(RecvTimeoutError::Timeout)).then_some(listing);
        listed.ok()
    }
}
