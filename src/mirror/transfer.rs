//! Moving objects, several pieces at a time. Only the calling thread touches the root.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::{io, thread};

use bytes::Bytes;

use super::bucket::{Condition, Part};
use super::connection::Store;
use super::keys::Row;
use crate::error::AbortCheck;
use crate::store::{Digest, Incoming, Outgoing, Root, Workspace};
use crate::sys::sync;
use crate::{Error, Result};

/// How many pieces are in memory, and under way, at once.
const PARALLEL_PIECES: usize = 8;
/// S3 takes no more parts than this.
const MOST_PIECES: u64 = 10_000;

/// A stretch of an object.
struct Piece<'a> {
    row: &'a Row,
    number: usize,
    range: Range<u64>,
}

impl Piece<'_> {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    fn is_last(&self) -> bool {
        self.range.end == self.row.len
    }
}

/// An empty object has one empty piece.
fn pieces<'a>(store: &Store, rows: &'a [Row]) -> impl Iterator<Item = Piece<'a>> + use<'a> {
    let least = store.bucket.tuning().piece_bytes;
    rows.iter().flat_map(move |row| {
        let size = least.max(row.len.div_ceil(MOST_PIECES));
        let starts = (0..row.len.max(1)).step_by(size as usize).enumerate();
        starts.map(move |(number, start)| Piece {
            row,
            number,
            range: start..row.len.min(start.saturating_add(size)),
        })
    })
}

/// Runs each job on a thread of its own, [`PARALLEL_PIECES`] at a time, and passes the results on in order.
fn in_parallel<T: Send>(
    mut jobs: impl Iterator<Item = Result<impl FnOnce() -> Result<T> + Send>>,
    mut done: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let failed = |cause| Error::system("run a thread for the mirror", cause);
    let events = tracing::dispatcher::get_default(Clone::clone);
    thread::scope(|scope| {
        let mut running = VecDeque::new();
        loop {
            for job in jobs.by_ref().take(PARALLEL_PIECES - running.len()) {
                let thread = thread::Builder::new().name("stepkeep-piece".into());
                let (job, events) = (job?, &events);
                let job = move || tracing::dispatcher::with_default(events, job);
                running.push_back(thread.spawn_scoped(scope, job).map_err(failed)?);
            }
            let Some(oldest) = running.pop_front() else {
                return Ok(());
            };
            let panicked = |panic: Box<_>| failed(io::Error::other(sync::panic_message(&*panic)));
            done(oldest.join().map_err(panicked)??)?;
        }
    })
}

/// A put in parts. They are freed unless they were joined.
struct Parts<'a> {
    store: &'a Store,
    name: String,
    id: String,
    joined: std::sync::OnceLock<()>,
}

impl Drop for Parts<'_> {
    fn drop(&mut self) {
        if self.joined.get().is_none() {
            let key = self.store.address.key(&self.name);
            self.store.bucket.drop_parts(&key, &self.id);
        }
    }
}

impl<'a> Parts<'a> {
    fn begin(store: &'a Store, name: String) -> Result<Arc<Self>> {
        let id = store.call("write", &name, |bucket, key| bucket.begin_parts(key))?;
        let joined = Default::default();
        Ok(Arc::new(Self {
            store,
            name,
            id,
            joined,
        }))
    }

    fn put(&self, piece: &Piece, bytes: Bytes) -> Result<String> {
        let (number, offset) = (piece.number, piece.range.start);
        let Self {
            store, name, id, ..
        } = self;
        store.call("write", name, |b, key| {
            b.put_part(key, id, Part { number, offset }, bytes.clone())
        })
    }

    fn join(&self, receipts: Vec<String>) -> Result<()> {
        let Self {
            store, name, id, ..
        } = self;
        store.call("write", name, |b, key| b.join_parts(key, id, &receipts))?;
        self.joined.get_or_init(|| ());
        Ok(())
    }
}

/// Puts objects of `root` under their keys, and tells `arrived` of each. A damaged one never does.
pub(super) fn upload(
    store: &Store,
    root: &Root,
    rows: &[Row],
    mut arrived: impl FnMut(&Row),
) -> Result<()> {
    let mut reading: Option<(Outgoing, Option<Arc<Parts>>)> = None;
    let jobs = pieces(store, rows).map(|piece| {
        let name = piece.row.key.to_string();
        let (mut object, parts) = match reading.take() {
            Some(reading) => reading,
            None if piece.is_last() => (Outgoing::open(root, piece.row.object())?, None),
            None => (
                Outgoing::open(root, piece.row.object())?,
                Some(Parts::begin(store, name.clone())?),
            ),
        };
        let bytes = object.read(piece.len())?;
        reading = (!piece.is_last()).then(|| (object, parts.clone()));
        Ok(move || match parts {
            Some(parts) => Ok((Some((parts.put(&piece, bytes)?, parts)), piece)),
            None => store
                .call("write", &name, |b, key| {
                    b.put(key, bytes.clone(), Condition::Always)
                })
                .map(|_| (None, piece)),
        })
    });
    let mut receipts = Vec::new();
    in_parallel(jobs, |(part, piece)| {
        (store.progress)(piece.len());
        if let Some((receipt, parts)) = part {
            receipts.push(receipt);
            if piece.is_last() {
                parts.join(std::mem::take(&mut receipts))?;
            }
        }
        if piece.is_last() {
            arrived(piece.row);
        }
        Ok(())
    })
}

/// Puts objects into the writer's root, and returns those of which the mirror has no whole copy.
pub(super) fn download(
    store: &Store,
    into: &Workspace,
    rows: &[Row],
    abort: AbortCheck,
) -> Result<BTreeSet<Digest>> {
    let jobs = pieces(store, rows).map(|piece| {
        Ok(move || {
            let (name, range) = (piece.row.key.to_string(), piece.range.clone());
            match range.is_empty() {
                true => Ok((Bytes::new(), piece)),
                false => Ok((
                    store.call("read", &name, |b, key| b.get_range(key, range.clone()))?,
                    piece,
                )),
            }
        })
    });
    let (mut writing, mut lost): (Option<Incoming>, _) = (None, BTreeSet::new());
    in_parallel(jobs, |(bytes, piece)| {
        abort()?;
        (store.progress)(piece.len());
        let digest = piece.row.key.digest;
        let mut object = writing
            .take()
            .map_or_else(|| Incoming::create(into, digest), Ok)?;
        object.write(&bytes)?;
        match piece.is_last() {
            true => lost.extend((!object.finish()?).then_some(digest)),
            false => writing = Some(object),
        }
        Ok(())
    })?;
    Ok(lost)
}
