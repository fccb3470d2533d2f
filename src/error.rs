//! The one error type, and the details that it carries.

use std::fmt::{self, Display, Write};
use std::io;
use std::path::{Path, PathBuf};

/// `Result` with [`Error`] as the default error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. There is a variant only where a caller would act differently.
///
/// Each message is complete: it includes its cause, so `source()` does not repeat it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Another writer holds the root.
    #[error("{} is in use by {holder}{}", root.display(), match is_mirror(root) {
        true => "",
        false => "; wait for that run to end, or use another root",
    })]
    #[non_exhaustive]
    Busy {
        /// The root.
        root: PathBuf,
        /// The holder in words, with its pid and host if they are known.
        holder: String,
        /// The holder's pid on its own host.
        pid: Option<u32>,
    },

    /// Another writer took the root or its mirror over. This one can no longer publish or delete.
    #[error("this run lost its lease on {}: {}", root.display(), match is_mirror(root) {
        true => "another run, or a push, has taken the mirror; once that has ended, run the job again",
        false => "another writer took the root over, or it was removed; `stepkeep status` shows \
             whether another run has it",
    })]
    #[non_exhaustive]
    Fenced {
        /// The root.
        root: PathBuf,
    },

    /// The root belongs to a run with another identity, plan or devices.
    #[error(
        "the checkpoint does not match this run:{}\n{advice}",
        Lines(differences)
    )]
    #[non_exhaustive]
    Mismatch {
        /// Every path that differs.
        differences: Vec<Difference>,
        /// What to do about it.
        advice: String,
    },

    /// Stored data is missing or fails its checks. Nothing was deleted.
    #[error("{} is damaged, and nothing was deleted:{}{}", root.display(), Lines(damage),
        advice.as_ref().map_or(String::new(), |advice| format!("\n{advice}")))]
    #[non_exhaustive]
    Corrupt {
        /// The root.
        root: PathBuf,
        /// Every damaged file that was found.
        damage: Vec<Damage>,
        /// What to do, such as how to save the steps before the damage.
        advice: Option<String>,
    },

    /// There is no checkpoint, or no such artifact.
    #[error("{message}")]
    #[non_exhaustive]
    NotFound {
        /// What is absent, and where.
        message: String,
    },

    /// The root holds a checkpoint, and the run was told never to resume.
    #[error("{} already holds a checkpoint after {cursor} steps, and resume is `never`; resume it, or use another root", root.display())]
    #[non_exhaustive]
    Exists {
        /// The root.
        root: PathBuf,
        /// The newest stored cursor.
        cursor: usize,
    },

    /// The path holds something that stepkeep did not make. Nothing was touched.
    #[error("{} is not a stepkeep root: {reason}; nothing was touched, so use another folder", root.display())]
    #[non_exhaustive]
    Foreign {
        /// The path that was given as a root.
        root: PathBuf,
        /// What is in the way.
        reason: String,
    },

    /// A later release of stepkeep wrote this root.
    #[error("{} has format version {found}, and this build reads up to {supported}; upgrade stepkeep", path.display())]
    #[non_exhaustive]
    NewerFormat {
        /// The file that has the newer version.
        path: PathBuf,
        /// Its version.
        found: u32,
        /// The newest version that this build reads.
        supported: u32,
    },

    /// The operating system or the mirror refused a call. It may succeed later: a full disk is one of these.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Storage {
        /// What was tried, with the path.
        action: String,
        /// The system's error.
        cause: io::Error,
    },

    /// The GPU driver is absent, or failed to describe a device.
    #[error("{message}")]
    #[non_exhaustive]
    Device {
        /// What failed.
        message: String,
    },

    /// Another rank of the group failed, or left the run.
    #[error("rank {rank} failed: {reason}")]
    #[non_exhaustive]
    Rank {
        /// The lowest rank that did.
        rank: usize,
        /// Its own error.
        reason: String,
    },

    /// A value, an option or an order of calls that stepkeep does not accept.
    #[error("{message}")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong, and where.
        message: String,
    },

    /// A bug in stepkeep. What was durable before it still is.
    #[error("{message}; this is a bug in stepkeep, so please report it")]
    #[non_exhaustive]
    Internal {
        /// What went wrong.
        message: String,
    },

    /// The caller's own code failed: a step, an adapter or deferred work.
    #[error("{}", with_sources(&**cause))]
    #[non_exhaustive]
    Job {
        /// The caller's error, which can be downcast.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

impl Error {
    /// Wraps the caller's own error, or a message: `.map_err(Error::job)`.
    pub fn job(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        match cause.into().downcast::<Self>() {
            Ok(ours) => *ours,
            Err(cause) => Self::Job { cause },
        }
    }

    /// Whether this is an [`Error::Storage`] because the mirror was away, or throttled its
    /// requests, for longer than the call would wait. Nothing is wrong with the job, so a later
    /// attempt may succeed as it is.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Storage { cause, .. } if Outage::caused(cause))
    }

    pub(crate) fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Storage { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    pub(crate) fn is_changed_while_borrowed(&self) -> bool {
        matches!(self, Self::Job { cause } if cause.is::<ChangedWhileBorrowed>())
    }

    pub(crate) fn aborted(action: &str) -> Self {
        Self::system(action, interruption())
    }

    /// Whether the call was cut short on purpose.
    pub(crate) fn is_interruption(&self) -> bool {
        matches!(self, Self::Storage { cause, .. } if cause.kind() == io::ErrorKind::Interrupted)
    }

    /// An error of the same kind, for a commit's failure that is reported more than once. A job's
    /// own error cannot be copied, and becomes [`Error::Invalid`].
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::Storage { action, cause } => {
                let described = || match self.is_outage() {
                    true => Outage::error(cause.kind(), cause.to_string()),
                    false => io::Error::new(cause.kind(), cause.to_string()),
                };
                let code = cause.raw_os_error();
                Self::system(
                    action.clone(),
                    code.map_or_else(described, io::Error::from_raw_os_error),
                )
            }
            Self::Corrupt { root, damage, .. } => Self::corrupt(root, damage.clone()),
            Self::Fenced { root } => Self::Fenced { root: root.clone() },
            Self::Device { message } => Self::Device {
                message: message.clone(),
            },
            Self::Internal { message } => Self::internal(message),
            other => Self::invalid(other.to_string()),
        }
    }

    /// Adds a remark to the message, where that is free text.
    pub(crate) fn noting(mut self, note: &str) -> Self {
        if let Self::Storage { action: text, .. } | Self::Invalid { message: text } = &mut self {
            *text = format!("{text} ({note})");
        }
        self
    }

    /// Says what to do about damage. Other errors stay as they are.
    pub(crate) fn advising(mut self, text: &str) -> Self {
        if let Self::Corrupt { advice, .. } = &mut self {
            *advice = Some(text.into());
        }
        self
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        let message = message.into();
        Self::Invalid { message }
    }

    pub(crate) fn corrupt(root: impl Into<PathBuf>, damage: Vec<Damage>) -> Self {
        let (root, advice) = (root.into(), None);
        Self::Corrupt {
            root,
            damage,
            advice,
        }
    }

    pub(crate) fn internal(message: impl Display) -> Self {
        let message = message.to_string();
        Self::Internal { message }
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        let message = message.into();
        Self::NotFound { message }
    }

    pub(crate) fn device(message: impl Into<String>) -> Self {
        let message = message.into();
        Self::Device { message }
    }

    pub(crate) fn system(action: impl Into<String>, cause: io::Error) -> Self {
        let action = action.into();
        Self::Storage { action, cause }
    }
}

