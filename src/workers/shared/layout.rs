//! What lies in a board's shared memory. All of it is atomic words, and all zeros is empty.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;

use super::slot::Slot;
use crate::Digest;

/// The first word. Its last byte is the version of this layout.
pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"SKBOARD1");
pub(crate) const PHASES: usize = 128;
pub(crate) const DEVICES: usize = 32;
/// How many workers beyond the slots can have a job timed at once.
const SPARES: usize = 256;

#[repr(C, align(64))]
pub(crate) struct Header {
    pub(crate) magic: AtomicU64,
    /// Tells this board from an earlier one of its name.
    pub(crate) id: AtomicU64,
    /// Counts from 1, and is 0 once the board is closed.
    pub(crate) generation: AtomicU64,
    pub(crate) owner: [AtomicU64; 3],
    pub(crate) phases: [Note<8>; PHASES],
    pub(crate) devices: [Device; DEVICES],
}

#[repr(C, align(64))]
pub(crate) struct Device {
    /// The [`Ticket`](super::slot::Ticket) of the lock's holder, or 0.
    pub(crate) holder: AtomicU64,
    /// The next place in the queue for the lock.
    pub(crate) queue: AtomicU64,
    /// The size, then the handle.
    pub(crate) published: Note<34>,
}

/// A few bytes under their checksum, so that a reader takes them whole or not at all.
#[repr(C)]
pub(crate) struct Note<const WORDS: usize> {
    pub(crate) sum: AtomicU64,
    len: AtomicU64,
    words: [AtomicU64; WORDS],
}

/// It is never 0.
pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    word(&Digest::of(bytes).as_bytes()[..8]).max(1)
}

fn word(bytes: &[u8]) -> u64 {
    (bytes.iter().rev()).fold(0, |word, byte| word << 8 | u64::from(*byte))
}

// Relaxed throughout: the checksum stands in for any ordering.
impl<const WORDS: usize> Note<WORDS> {
    pub(crate) fn write(&self, bytes: &[u8]) {
        for (target, bytes) in self.words.iter().zip(bytes.chunks(8)) {
            target.store(word(bytes), Ordering::Relaxed);
        }
        self.len.store(bytes.len() as u64, Ordering::Relaxed);
        self.sum.store(checksum(bytes), Ordering::Relaxed);
    }

    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        let words = self.words.iter().map(|word| word.load(Ordering::Relaxed));
        let len = self.len.load(Ordering::Relaxed) as usize;
        let bytes: Vec<_> = words.flat_map(u64::to_le_bytes).take(len).collect();
        (checksum(&bytes) == self.sum.load(Ordering::Relaxed)).then_some(bytes)
    }
}

/// A mapped board: the header, the slots, and the spare slots.
pub(crate) struct SharedMemory {
    map: MmapRaw,
    slots: usize,
}

impl SharedMemory {
    pub(crate) fn size(slots: usize) -> usize {
        size_of::<Header>() + (slots + SPARES) * size_of::<Slot>()
    }

    /// `None` if no board has this file's length.
    pub(crate) fn map(file: &File) -> io::Result<Option<Self>> {
        let len = file.metadata()?.len() as usize;
        let slots = len.saturating_sub(Self::size(0)) / size_of::<Slot>();
        if len != Self::size(slots) {
            return Ok(None);
        }
        let map = memmap2::MmapOptions::new().len(len).map_raw(file)?;
        Ok(Some(Self { map, slots }))
    }

    pub(crate) fn header(&self) -> &Header {
        // SAFETY: the map is page-aligned, longer than a header and lives as long as `self`.
        // A header is only atomics, for which any bits are valid and any writer is allowed.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// The slots, then the spares.
    pub(crate) fn all_slots(&self) -> &[Slot] {
        // SAFETY: as for the header, whose size is a multiple of a slot's alignment. `map`
        // checked that this many follow it.
        unsafe {
            let first = self.map.as_ptr().add(size_of::<Header>()).cast();
            std::slice::from_raw_parts(first, self.slots + SPARES)
        }
    }

    pub(crate) fn slots(&self) -> usize {
        self.slots
    }

    pub(crate) fn generation(&self) -> u64 {
        // SeqCst: of a reset and a registration that race, at least one sees the other.
        self.header().generation.load(Ordering::SeqCst)
    }
}
