//! Where a mirror is.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use crate::events::Event;
use crate::paths::{self, UserPath, resolve};
use crate::store::rank_name;
use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    S3,
    Google,
    Azure,
    File,
}

impl Scheme {
    const ALL: [Self; 4] = [Self::S3, Self::Google, Self::Azure, Self::File];

    fn name(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
            Self::File => "file",
        }
    }
}

/// `s3://bucket/prefix`, the same for `gs` and `az`, or a folder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    pub(super) scheme: Scheme,
    /// Empty for a folder, whose absolute path is the prefix.
    pub(super) bucket: String,
    /// Empty, or with a `/` at its end.
    pub(super) prefix: String,
}

impl Address {
    pub(crate) fn of_rank(&self, rank: usize) -> Self {
        Self {
            prefix: self.key(&rank_name(rank)) + "/",
            ..self.clone()
        }
    }

    /// Refuses a folder that would be lost with `root`, or mixed up with it.
    pub(crate) fn check_apart_from(&self, root: &Path) -> Result<()> {
        let folder = || resolve(&Path::new("/").join(&self.prefix));
        match self.scheme == Scheme::File && folder().starts_with(resolve(root)) {
            true => Err(Error::invalid(format!(
                "the mirror {self} lies in the root {}; give it a folder on another disk",
                root.display()
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Adds the fields from which `status` tells how far the mirror is.
    pub(crate) fn stamp(&self, event: Event, mirrored: Option<u64>) -> Event {
        let event = event.with("mirror", self.to_string());
        event.with("mirrored", mirrored.unwrap_or(0))
    }

    /// For the errors that name a root.
    pub(crate) fn as_path(&self) -> PathBuf {
        self.to_string().into()
    }
}

impl FromStr for Address {
    type Err = Error;

    /// A relative folder starts where the process is now.
    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str =
            "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or a folder";
        let text = text.trim();
        let Some(name) = paths::scheme(text.as_ref()) else {
            return Self::of_folder(text);
        };
        let scheme = Scheme::ALL
            .into_iter()
            .find(|s| s.name().eq_ignore_ascii_case(&name));
        let rest = text.split_once("://").map(|(_, rest)| rest);
        let (bucket, prefix) = rest.map_or(("", ""), |r| r.split_once('/').unwrap_or((r, "")));
        let refuse = |why: &str| Err(Error::invalid(format!("the mirror {text:?} {why}")));
        if scheme == Some(Scheme::File) && rest.is_some() && ["", "localhost"].contains(&bucket) {
            return match percent_encoding::percent_decode_str(prefix).decode_utf8() {
                Ok(path) => Self::of_folder(&format!("/{path}")),
                Err(_) => refuse("is not UTF-8"),
            };
        }
        // Not repeated, since these mark the places where a URL holds credentials.
        if text.contains(['@', '?', '#']) || bucket.contains(':') {
            return Err(Error::invalid(format!(
                "a mirror is {FORMS}, with no `@`, `?`, `#` or port; give credentials and a server \
                 in the cloud's variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"
            )));
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        let is_bucket =
            bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) && bucket.chars().all(is_plain);
        match scheme.filter(|_| rest.is_some()) {
            None => refuse(&format!(
                "is not like {FORMS}; name a server in AWS_ENDPOINT_URL"
            )),
            Some(Scheme::File) => refuse("names a host; write file:///path, or just the path"),
            Some(_) if !is_bucket => {
                refuse("has no valid name of a bucket; write it like s3://bucket/prefix")
            }
            Some(scheme) => Self::new(scheme, bucket, prefix, text),
        }
    }
}

impl Address {
    fn new(scheme: Scheme, bucket: &str, prefix: &str, text: &str) -> Result<Self> {
        let segments: Vec<_> = prefix.split('/').filter(|s| !s.is_empty()).collect();
        if prefix.contains(char::is_control) || segments.iter().any(|s| matches!(*s, "." | "..")) {
            return Err(Error::invalid(format!(
                "the mirror {text:?} has `.`, `..` or a control character in its prefix"
            )));
        }
        Ok(Self {
            scheme,
            bucket: bucket.into(),
            prefix: segments.iter().flat_map(|segment| [segment, "/"]).collect(),
        })
    }

    fn of_folder(text: &str) -> Result<Self> {
        let refuse = |why: &str| Err(Error::invalid(format!("the mirror {text:?} {why}")));
        let mut path = UserPath::file(text.as_ref()).check()?.to_owned();
        // Else a bucket that lacks its `s3://` would be a folder on the very disk that gets lost.
        let first = text.split('/').next().unwrap_or_default();
        if !text.starts_with(['/', '~']) && !Path::new(first).is_dir() {
            return Err(Error::invalid(
                "the mirror is no URL, and starts with no folder that exists; write \
                 s3://bucket/prefix for a bucket, or ./name for a new folder",
            ));
        }
        if path.components().any(|part| part == Component::ParentDir) {
            path = resolve(&path);
        }
        match path.to_str() {
            None => refuse("has a path that is not UTF-8"),
            Some(_) if path.parent().is_none() => refuse("needs a folder of its own"),
            Some(path) => Self::new(Scheme::File, "", path, text),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut path = format!("{}/{}", self.bucket, self.prefix);
        if self.scheme == Scheme::File {
            path = path.replace('%', "%25");
        }
        write!(f, "{}://{}", self.scheme.name(), path.trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_place_are_one_address() {
        for text in ["s3://b/x/y", "S3://b/x/y/", " s3://b//x//y\n"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "s3://b/x/y");
        }
        let whole: Address = "s3://b/".parse().unwrap();
        assert_eq!(whole.key("HEAD"), "HEAD");
        assert_eq!(whole.of_rank(3).key("HEAD"), "rank-3/HEAD");
    }

    #[test]
    fn folder_is_an_absolute_url_that_reads_back() {
        let here = std::env::current_dir().unwrap();
        let here = format!("file://{}/x", here.display());
        for (text, url) in [
            ("/no/such//a b#/", "file:///no/such/a b#"),
            ("file://localhost/no/a%20b", "file:///no/a b"),
            ("/no/100%41", "file:///no/100%2541"),
            ("./x", &here),
            ("src/../x", &here),
            ("GS://b/x", "gs://b/x"),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), url);
            assert_eq!(url.parse::<Address>().unwrap(), address);
        }
    }

    #[test]
    fn what_is_no_address_is_refused_without_its_credentials() {
        for text in [
            "",
            "b/x",
            "hdfs://b/x",
            "s3:/b/x",
            "file://b/x",
            "/",
            "key:hunter2@b/x",
            "s3:///x",
            "s3://../x",
            "s3://a b/x",
            "s3://b/../x",
            "s3://b/x\ty",
            "s3://key:hunter2@b/x",
            "s3://key:hunter2/more@b/x",
            "https://b/x?X-Amz-Signature=hunter2",
        ] {
            let message = text.parse::<Address>().unwrap_err().to_string();
            assert!(
                message.contains("mirror") && !message.contains("hunter2"),
                "{message}"
            );
        }
    }
}
