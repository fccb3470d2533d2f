//! Commits that keep references to the state's large values, and read them behind the next step.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use crate::store::Source;
use crate::sys::stream::{Part, Stream};
use crate::sys::sync::lock;
use crate::{Error, Result};

/// Where a commit finds a part of the state. With `borrows`, memory is not copied first.
pub(super) fn source(part: Part, borrows: bool) -> Source {
    match part {
        Part::Memory(bytes) if borrows => Source::Streamed(Arc::new(Held {
            len: bytes.len(),
            bytes: Mutex::new(bytes),
        })),
        Part::Memory(bytes) => Source::Borrowed(bytes.into()),
        Part::Streamed(stream) => Source::Streamed(stream),
    }
}

/// Memory that cannot change while it is held: a job that writes to its tensor gets a copy first.
struct Held {
    len: usize,
    bytes: Mutex<Bytes>,
}

impl Stream for Held {
    fn len(&self) -> usize {
        self.len
    }

    fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<()> {
        let bytes = lock(&self.bytes).clone();
        let piece = bytes.get(offset..offset + buffer.len());
        buffer.copy_from_slice(piece.ok_or_else(|| Error::internal("a part was read too late"))?);
        Ok(())
    }

    fn is_lent(&self) -> bool {
        true
    }

    fn release(&self) {
        *lock(&self.bytes) = Bytes::new();
    }
}
