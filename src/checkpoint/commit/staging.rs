//! Making what a job hands over safe from later changes, within a budget of memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use crate::Result;
use crate::checkpoint::config::budget::Budget;
use crate::limits::SMALL_BYTES;
use crate::store::{Blob, Changes, Draft, Root, Source, Writer};
use crate::sys::buffer::{Buffer, HUGE_PAGE};
use crate::sys::stream::{self, Stream};

/// How much one thread copies at a time.
const COPY_BYTES: usize = 2 << 20;

/// One buffer that every background commit copies into. Memory that was written before takes a
/// copy several times faster than fresh memory does.
pub(crate) struct Staging {
    budget: Budget,
    buffer: Option<Arc<Buffer>>,
    /// How much of the buffer was ever written, and so takes memory.
    touched: usize,
    /// The size of the copies outside the buffer, which wait for a commit or are in one.
    kept: Arc<AtomicUsize>,
}

/// A copy that counts against the budget for as long as it lives.
struct Kept(Bytes, Arc<AtomicUsize>);

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let len = std::mem::take(&mut self.0).len();
        self.1.fetch_sub(len, Ordering::SeqCst);
    }
}

/// Lets `Bytes` keep the buffer alive.
struct Lent(Arc<Buffer>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Staging {
    pub(crate) fn new(budget: Budget) -> Self {
        Self {
            budget,
            buffer: None,
            touched: 0,
            kept: Arc::default(),
        }
    }

    /// The budget, less the copies outside the buffer.
    fn room(&mut self) -> usize {
        let budget = *self.budget.wish.insert(self.budget.bytes());
        budget.saturating_sub(self.kept.load(Ordering::SeqCst))
    }

    /// Copies artifacts that must wait for a later commit, as far as the budget goes.
    pub(crate) fn keep(&mut self, changes: &mut Changes, root: &Root) {
        for source in changes.sources_mut() {
            if let Some(memory) = source.borrowed_memory()
                && self.touched + memory.len() <= self.room()
                && let Ok(copy) = stream::copy(memory, &|| root.check_abort())
            {
                self.kept.fetch_add(copy.len(), Ordering::SeqCst);
                *source = Source::Owned(Bytes::from_owner(Kept(copy, self.kept.clone())).into());
            }
        }
    }

    /// Ends the draft's use of the caller's memory and files: what fits the budget is copied, and
    /// the rest is written now, straight from where it lies. Returns `false` if the draft has to be
    /// committed before the boundary returns instead.
    pub(super) fn detach(&mut self, draft: &mut Draft, writer: &mut Writer) -> Result<bool> {
        let budget = self.room();
        // The body cannot be written ahead: its object begins with the digests of the parts.
        let mut needed = draft.body.len();
        let to_disk = |source: &mut Source| match source.borrowed_memory() {
            Some(memory) if place(needed, memory).end <= budget => {
                needed = place(needed, memory).end;
                false
            }
            _ => source.is_borrowed(),
        };
        let to_disk: Vec<_> = draft.sources_mut().map(to_disk).collect();
        if needed > budget || !self.reserve(needed, budget) {
            return Ok(false);
        }
        if to_disk.contains(&true) {
            writer.spool(draft, &to_disk)?;
        }
        self.touched = self.touched.max(needed);
        Ok(self.copy(draft, writer).is_some())
    }

    fn reserve(&mut self, needed: usize, budget: usize) -> bool {
        match self.buffer.as_mut().map(Arc::get_mut) {
            // It still holds the artifacts of a commit that failed.
            Some(None) => return false,
            Some(Some(buffer)) if buffer.len() >= needed => return true,
            // Freed first, so that the two never add up.
            _ => (self.buffer, self.touched) = (None, 0),
        }
        // Room to grow, so that a capture that creeps up does not get fresh memory each time.
        // Pages that are never written cost nothing.
        let len = needed.saturating_mul(2).min(budget);
        // Only a whole number of huge pages begins at one.
        let len = if len < HUGE_PAGE {
            len
        } else {
            len.next_multiple_of(HUGE_PAGE)
        };
        let buffer = Buffer::paged(len).or_else(|_| Buffer::paged(needed));
        self.buffer = buffer.ok().map(Arc::new);
        self.buffer.is_some()
    }

    fn copy(&mut self, draft: &mut Draft, writer: &Writer) -> Option<()> {
        let shared = self.buffer.as_mut()?;
        let puts = draft.changes.puts.values().map(|put| &put.source);
        let borrowed = (draft.parts.iter().chain(puts)).filter_map(Source::borrowed_memory);
        let (mut free, mut end) = (&mut Arc::get_mut(shared)?[..], 0);
        let (mut places, mut copies) = (Vec::new(), Vec::new());
        for memory in std::iter::once(&draft.body as &dyn Stream).chain(borrowed) {
            let place = place(end, memory);
            free.split_off_mut(..place.start - end)?;
            let pieces = free.split_off_mut(..place.len())?.chunks_mut(COPY_BYTES);
            let starts = (0..).step_by(COPY_BYTES);
            copies.extend(
                pieces
                    .zip(starts)
                    .map(|(piece, start)| (piece, memory, start)),
            );
            end = place.end;
            places.push(place);
        }
        let root = writer.root();
        let copy = |copies: &mut [(&mut [u8], &dyn Stream, usize)]| {
            for (piece, memory, start) in copies {
                root.check_abort()?;
                memory.read_at(piece, *start)?;
            }
            Ok(())
        };
        // As many pieces to a task as make up its size, on average.
        let each = copies
            .len()
            .div_ceil(end.div_ceil(COPY_BYTES).max(1))
            .max(1);
        writer
            .hashers()
            .try_map(copies.chunks_mut(each).collect(), copy)
            .ok()?;

        let copied = Bytes::from_owner(Lent(shared.clone()));
        let mut copied = places
            .into_iter()
            .map(|place| Blob::from(copied.slice(place)));
        draft.body = copied.next()?;
        for source in draft
            .sources_mut()
            .filter(|source| source.borrowed_memory().is_some())
        {
            *source = Source::Owned(copied.next()?);
        }
        Some(())
    }
}

/// Where content goes in the buffer, after `end` bytes. If it is large it starts on a page, so that
/// the disk can take it from there.
fn place(end: usize, content: &dyn Stream) -> Range<usize> {
    let start = if content.len() < SMALL_BYTES {
        end
    } else {
        end.next_multiple_of(4096)
    };
    start..start + content.len()
}
