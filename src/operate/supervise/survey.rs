//! What a command's roots say at one moment, and adding the supervisor's events to their journals.

use std::collections::{BTreeSet, HashMap};

use super::inbox::Inbox;
use crate::StopReason;
use crate::events::{self, Event};
use crate::operate::job_roots::jobs;
use crate::operate::log::JOURNAL_BYTES;
use crate::operate::status::{Detail, WriterCheck};
use crate::operate::{LoggedEvent, State, Status, log};
use crate::store::{Journal, Root, member_roots};

/// The roots at one moment. One that cannot be read is the job's to complain of.
#[derive(Default)]
pub(in crate::operate) struct Survey(Vec<JobRoot>);

/// The root of one job, or the folder of its ranks.
pub(super) struct JobRoot {
    pub(super) status: Option<Status>,
    members: Vec<Member>,
    /// The writers that have a folder, or a line in the end of a journal.
    attempts: BTreeSet<String>,
}

/// A root that has a writer of its own.
struct Member {
    root: Root,
    /// The end of its journal.
    events: Vec<LoggedEvent>,
    /// The last that opened it. One that was killed before it began has only a folder.
    writer: Option<String>,
}

impl Survey {
    pub(in crate::operate) fn of(root: &Root) -> Self {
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
        (self.0.iter()).rfind(|job| job.attempts.iter().any(|writer| !earlier.knows(writer)))
    }

    pub(super) fn knows(&self, writer: &str) -> bool {
        self.0.iter().any(|job| job.attempts.contains(writer))
    }

    /// Whether another writer has taken a root over from the attempt that began after `earlier`.
    pub(super) fn was_taken(&self, inbox: &Inbox, earlier: &Self) -> bool {
        self.members().any(|member| {
            let both = inbox.writers(&member.root).zip(member.writer.as_ref());
            both.is_some_and(|(own, last)| !own.contains(last) && !earlier.knows(last))
        })
    }

    /// Whether an operator has dropped steps since the job last began.
    pub(super) fn was_rewound(&self) -> bool {
        self.members().any(|member| {
            let names = member.events.iter().rev().map(LoggedEvent::name);
            (names.take_while(|name| *name != "prepare"))
                .any(|name| matches!(name, "rewound" | "repaired"))
        })
    }

    /// The last writer that began a loop, which `gc` and the like do not.
    pub(super) fn last_run(&self) -> Option<&String> {
        let mut events = self.furthest()?.members.first()?.events.iter();
        Some(&events.rfind(|event| event.name() == "prepare")?.attempt)
    }

    /// Whether the last job has finished, with no failure on record.
    pub(super) fn has_ended_well(&self) -> bool {
        (self.furthest().and_then(|job| job.status.as_ref()))
            .is_some_and(|status| status.state == State::Finished && status.last_ending.is_none())
    }

    /// Makes `status` say that an operator stopped the job. Returns `false` if it says so already.
    pub(in crate::operate) fn record_stop(&self) -> bool {
        let is_known = |status: &Status| status.stop_reason == Some(StopReason::Operator);
        let job = (self.furthest()).filter(|job| !job.status.as_ref().is_some_and(is_known));
        let message = "an operator asked for a stop";
        let event = Event::new("checkpoint_stop_requested", 0, message);
        job.map(|job| job.record(event, true)).is_some()
    }

    /// The job that the script has got to.
    pub(super) fn furthest(&self) -> Option<&JobRoot> {
        self.0.last()
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.0.iter().flat_map(|job| &job.members)
    }

    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.0.iter().filter_map(|job| job.status.as_ref())
    }
}

impl JobRoot {
    fn of(root: &Root) -> Self {
        let mut journals = HashMap::new();
        let mut keep =
            |root: &Root, end: &[u8]| _ = journals.insert(root.path.clone(), log::parse(end));
        let status = WriterCheck::settled(&root.path)
            .and_then(|check| check.status_and_journals(Detail::default(), &mut keep));
        let (mut members, mut attempts) = (Vec::new(), BTreeSet::new());
        for root in member_roots(root).unwrap_or_default() {
            // A root that has no status may still have a journal.
            let read = || log::events(&root, JOURNAL_BYTES).unwrap_or_default();
            let events = journals.remove(&root.path).unwrap_or_else(read);
            let folders = root.attempts().unwrap_or_default();
            let last = events.last().map(|event| &event.attempt);
            let writer = (last.filter(|last| folders.contains(last)))
                .or(folders.last())
                .or(last)
                .cloned();
            attempts.extend(events.iter().map(|event| event.attempt.clone()));
            attempts.extend(folders);
            members.push(Member {
                root,
                events,
                writer,
            });
        }
        Self {
            status: status.ok(),
            members,
            attempts,
        }
    }

    /// Whether a writer that came after `earlier` has stopped, or was asked to.
    pub(super) fn has_stop_since(&self, earlier: &Survey) -> bool {
        let mut events = self.members.iter().flat_map(|member| &member.events);
        events
            .any(|e| matches!(e.name(), "stopped" | "stop_requested") && !earlier.knows(&e.attempt))
    }

    /// What the last writer said of its own bad end, if anything.
    pub(super) fn last_words(&self) -> impl Iterator<Item = &str> {
        self.members
            .iter()
            .filter_map(|Member { events, writer, .. }| {
                let writer = writer.as_ref()?;
                let mut own = events.iter().rev().take_while(|e| e.attempt == *writer);
                Some(&*own.find(|e| e.event == events::ATTEMPT_ENDED)?.message)
            })
    }

    /// Adds an event to the journals, as part of their last attempt or else as a new one.
    pub(super) fn record(&self, mut event: Event, continues: bool) {
        event.cursor = self.status.as_ref().map_or(0, |s| s.cursor as u64);
        for Member { root, writer, .. } in &self.members {
            let attempt = writer.as_deref().filter(|_| continues);
            if let Err(error) = Journal::add_from_outside(root, attempt, &event) {
                events::warn(&format!("{error}; the journal will lack events"));
            }
        }
    }
}
