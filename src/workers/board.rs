//! The handle to a board.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::process::forks;
use super::shared::file;
use super::shared::layout::SharedMemory;
use super::shared::slot::Slot;
use crate::sys::host::{Host, OsHost};
use crate::{Error, Result};

const MAX_SLOTS: usize = 4096;

/// Slots in shared memory, which any thread or process of the same user can attach to.
///
/// Clones are the same handle. The default is no board, on which every call does nothing. The
/// process that created a board owns it, and removes it when it closes or drops its last clone.
#[derive(Clone, Default)]
pub struct Board(Option<Arc<Attached>>);

struct Attached {
    name: String,
    path: PathBuf,
    memory: Arc<SharedMemory>,
    /// The one that this handle registers workers in.
    generation: AtomicU64,
    /// For the owner, its count of forks.
    owner: Option<u64>,
    closed: AtomicBool,
}

impl Board {
    /// Makes a board under a new name, with 1 to 4,096 slots. It also removes the boards that this
    /// user's killed processes left.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `slots` is out of range, and [`Error::Storage`] if the shared memory
    /// cannot be made.
    pub fn create(slots: usize) -> Result<Self> {
        Self::create_named(&format!("{:016x}", random()?), slots)
    }

    /// Makes a board with 1 to 4,096 slots, under a name that other programs can know beforehand.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `slots` is out of range, or the name is taken or is not 1 to 100
    /// letters, digits, dots, dashes and underscores. [`Error::Storage`] if the shared memory
    /// cannot be made.
    pub fn create_named(name: &str, slots: usize) -> Result<Self> {
        if !(1..=MAX_SLOTS).contains(&slots) {
            return Err(Error::invalid(format!(
                "a board has 1 to {MAX_SLOTS} slots, not {slots}"
            )));
        }
        let path = file::path_of(name)?;
        let memory = file::create(&path, slots, random()?)?;
        Ok(Self::of(name, path, memory, 1, Some(forks())))
    }

    /// Opens a board by its name, in its present generation, or by its [address](Board::address).
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if this machine has no such board. [`Error::Invalid`] if the name is
    /// malformed, or the file is not this user's board. [`Error::Storage`] if it cannot be opened.
    pub fn attach(address: &str) -> Result<Self> {
        let parts = address.split_once('@');
        let parts = parts.and_then(|(name, generation)| Some((name, generation.parse().ok()?)));
        let (name, generation) = parts.unzip();
        let name = name.unwrap_or(address);
        let path = file::path_of(name)?;
        let (_, memory) = file::open(&path)?;
        let generation = generation.map_or(memory.generation(), |asked: u64| {
            asked.min(memory.generation())
        });
        Ok(Self::of(name, path, memory, generation, None))
    }

    fn of(
        name: &str,
        path: PathBuf,
        memory: SharedMemory,
        generation: u64,
        owner: Option<u64>,
    ) -> Self {
        Self(Some(Arc::new(Attached {
            name: name.into(),
            path,
            generation: AtomicU64::new(generation),
            memory: Arc::new(memory),
            owner,
            closed: AtomicBool::new(false),
        })))
    }

    /// Whether there is a board, and its owner has not closed it.
    pub fn is_open(&self) -> bool {
        self.memory().is_some_and(|memory| memory.generation() != 0)
    }

    /// What to give to [`Board::attach`]. With no board it is empty.
    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("", |board| &board.name)
    }

    /// The name with this handle's generation. A worker that attaches by it after a
    /// [reset](Board::reset) cannot register.
    pub fn address(&self) -> String {
        (self.0.as_ref()).map_or(String::new(), |board| {
            format!("{}@{}", board.name, self.generation())
        })
    }

    /// How many workers can have a slot.
    pub fn slots(&self) -> usize {
        self.memory().map_or(0, |memory| memory.slots())
    }

    /// Starts a new generation, for a pool that is built anew. Every slot and lock is freed, and
    /// no earlier worker can write. Nor can one register through a handle that was attached, or
    /// inherited by a fork, before now.
    pub fn reset(&self) {
        let Some(board) = &self.0 else { return };
        let (generation, next) = (&board.memory.header().generation, |now| {
            (now != 0).then(|| now + 1)
        });
        // SeqCst: see `SharedMemory::generation`.
        if let Ok(last) = generation.fetch_update(Ordering::SeqCst, Ordering::SeqCst, next) {
            board.memory.all_slots().iter().for_each(Slot::evict_guest);
            board.generation.store(last + 1, Ordering::SeqCst);
        }
    }

    /// In the owner, removes the board. Anywhere else it does nothing.
    pub fn close(&self) {
        self.0.iter().for_each(|board| board.close());
    }

    pub(super) fn memory(&self) -> Option<&Arc<SharedMemory>> {
        self.0.as_ref().map(|board| &board.memory)
    }

    pub(super) fn generation(&self) -> u64 {
        (self.0.as_ref()).map_or(0, |board| board.generation.load(Ordering::SeqCst))
    }
}

impl Attached {
    fn close(&self) {
        // Only once: the name may be another board's by a second time.
        if self.owner == Some(forks()) && !self.closed.swap(true, Ordering::Relaxed) {
            file::close(&self.path, &self.memory);
        }
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.close();
    }
}

fn random() -> Result<u64> {
    let bits = OsHost::new().random();
    Ok(bits.map_err(|cause| Error::system("name a board", cause))? as u64)
}

impl fmt::Debug for Board {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Board").field(&self.name()).finish()
    }
}
