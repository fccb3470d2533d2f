//! Where many runs stand.

mod find;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::status::{Detail, Flag, Holder, Mirrored, State, Status, WriterCheck};
use crate::error::IoContext;
use crate::store::SignOfLife;
use crate::sys::pool::Pool;
use crate::{Error, Result, StopReason, root_path};

/// More than most machines have cores, since on a shared file system they mostly wait.
const THREADS: usize = 16;

/// How [`ls`] judges runs.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ListOptions {
    stall: Option<Duration>,
}

impl ListOptions {
    /// A run is stalled after this long with no tick and no boundary, whatever its own limit.
    pub fn stall(mut self, limit: Duration) -> Self {
        self.stall = Some(limit);
        self
    }
}

/// What [`ls`] found.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Listing {
    /// In the order of their paths.
    pub roots: Vec<ListedRoot>,
}

/// A root, or a group of ranks. Fields with the names of those in [`Status`] mean the same.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct ListedRoot {
    /// Its folder, as an absolute path.
    #[serde(serialize_with = "serialize_path")]
    pub root: PathBuf,
    /// What became of the last run. `None` if the root cannot be read.
    pub state: Option<State>,
    /// Why it stopped.
    pub stop_reason: Option<StopReason>,
    /// How many steps are durable. `None` if the root cannot be read.
    pub cursor: Option<usize>,
    /// The length of the plan.
    pub steps: Option<usize>,
    /// Who is running.
    pub holder: Option<Holder>,
    /// The seconds since the newest generation was written.
    pub last_commit_age_s: Option<f64>,
    /// The seconds that the steps after the cursor take.
    pub time_left_s: Option<f64>,
    /// The seconds since a running job advanced.
    pub quiet_s: Option<f64>,
    /// The mirror, if one was used lately.
    pub mirror: Option<Mirrored>,
    /// How many ranks the job has, if it is a group that has committed.
    pub world_size: Option<usize>,
    /// What needs a person.
    pub flags: Vec<Flag>,
    /// Why a flagged root cannot be read, or why its job failed, if that is known.
    pub error: Option<String>,
}

/// Finds the roots below `folders`, and tells where each stands. A group of ranks counts as one.
/// Links to folders are followed, and no root is listed twice. No object is listed or read, but
/// for manifests.
///
/// # Errors
///
/// [`Error::Storage`] if one of `folders` does not exist, and [`Error::Invalid`] if one is a URL
/// or a mirror. A root that cannot be read is no error, and is listed with a [`Flag`].
pub fn ls(
    folders: impl IntoIterator<Item = impl AsRef<Path>>,
    options: &ListOptions,
) -> Result<Listing> {
    let existing = |folder: &Path| {
        let given = root_path::parse(folder);
        let path = given.check()?;
        path.metadata().at("look at", path)?;
        Ok(path.components().collect())
    };
    let folders = folders.into_iter().map(|folder| existing(folder.as_ref()));
    let found = find::roots(folders.collect::<Result<_>>()?);
    let detail = Detail {
        size: false,
        stall_after: options.stall,
    };
    let pool = Pool::new("stepkeep-ls", THREADS)?;
    // All writers first, so that those in doubt share one wait, and the roots are read during it.
    let checks = pool.try_map(found, |(path, root)| {
        Ok((path, root.and_then(WriterCheck::at)))
    })?;
    let read = pool.try_map(checks, |(path, check)| {
        Ok((
            path,
            check.and_then(|check| Ok((check.status(detail)?, check))),
        ))
    })?;
    let roots = pool.try_map(read, |(path, read)| {
        let status =
            read.and_then(
                |(status, mut check)| match check.confirm(SignOfLife::Pulse)? {
                    true => check.status(detail),
                    false => Ok(status),
                },
            );
        Ok(ListedRoot::new(path, status))
    })?;
    Ok(Listing { roots })
}

impl ListedRoot {
    fn new(root: PathBuf, status: Result<Status>) -> Self {
        let status = match status {
            Ok(status) => status,
            Err(error) => {
                return Self {
                    root,
                    flags: vec![match error {
                        Error::Corrupt { .. } => Flag::Damaged,
                        _ => Flag::Unreadable,
                    }],
                    error: Some(error.to_string()),
                    ..Self::default()
                };
            }
        };
        let error = (status.failed_commits.map(|failed| failed.error))
            .or(status.last_error)
            .or(status.last_ending.map(|ending| ending.message))
            .or(status.gave_up);
        Self {
            root,
            state: Some(status.state),
            stop_reason: status.stop_reason,
            cursor: Some(status.cursor),
            steps: status.steps,
            holder: status.holder,
            last_commit_age_s: status.last_commit_age_s,
            time_left_s: status.time_left_s,
            quiet_s: status.quiet_s,
            mirror: status.mirror,
            world_size: status.world_size,
            error: error.filter(|_| !status.flags.is_empty()),
            flags: status.flags,
        }
    }
}

/// A path as text. Bytes that are not UTF-8 are spelled out, so that two paths stay apart.
pub(crate) fn path_text(path: &Path) -> String {
    let chunks = path.as_os_str().as_bytes().utf8_chunks();
    let texts = chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()));
    texts.collect()
}

fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path_text(path))
}
