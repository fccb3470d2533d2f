//! What a commit is asked to store.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use hashlink::LinkedHashMap;

use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::format::gaps::{Cause, Gap};
use crate::store::format::index::Table;
use crate::store::format::version::Format;
use crate::store::lease::workspace::Temp;
use crate::store::root::Root;
use crate::sys::stream::{self, Joined, Part, Stream};
use crate::{Error, Result, limits};

/// Bytes in memory, as segments that are stored end to end.
#[derive(Clone, Default)]
pub(crate) struct Blob(pub(crate) Vec<Bytes>);

impl Blob {
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    pub(crate) fn digest(&self, root: &Root) -> Result<Digest> {
        crate::store::hashing::digest(&self.0, &|| root.check_abort())
    }

    /// The first `len` bytes in stretches of `stretch`, and the rest. Each is a list of pieces.
    pub(crate) fn split(&self, len: usize, stretch: usize) -> (Vec<Vec<&[u8]>>, Vec<&[u8]>) {
        let (mut stretches, mut rest, mut done) =
            (vec![Vec::new(); len.div_ceil(stretch)], Vec::new(), 0);
        for mut segment in self.0.iter().map(|segment| &segment[..]) {
            while done < len && !segment.is_empty() {
                let room = (stretch - done % stretch).min(len - done);
                let (piece, later) = segment.split_at(segment.len().min(room));
                stretches[done / stretch].push(piece);
                (segment, done) = (later, done + piece.len());
            }
            rest.extend(Some(segment).filter(|segment| !segment.is_empty()));
        }
        (stretches, rest)
    }

    /// A copy in one piece, which no one else can change.
    pub(crate) fn copy(&self, root: &Root) -> Result<Bytes> {
        stream::copy(self, &|| root.check_abort())
    }
}

impl Stream for Blob {
    fn len(&self) -> usize {
        Blob::len(self)
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        stream::read_across(&self.0, buffer, offset)
    }
}

impl<T: Into<Bytes>> From<T> for Blob {
    fn from(bytes: T) -> Self {
        Self(vec![bytes.into()])
    }
}

/// Where a commit finds some content.
#[derive(Clone)]
pub(crate) enum Source {
    /// In the caller's memory.
    Borrowed(Blob),
    /// In memory of our own.
    Owned(Blob),
    /// Read a piece at a time, as from an accelerator. Only a part of the state is ever lent.
    Streamed(Arc<dyn Stream>),
    File {
        path: PathBuf,
        /// Whether the file stays as it is until the commit is durable.
        frozen: bool,
        /// The digest that it must still have.
        expect: Option<Digest>,
    },
    /// In an object that is present, or that `spool` holds and has made durable.
    Placed {
        at: Location,
        spool: Option<Arc<Temp>>,
    },
    /// Content that could not be taken, and why. No commit succeeds until it is replaced.
    Refused(String),
}

impl Source {
    /// The caller's data, laid end to end.
    pub(crate) fn of_parts(parts: Vec<Part>) -> Self {
        match parts.iter().all(|part| matches!(part, Part::Memory(_))) {
            true => Self::Borrowed(Blob(
                parts.into_iter().filter_map(Part::in_memory).collect(),
            )),
            false => Self::Streamed(Arc::new(Joined(parts))),
        }
    }

    /// Where the content lies in the root, if it was given as a handle.
    pub(crate) fn handle(&self) -> Option<Location> {
        match self {
            Self::Placed { at, spool: None } => Some(*at),
            _ => None,
        }
    }

    /// Whether the caller may change it once the boundary has returned.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.borrowed_memory().is_some() || matches!(self, Self::File { frozen: false, .. })
    }

    /// The content, if it lies in memory that the caller may change once the boundary has returned.
    pub(crate) fn borrowed_memory(&self) -> Option<&dyn Stream> {
        match self {
            Self::Borrowed(blob) => Some(blob),
            Self::Streamed(stream) if !stream.is_lent() => Some(&**stream),
            _ => None,
        }
    }
}

/// How an artifact was given, which says what it means if a complete capture leaves it out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The job gave it away, and cannot list it until it gets a handle.
    HandedOver,
    /// A capture listed it, and the job may or may not have kept it.
    Captured,
    /// The job has kept it, and lists it for as long as it wants it.
    Retained,
}

#[derive(Clone)]
pub(crate) struct Put {
    pub(crate) source: Source,
    pub(crate) step: u64,
    pub(crate) origin: Origin,
    /// For memory that is still the caller's after a failed commit: its digest then.
    pub(crate) expect: Option<Digest>,
}

/// Changes to the artifacts of the head. Removals apply first.
#[derive(Clone, Default)]
pub(crate) struct Changes {
    /// Whether every artifact that is not put is removed.
    pub(crate) complete: bool,
    pub(crate) removed: BTreeSet<Arc<str>>,
    /// In the order in which the names were first given, so use `replace` and not `insert`.
    pub(crate) puts: LinkedHashMap<Arc<str>, Put>,
    /// From this gap's first cursor until the commit, the artifacts were not simply those of the
    /// steps before.
    pub(crate) gap: Option<Gap>,
}

