//! What `status` returns.

use std::fmt;

use serde::Serialize;

use crate::StopReason;
use crate::events::ATTEMPT_ENDED;
use crate::monitor::LastSeen;
use crate::operate::log::LoggedEvent;
use crate::operate::supervisor_records::Restarter;

/// What became of a root's last run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// Nothing is committed, and nothing is running.
    Empty,
    /// A live process holds the root.
    Running,
    /// It stopped on request, perhaps after its last step and before its export.
    Stopped,
    /// It was killed, failed or was rewound, and steps are left.
    Interrupted,
    /// Every step is durable.
    Finished,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// The process that holds a root.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// Its pid on its own host.
    pub pid: u32,
    /// That host's name.
    pub host: String,
}

impl Holder {
    pub(in crate::operate) fn of(holder: &crate::store::Holder) -> Self {
        Self {
            pid: holder.process.pid,
            host: holder.process.host.clone(),
        }
    }
}

/// A generation that `CURRENT` lists.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RetainedGeneration {
    /// How many steps it has finished.
    pub cursor: usize,
}

/// How far a root's mirror is, as the last run, push or pull saw it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Mirrored {
    /// Where it is.
    pub url: String,
    /// How many steps it holds.
    pub cursor: usize,
}

/// One rank of a group.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its number.
    pub rank: usize,
    /// Its own root.
    #[serde(flatten)]
    pub status: Status,
}

/// What [`status`](super::status) found. For a group, the cursor and the generations are those that all the ranks
/// which are there hold from one attempt.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// What became of the last run.
    pub state: State,
    /// Why it stopped. It is `Operator` whenever one had asked, however the run then ended.
    pub stop_reason: Option<StopReason>,
    /// How many steps are durable.
    pub cursor: usize,
    /// The length of the plan, if it is known yet.
    pub steps: Option<usize>,
    /// Newest first.
    pub generations: Vec<RetainedGeneration>,
    /// Who is running.
    pub holder: Option<Holder>,
    /// The seconds since the newest generation was written.
    pub last_commit_age_s: Option<f64>,
    /// The seconds that the steps after the cursor take, at the pace of the latest ones.
    pub time_left_s: Option<f64>,
    /// What the root takes on the disk.
    pub size_bytes: u64,
    /// Whether that comes from a sample, because the root has very many files.
    pub size_is_estimate: bool,
    /// Whether the newest manifest is damaged, or the ranks have lost what they agreed on. Only
    /// [`verify`](crate::operate::verify) looks further.
    pub damaged: bool,
    /// Why the last attempt failed, if it said.
    pub last_error: Option<String>,
    /// Why the last attempt ended, if that was badly and is on record. While the job runs, it is
    /// the latest attempt before this one that did.
    pub last_ending: Option<Ending>,
    /// Why the supervisor gave the job up, if nothing has been started since.
    pub gave_up: Option<String>,
    /// The commits that the last attempt has failed to make since it last made one.
    pub failed_commits: Option<FailedCommits>,
    /// The seconds since a running job advanced, while it is inside a step.
    pub quiet_s: Option<f64>,
    /// What needs a person.
    pub flags: Vec<Flag>,
    /// How many attempts have begun since the last commit.
    #[serde(skip)]
    pub(crate) attempts_since_commit: usize,
    /// Whether an operator has asked the last attempt to stop.
    #[serde(skip)]
    pub(crate) asked_to_stop: bool,
    /// What will go on with a job that has ended before it was done.
    #[serde(skip)]
    pub(crate) restarter: Option<Restarter>,
    /// What the run is doing, or was when it was killed or failed.
    pub last_seen: Option<LastSeen>,
    /// The mirror, if one was used lately. For a group, the cursor is the lowest of its ranks'.
    pub mirror: Option<Mirrored>,
    /// How many ranks the job has, if it is a group that has committed.
    pub world_size: Option<usize>,
    /// The ranks that are in this folder, if it is a group's.
    pub ranks: Vec<RankStatus>,
}

/// A reason for a person to look at a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Flag {
    /// It has not advanced for too long, or was killed for that and has not committed since.
    Stalled,
    /// It ended before it was done, and nobody had asked it to.
    Dead,
    /// Its commits fail, its last attempt failed, or its supervisor gave up.
    Failing,
    /// The mirror lacks durable steps, and is not catching up.
    MirrorBehind,
    /// `CURRENT` or the newest manifest is damaged, or the ranks have lost what they agreed on.
    Damaged,
    /// The root cannot be read. Only [`ls`](crate::operate::ls) gives this.
    Unreadable,
}

impl Flag {
    pub(crate) const ALL: [Self; 6] = [
        Self::Stalled,
        Self::Dead,
        Self::Failing,
        Self::MirrorBehind,
        Self::Damaged,
        Self::Unreadable,
    ];
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MirrorBehind => f.pad("mirror behind"),
            other => f.pad(&format!("{other:?}").to_lowercase()),
        }
    }
}

/// Why an attempt ended badly.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Ending {
    /// `error`, `exit`, `signal`, `out_of_memory` or `stall`. A later release may add others.
    pub cause: String,
    /// It in words.
    pub message: String,
    /// When it was recorded, in milliseconds since 1970.
    pub time_ms: u64,
}

impl Ending {
    pub(super) fn of(event: &LoggedEvent) -> Option<Self> {
        (event.name() == ATTEMPT_ENDED).then(|| Self {
            cause: event.detail("cause").unwrap_or_default(),
            message: event.message.clone(),
            time_ms: event.time_ms,
        })
    }
}

/// Commits that failed in a row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FailedCommits {
    /// How many.
    pub count: usize,
    /// Why the latest did.
    pub error: String,
}