/// The job changed memory, of this name, that it had lent to a commit. That commit is dropped, and
/// the run goes on. The binding that reports this lends no more.
#[derive(Debug, thiserror::Error)]
#[error("{0} was changed in place while a commit had borrowed it, so that commit was dropped")]
pub struct ChangedWhileBorrowed(pub String);

/// Is called between the pieces of long work, and fails once that is to be given up.
pub(crate) type AbortCheck<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// The cause of a call that was cut short on purpose.
pub(crate) fn interruption() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "the run was aborted")
}

/// Marks the failure of a server that is away or overloaded, which waiting may mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Outage(String);

impl Outage {
    pub(crate) fn error(kind: io::ErrorKind, message: impl Into<String>) -> io::Error {
        io::Error::new(kind, Self(message.into()))
    }

    pub(crate) fn caused(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|inner| inner.is::<Self>())
    }
}

/// Whether an error's `root` is the URL of a mirror.
fn is_mirror(root: &Path) -> bool {
    root.is_relative() && root.to_string_lossy().contains("://")
}

/// An error's message, followed by those of its sources that it does not include already.
fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let mut message = error.to_string();
    for source in std::iter::successors(error.source(), |error| error.source()) {
        let source = source.to_string();
        if !message.contains(&source) {
            message = format!("{message}: {source}");
        }
    }
    message
}