impl Changes {
    /// Refuses a name or an artifact that no commit could store.
    pub(crate) fn check(&self) -> Result<()> {
        for (name, put) in &self.puts {
            limits::check_name("an artifact name", name)?;
            if let Source::Refused(why) = &put.source {
                return Err(Error::invalid(format!("artifact {name:?}: {why}")));
            }
        }
        Ok(())
    }

    /// Refuses changes that would leave `table` with too many artifacts.
    pub(super) fn check_count(&self, table: &Table) -> Result<()> {
        let removed = self.removed.iter().filter(|n| !self.puts.contains_key(*n));
        let gone = self.puts.keys().chain(removed);
        let kept = match self.complete {
            true => 0,
            false => table.size() - gone.filter(|name| table.contains_key(*name)).count(),
        };
        match kept + self.puts.len() {
            count if count > limits::ARTIFACTS => Err(Error::invalid(format!(
                "{count} artifacts are above the limit of {}; put several results into one \
                 artifact",
                limits::ARTIFACTS
            ))),
            _ => Ok(()),
        }
    }

    /// Forgets all changes so far, and starts from no artifacts.
    pub(crate) fn start_over(&mut self) {
        *self = Self {
            complete: true,
            ..Self::default()
        };
    }

    pub(crate) fn put(&mut self, name: &str, source: Source, step: u64) {
        self.puts.replace(
            name.into(),
            Put {
                source,
                step,
                origin: Origin::HandedOver,
                expect: None,
            },
        );
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.puts.remove(name);
        self.removed.insert(name.into());
    }

    /// Adds changes that were made after these. A complete map removes only what is durable,
    /// and none of the artifacts that still wait here.
    pub(crate) fn extend(&mut self, later: Self) {
        self.complete |= later.complete;
        for name in later.removed.iter().chain(later.puts.keys()) {
            if let Some(lost) = self.puts.get(name) {
                self.note_gap(lost.step + 1, Cause::Changed, name);
            }
        }
        if let Some(gap) = &later.gap {
            self.note_gap(gap.first, gap.cause, &gap.artifact);
        }
        later.removed.iter().for_each(|name| self.remove(name));
        for (name, put) in later.puts {
            self.puts.replace(name, put);
        }
    }

    pub(crate) fn note_gap(&mut self, first: u64, cause: Cause, artifact: &str) {
        if self.gap.as_ref().is_none_or(|known| first < known.first) {
            self.gap = Some(Gap::new(first, u64::MAX, cause, artifact));
        }
    }

    pub(crate) fn puts_mut(&mut self) -> impl Iterator<Item = &mut Put> {
        self.puts.values_mut()
    }

    /// What these changes make of a name, if they touch it. The inner `None` is a removal.
    pub(crate) fn get(&self, name: &str) -> Option<Option<&Put>> {
        let put = self.puts.get(name);
        (put.is_some() || self.complete || self.removed.contains(name)).then_some(put)
    }

    pub(crate) fn sources_mut(&mut self) -> impl Iterator<Item = &mut Source> {
        self.puts.values_mut().map(|put| &mut put.source)
    }
}

/// An object in memory, which is hashed once however many commits name it.
#[derive(Clone)]
pub(crate) struct Hashed {
    pub(crate) object: ObjectRef,
    pub(crate) bytes: Bytes,
}

impl From<Bytes> for Hashed {
    fn from(bytes: Bytes) -> Self {
        let object = ObjectRef::of(&bytes);
        Self { object, bytes }
    }
}

/// One commit, before it is stored.
#[derive(Default)]
pub(crate) struct Draft {
    pub(crate) cursor: u64,
    pub(crate) format: Format,
    /// Goes into the manifest as it is.
    pub(crate) notes: serde_json::Value,
    /// The continuation, and its large parts, each of which gets an object of its own.
    pub(crate) body: Blob,
    pub(crate) parts: Vec<Source>,
    pub(crate) changes: Changes,
    pub(crate) log: Vec<Hashed>,
    /// How many steps a fork took over. They may not change the artifacts again.
    pub(crate) reused: u64,
    /// Whether to check that the objects carried over are still there.
    pub(crate) check_carried: bool,
}

impl Draft {
    /// Fails if a part has changed while it was read.
    pub(super) fn confirm(&self) -> Result<()> {
        self.parts.iter().try_for_each(|part| match part {
            Source::Streamed(stream) => stream.confirm(),
            _ => Ok(()),
        })
    }

    /// The parts, then the artifacts.
    pub(crate) fn sources_mut(&mut self) -> impl Iterator<Item = &mut Source> {
        self.parts.iter_mut().chain(self.changes.sources_mut())
    }
}
