//! The ways to give an artifact.

use std::fmt;
use std::path::PathBuf;

use bytes::Bytes;

use super::stored::Stored;
use crate::Result;
use crate::error::{AbortCheck, IoContext};
use crate::state::{Tensor, tensor_file};
use crate::store::{Source, Uncommitted};

/// A finished result of a step, such as a packed layer. It is hashed and written once, however
/// many generations carry it. A [`Stored`] handle converts into one.
#[derive(Clone)]
pub struct Artifact(Content);

#[derive(Clone)]
enum Content {
    Bytes(Bytes),
    Tensors(Vec<(String, Tensor)>),
    File { path: PathBuf, frozen: bool },
    Stored(Stored),
}

impl Artifact {
    /// These bytes. A `Vec<u8>` or a `String` is taken without a copy.
    pub fn bytes(bytes: impl Into<Bytes>) -> Self {
        Self(Content::Bytes(bytes.into()))
    }

    /// Named tensors, stored as a safetensors file whose bytes do not depend on their order.
    pub fn tensors(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Self {
        let tensors = tensors.into_iter().map(|(name, t)| (name.into(), t));
        Self(Content::Tensors(tensors.collect()))
    }

    /// A file, which is copied before the boundary returns. A path from [`Stored::path`] counts
    /// as that handle, and is not read.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self(Content::File {
            path,
            frozen: false,
        })
    }

    /// A file that you promise not to change or remove until its step is
    /// [durable](crate::Stats::durable), so that it can be copied in the background.
    pub fn frozen_file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self(Content::File { path, frozen: true })
    }

    pub(super) fn is_path(&self) -> bool {
        matches!(self.0, Content::File { .. })
    }

    /// `of_path` gives the source for a file, and is told whether that is frozen.
    pub(super) fn into_source(
        self,
        of_path: impl FnOnce(PathBuf, bool) -> Source,
        abort: AbortCheck,
    ) -> Result<Source> {
        Ok(match self.0 {
            Content::Bytes(bytes) => Source::Borrowed(bytes.into()),
            Content::Tensors(tensors) => Source::of_parts(tensor_file::encode(&tensors, abort)?),
            Content::File { path, frozen } => {
                // The program may change its directory before a frozen file is read.
                let path = std::path::absolute(&path).at("find", &path)?;
                of_path(path, frozen)
            }
            Content::Stored(stored) => Source::Placed {
                at: stored.entry.at,
                spool: None,
            },
        })
    }
}

impl From<Stored> for Artifact {
    fn from(stored: Stored) -> Self {
        match stored.copy {
            Some(Uncommitted::File(copy)) => Self::frozen_file(copy.keep()),
            Some(Uncommitted::Memory(bytes)) => Self::bytes(bytes),
            None => Self(Content::Stored(stored)),
        }
    }
}

impl fmt::Debug for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Content::Bytes(bytes) => write!(f, "Artifact({} bytes)", bytes.len()),
            Content::Tensors(tensors) => write!(f, "Artifact({} tensors)", tensors.len()),
            Content::File { path, .. } => write!(f, "Artifact({path:?})"),
            Content::Stored(stored) => write!(f, "Artifact({stored:?})"),
        }
    }
}
