//! Handles to artifacts in a root.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use crate::limits::SMALL_BYTES;
use crate::state::allocator::{Allocator, allocate};
use crate::state::tensor_file::Header;
use crate::state::{Tensor, tensor_file};
use crate::store::{ArtifactReader, Digest, Entry, Put, Sink, Table, Uncommitted};
use crate::sys::buffer::Buffer;
use crate::{Error, Result};

/// A stored artifact. It is cheap to clone, and works for as long as a retained generation
/// names its bytes, also after the run has closed.
#[derive(Clone)]
pub struct Stored {
    reader: Arc<ArtifactReader>,
    pub(crate) entry: Entry,
    /// Where the bytes are if they were not committed when the handle was made.
    pub(crate) copy: Option<Uncommitted>,
}

impl Stored {
    pub(super) fn uncommitted(reader: &Arc<ArtifactReader>, put: &Put) -> Result<Self> {
        let (at, copy) = reader.copy_out(&put.source)?;
        let entry = Entry {
            at,
            step: put.step,
            order: 0,
        };
        Ok(Self {
            reader: reader.clone(),
            entry,
            copy,
        })
    }

    /// The BLAKE3 of the bytes.
    pub fn digest(&self) -> Digest {
        self.entry.at.content.digest
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.entry.at.content.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The position in the plan of the step after which these bytes were saved.
    pub fn step(&self) -> usize {
        self.entry.step as usize
    }

    /// Reads the bytes, and checks them against the digest.
    ///
    /// # Errors
    ///
    /// [`Error::Corrupt`] if the bytes are damaged, [`Error::NotFound`] if no retained generation
    /// names them any more, and [`Error::Storage`] if a read fails.
    pub fn read(&self) -> Result<Bytes> {
        match &self.copy {
            Some(copy) => self.reader.read_copy(copy, self.entry.at),
            None => self.reader.read(self.entry.at).map(Bytes::from_owner),
        }
    }

    /// Passes the bytes on, a chunk at a time, and fails at the end if they were not the right ones.
    pub(crate) fn stream(&self, sink: Sink) -> Result<()> {
        self.reader.stream_stored(self.entry.at, sink)
    }

    /// The first bytes, not verified.
    pub(crate) fn peek(&self, len: u64) -> Result<Vec<u8>> {
        self.reader.peek(self.entry.at, len)
    }

    /// Reads a safetensors file, as [`Artifact::tensors`](crate::Artifact::tensors) makes.
    ///
    /// # Errors
    ///
    /// Those of [`Stored::read`], and [`Error::Invalid`] if the bytes are no safetensors file.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        self.tensors_in(None)
    }

    /// For bindings: reads large tensors straight into the allocator's memory.
    ///
    /// # Errors
    ///
    /// Those of [`Stored::tensors`], and the allocator's.
    #[doc(hidden)]
    pub fn tensors_in(&self, allocator: Option<&Allocator>) -> Result<Vec<(String, Tensor)>> {
        // The header is not verified yet. If anything is wrong with it, the plain read says what.
        if self.copy.is_none()
            && self.len() >= SMALL_BYTES as u64
            && let Ok(header) = Header::read(self.len() as usize, |len| self.peek(len as u64))
        {
            let mut targets = vec![Buffer::zeroed(header.bytes.len())?];
            targets.extend(allocate(&header.tensors, allocator)?);
            self.reader.read_into(self.entry.at, &mut targets)?;
            if *targets.remove(0) == header.bytes {
                return header.into_tensors(targets);
            }
        }
        tensor_file::decode(&self.read()?)
    }

    /// A plain, read-only file with the bytes, for other programs to open.
    ///
    /// The file is checked against the digest, unless it is untouched since it last was. A large
    /// artifact, or one that was given as a file, is not copied. A small
    /// one is extracted: into the run's scratch space, or, after [`load`](crate::load), into a
    /// temporary folder that goes with the last handle.
    ///
    /// # Errors
    ///
    /// Those of [`Stored::read`], and [`Error::Storage`] if the copy cannot be written.
    pub fn path(&self) -> Result<PathBuf> {
        match &self.copy {
            Some(copy) => self.reader.path_of_copy(copy, self.entry.at),
            None => self.reader.path(self.entry.at),
        }
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stored({} bytes, {:.16})", self.len(), self.digest())
    }
}

/// The artifacts of one generation, by name. It is cheap to clone, however many there are.
#[derive(Clone, Default)]
pub struct Artifacts {
    reader: Option<Arc<ArtifactReader>>,
    table: Table,
}

impl Artifacts {
    pub(crate) fn new(reader: &Arc<ArtifactReader>, table: Table) -> Self {
        let reader = Some(reader.clone());
        Self { reader, table }
    }

    /// The artifact of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<Stored> {
        self.handle(self.table.get(name)?)
    }

    /// The artifact of this name, which must exist.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is none.
    pub fn require(&self, name: &str) -> Result<Stored> {
        let absent = || Error::not_found(format!("the checkpoint has no artifact {name:?}"));
        self.get(name).ok_or_else(absent)
    }

    /// The number of artifacts.
    pub fn len(&self) -> usize {
        self.table.size()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// Every artifact, in the order in which the names were first added.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Stored)> {
        let mut entries: Vec<_> = self.table.iter().collect();
        entries.sort_unstable_by_key(|(name, entry)| (entry.order, *name));
        (entries.into_iter()).filter_map(|(name, entry)| Some((&**name, self.handle(entry)?)))
    }

    fn handle(&self, entry: &Entry) -> Option<Stored> {
        let reader = self.reader.clone()?;
        Some(Stored {
            reader,
            entry: *entry,
            copy: None,
        })
    }
}

impl fmt::Debug for Artifacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
