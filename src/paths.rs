//! What a person means by a path: `~` is a home folder, a relative path starts where the process
//! is when it is given, and a URL is no folder.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use uzers::os::unix::UserExt;

use crate::{Error, Result, events};

/// These are known by one slash too, since Python's `Path` and others drop the second.
const SCHEMES: [&str; 14] = [
    "abfs", "abfss", "az", "file", "gcs", "gs", "hdfs", "hf", "http", "https", "oss", "r2", "s3",
    "s3a",
];

/// A path as it would be typed in a shell.
pub(crate) fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    match text
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-:".contains(c))
    {
        true => text,
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// A path as it was meant, and what has to be said before it is used.
#[derive(Debug, Clone)]
pub(crate) struct UserPath {
    /// Absolute, unless it is empty or the process has no folder.
    pub(crate) path: PathBuf,
    pub(crate) refusal: Option<String>,
    pub(crate) warning: Option<String>,
}

impl UserPath {
    /// A file or a folder that is no root.
    pub(crate) fn file(path: &Path) -> Self {
        Self::new(path, Path::exists, "give a local path")
    }

    /// A path that `is_in_use` under its literal name keeps that meaning.
    pub(crate) fn new(path: &Path, is_in_use: fn(&Path) -> bool, advice: &str) -> Self {
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
        let mut given = Self {
            path: absolute(path),
            refusal: None,
            warning: None,
        };
        let mut parts = path.iter();
        let user = parts.next().and_then(|p| p.as_bytes().strip_prefix(b"~"));
        let mut keep = |why: &str| {
            given.warning = Some(format!(
                "using the local path {}: {why}",
                given.path.display()
            ));
        };
        match (scheme(path), user.map(home)) {
            (Some(_), _) if is_in_use(path) => {
                keep("it exists, but it is no URL and nothing in it is uploaded; move it");
            }
            // Not the rest, which may hold credentials.
            (Some(scheme), _) => {
                given.refusal = Some(format!("{scheme}://… is a URL, not a path; {advice}"));
            }
            (_, Some(Some(_))) if is_in_use(path) => {
                keep("it exists, so `~` is not expanded; move it to the home folder");
            }
            (_, Some(Some(home))) => given.path = absolute(&home.join(parts.as_path())),
            (_, Some(None)) => keep("no such home folder is known, so `~` is not expanded"),
            (None, None) => {}
        }
        given
    }

    /// Warns of a path that is taken literally, and refuses a URL.
    pub(crate) fn check(&self) -> Result<&Path> {
        match &self.refusal {
            Some(refusal) => Err(Error::invalid(refusal)),
            None => Ok(self.warn()),
        }
    }

    /// Only warns, for a path that is to be read: a URL is then simply not found.
    pub(crate) fn warn(&self) -> &Path {
        self.warning.as_deref().into_iter().for_each(events::warn);
        &self.path
    }
}

pub(crate) fn scheme(path: &Path) -> Option<String> {
    let text = path.to_string_lossy();
    let (scheme, rest) = text.split_once(":/")?;
    let is_scheme = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && (scheme.chars()).all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    let is_known = SCHEMES.contains(&&*scheme.to_ascii_lowercase());
    (is_known || is_scheme && rest.starts_with('/')).then(|| scheme.into())
}

/// A user's home folder. With no name, it is this process's own.
fn home(user: &[u8]) -> Option<PathBuf> {
    match user {
        [] => std::env::home_dir().filter(|home| !home.as_os_str().is_empty()),
        name => Some(
            uzers::get_user_by_name(OsStr::from_bytes(name))?
                .home_dir()
                .into(),
        ),
    }
}

/// Follows the links and `..` in as much of a path as exists, so that a folder has one spelling
/// before it is made and after.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let resolved = |start: &Path| {
        let rest = path.strip_prefix(start).ok()?;
        Some(start.canonicalize().ok()?.join(rest))
    };
    let resolved = path.ancestors().find_map(resolved);
    resolved.as_deref().unwrap_or(path).components().collect()
}
