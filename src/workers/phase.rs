//! The phases of a job: ours, and those that a program names.

use std::sync::atomic::Ordering;

use super::board::Board;
use super::shared::layout::{PHASES, SharedMemory, checksum};
use crate::{Error, Result};

/// In the order of their numbers, from 1.
const NAMES: [&str; 6] = [
    "running",
    "querying cache",
    "compiling",
    "capturing",
    "committing",
    "restoring",
];
/// The numbers below this are kept for stepkeep.
const FIRST_NAMED: u16 = 64;
const NAME_BYTES: usize = 64;

/// What a job is busy with. [`Board::phase`] names more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Phase(u16);

impl Phase {
    /// 1: the job's own work. A job starts in it.
    pub const RUNNING: Self = Self(1);
    /// 2: looking for an earlier result.
    pub const QUERYING_CACHE: Self = Self(2);
    /// 3: building a kernel.
    pub const COMPILING: Self = Self(3);
    /// 4: taking a job's state for a checkpoint.
    pub const CAPTURING: Self = Self(4);
    /// 5: writing a checkpoint, or waiting for that.
    pub const COMMITTING: Self = Self(5);
    /// 6: verifying and loading a checkpoint.
    pub const RESTORING: Self = Self(6);

    /// The numbers of the constants never change. Those of named phases hold on one board.
    pub fn number(self) -> u16 {
        self.0
    }
}

impl Board {
    /// The phase of this name, which is the same in every process on the board. A name has up
    /// to 64 bytes, and a board has room for 128.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the name is empty or too long, or the board has no room for it.
    pub fn phase(&self, name: &str) -> Result<Phase> {
        if let Some(position) = NAMES.iter().position(|ours| *ours == name) {
            return Ok(Phase(position as u16 + 1));
        }
        if !(1..=NAME_BYTES).contains(&name.len()) {
            return Err(Error::invalid(format!(
                "a phase's name has 1 to {NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        let Some(memory) = self.memory() else {
            return Ok(Phase::RUNNING);
        };
        let sum = checksum(name.as_bytes());
        for (note, number) in memory.header().phases.iter().zip(FIRST_NAMED..) {
            // Relaxed: all who find this sum write the same bytes under it.
            let free = |found| (found == 0).then_some(sum);
            match note
                .sum
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, free)
            {
                Err(other) if other != sum => {}
                _ => {
                    note.write(name.as_bytes());
                    return Ok(Phase(number));
                }
            }
        }
        Err(Error::invalid(format!(
            "the board has no room for the phase {name:?}: {PHASES} are named already; reuse a \
             few names, with no step numbers in them"
        )))
    }
}

/// `None` for an idle worker.
pub(super) fn name_of(number: u16, memory: &SharedMemory) -> Option<String> {
    let ours = NAMES.get(usize::from(number.checked_sub(1)?));
    let named = || {
        let position = usize::from(number.checked_sub(FIRST_NAMED)?);
        String::from_utf8(memory.header().phases.get(position)?.read()?).ok()
    };
    let name = ours.map(|name| name.to_string()).or_else(named);
    Some(name.unwrap_or_else(|| format!("phase {number}")))
}
