//! What the end of a root's journal says of its latest attempts.

use super::report::{Ending, FailedCommits, Mirrored};
use crate::events::ATTEMPT_ENDED;
use crate::monitor::LastSeen;
use crate::operate::log::LoggedEvent;

/// How many of the latest commits set the pace.
const COMMITS: usize = 20;
/// How the lines that come with every commit begin. Older ones tell nothing, and are not parsed.
const ROUTINE: [&[u8]; 4] = [
    br#"{"event":"checkpoint_committed""#,
    br#"{"event":"checkpoint_capture_begin""#,
    br#"{"event":"checkpoint_step""#,
    br#"{"event":"checkpoint_agreed""#,
];

/// The events, newest first.
pub(super) struct Recent(Vec<LoggedEvent>);

impl Recent {
    pub(super) fn of(journal: &[u8]) -> Self {
        let (mut events, mut commits) = (Vec::<LoggedEvent>::new(), 0);
        for line in journal.rsplit(|byte| *byte == b'\n') {
            let is_routine = || ROUTINE.iter().any(|start| line.starts_with(start));
            if (commits < COMMITS || !is_routine())
                && let Ok(event) = serde_json::from_slice::<LoggedEvent>(line)
            {
                commits += usize::from(event.name() == "committed");
                events.push(event);
            }
        }
        Self(events)
    }

    fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a LoggedEvent> {
        self.0.iter().filter(move |event| event.name() == name)
    }

    /// The events after the latest that has one of these names.
    fn since<'a>(&'a self, names: &'a [&str]) -> impl Iterator<Item = &'a LoggedEvent> {
        (self.0.iter()).take_while(|event| !names.contains(&event.name()))
    }

    /// Without those of the mirror, and the reports on an attempt that is over.
    fn own(&self) -> impl Iterator<Item = &LoggedEvent> {
        let is_report = |name: &str| name == ATTEMPT_ENDED || name.starts_with("supervisor_");
        (self.0.iter()).filter(move |event| !event.is_from_mirror() && !is_report(event.name()))
    }

    /// The last thing that a loop, a rewind or a repair did.
    pub(super) fn last(&self) -> Option<&LoggedEvent> {
        (self.own()).find(|event| event.name() != "stop_requested" && !event.is_from_monitor())
    }

    pub(super) fn steps(&self) -> Option<usize> {
        self.own().find_map(|event| event.detail("steps"))
    }

    /// The writer of the latest attempt that has left a line, if only its ending.
    fn latest_writer(&self) -> Option<&String> {
        let mut events = self.0.iter().filter(|event| !event.is_from_mirror());
        Some(
            &events
                .find(|event| !event.name().starts_with("supervisor_"))?
                .attempt,
        )
    }

    /// Whether the latest attempt was. One that has left no line is known by its folder.
    pub(super) fn is_asked_to_stop(&self, folders: &[String]) -> bool {
        self.named("stop_requested").next().is_some_and(|request| {
            Some(&request.attempt) == self.latest_writer()
                && (folders.is_empty() || folders.contains(&request.attempt))
        })
    }

    /// Whether an attempt after that of [`Recent::last`] has ended before it began its loop.
    pub(super) fn has_false_start(&self) -> bool {
        let last = self.last().map(|event| &event.attempt);
        let mut later = self.0.iter().take_while(|e| Some(&e.attempt) != last);
        later.any(|event| event.name() == ATTEMPT_ENDED)
    }

    /// When the latest attempt began its loop, or failed to. It is 0 if that is not on record.
    pub(super) fn began_ms(&self) -> u64 {
        let name = if self.has_false_start() {
            ATTEMPT_ENDED
        } else {
            "prepare"
        };
        self.named(name).next().map_or(0, |event| event.time_ms)
    }

    pub(super) fn last_seen(&self) -> Option<LastSeen> {
        let mut events = self.own();
        (events.find(|event| event.name() != "stop_requested"))?.detail("last_seen")
    }

    pub(super) fn last_error(&self) -> Option<String> {
        let last = self.last()?;
        let has_failed = last.event.ends_with("_failed") || last.event.ends_with("_rejected");
        has_failed.then(|| last.message.clone())
    }

    /// That of the last attempt, or with `any` the latest that there is.
    pub(super) fn ending(&self, any: bool) -> Option<Ending> {
        let mut events = self.since(if any { &[] } else { &FRESH_START });
        events.find_map(Ending::of)
    }

    /// The latest, unless the job has committed since.
    pub(super) fn ending_since_commit(&self) -> Option<Ending> {
        self.since(&["committed"]).find_map(Ending::of)
    }

    pub(super) fn gave_up(&self) -> Option<String> {
        let mut events = self.since(&FRESH_START);
        let event = events.find(|event| event.name() == "supervisor_gave_up")?;
        Some(event.message.clone())
    }

    pub(super) fn failed_commits(&self) -> Option<FailedCommits> {
        let events = self.since(&["committed", "prepare", "rewound", "repaired"]);
        let mut failures = events.filter(|event| event.name() == "commit_failed");
        let error = failures.next()?.message.clone();
        let count = 1 + failures.count();
        Some(FailedCommits { count, error })
    }

    pub(super) fn attempts_since_commit(&self) -> usize {
        let events = self.since(&["committed", "rewound", "repaired"]);
        events.filter(|event| event.name() == "prepare").count()
    }

    pub(super) fn mirror(&self) -> Option<Mirrored> {
        self.0.iter().find_map(|event| {
            let (url, cursor) = (event.detail("mirror")?, event.detail("mirrored")?);
            Some(Mirrored { url, cursor })
        })
    }

    /// The name of the last thing that the mirror reported.
    pub(super) fn mirror_news(&self) -> Option<&str> {
        let event = self.0.iter().find(|event| event.is_from_mirror());
        event.map(LoggedEvent::name)
    }

    /// When the first of the latest commits beyond `cursor` was made.
    pub(super) fn first_commit_after(&self, cursor: usize) -> Option<u64> {
        let later = self.named("committed").take_while(|e| e.cursor > cursor);
        later.last().map(|event| event.time_ms)
    }

    /// The seconds that a step and its share of the commits have lately taken.
    pub(super) fn pace(&self) -> Option<f64> {
        let (mut seconds, mut steps) = (0.0, 0);
        for commit in self.named("committed") {
            let times = commit.step_seconds();
            seconds += times.iter().sum::<f64>() + commit.number("blocked_s").unwrap_or(0.0);
            steps += times.len();
        }
        (steps > 0).then(|| seconds / steps as f64)
    }

    /// The seconds of the longest of the latest steps and commits.
    pub(super) fn longest(&self) -> Option<f64> {
        let commits = (self.named("committed"))
            .flat_map(|e| e.step_seconds().into_iter().chain(e.number("blocked_s")));
        let steps = self.named("step").filter_map(|e| Some(e.usage()?.seconds));
        commits.chain(steps).reduce(f64::max)
    }
}

/// After these, what went wrong before is no longer how the root stands.
const FRESH_START: [&str; 3] = ["prepare", "rewound", "repaired"];