/// Adds the action and the path to an I/O error.
pub(crate) trait IoContext<T> {
    /// `verb` completes "cannot … PATH".
    fn at(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn at(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::system(format!("{verb} {}", path.display()), cause))
    }
}

/// One place where a checkpoint and this run disagree.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Difference {
    path: String,
    stored: Option<String>,
    current: Option<String>,
}

impl Difference {
    pub(crate) fn new(
        path: impl Into<String>,
        stored: Option<String>,
        current: Option<String>,
    ) -> Self {
        let path = path.into();
        Self {
            path,
            stored,
            current,
        }
    }

    /// The dotted path, such as `quantization.bits`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The checkpoint's value as text, if it has one at this path.
    pub fn stored(&self) -> Option<&str> {
        self.stored.as_deref()
    }

    /// This run's value as text, if it has one at this path.
    pub fn current(&self) -> Option<&str> {
        self.current.as_deref()
    }
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [stored, current] = [self.stored(), self.current()].map(|v| v.unwrap_or("nothing"));
        let path = &self.path;
        write!(f, "{path}: checkpoint has {stored}, this run has {current}")
    }
}

/// One damaged file of a root, and what it holds.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Damage {
    pub(crate) file: String,
    pub(crate) problem: String,
    /// What the file is to its generation, such as "the continuation".
    pub(crate) role: Option<String>,
    pub(crate) artifacts: Vec<DamagedArtifact>,
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub(crate) struct DamagedArtifact {
    pub(crate) name: String,
    pub(crate) step: u64,
    pub(crate) step_name: Option<String>,
}

impl Damage {
    /// Whether it is `CURRENT` itself that is lost or malformed, which `repair` mends.
    pub(crate) fn is_in_current(&self) -> bool {
        self.file() == "CURRENT"
    }

    pub(crate) fn new(file: impl Into<String>, problem: impl Into<String>) -> Self {
        Self {
            file: file.into(),
            problem: problem.into(),
            role: None,
            artifacts: Vec::new(),
        }
    }

    /// The file's path inside the root, such as `objects/3f…`.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// What is wrong with the file, in words.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// The artifacts in the file: each name, and the position in the plan of the step that
    /// saved it.
    pub fn artifacts(&self) -> impl Iterator<Item = (&str, usize)> {
        self.artifacts
            .iter()
            .map(|a| (a.name.as_str(), a.step as usize))
    }
}

impl Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.file, self.problem)?;
        if let Some(role) = &self.role {
            write!(f, "; it is {role}")?;
        }
        for (i, artifact) in self.artifacts.iter().take(SHOWN).enumerate() {
            f.write_str(if i == 0 { "; it holds " } else { ", " })?;
            write!(f, "{:?} from step {}", artifact.name, artifact.step)?;
            if let Some(name) = &artifact.step_name {
                write!(f, " ({name})")?;
            }
        }
        more(f, ' ', self.artifacts.len())
    }
}

/// How many items of a list a message shows. The error's fields hold them all.
const SHOWN: usize = 100;

fn more(f: &mut fmt::Formatter<'_>, separator: char, len: usize) -> fmt::Result {
    if len > SHOWN {
        f.write_char(separator)?;
        write!(f, "and {} more", len - SHOWN)?;
    }
    Ok(())
}

/// Shows items one to a line, indented.
struct Lines<'a, T>(&'a [T]);

impl<T: Display> Display for Lines<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for item in self.0.iter().take(SHOWN) {
            write!(f, "\n  {item}")?;
        }
        more(f, '\n', self.0.len())
    }
}
