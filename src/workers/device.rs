//! Taking turns on a device.
//!
//! A lock holds its holder's ticket, and counts as held only while that tenancy lasts. So freeing
//! a slot frees its locks in the same instant, and the ticket left behind tells the next holder.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::board::Board;
use super::process::now_ms;
use super::shared::layout::{DEVICES, Device, SharedMemory};
use super::shared::slot::{Slot, Ticket};
use super::worker::{Registration, Worker};
use crate::{Error, Result};

const HANDLE_BYTES: usize = 256;
const POLL: Duration = Duration::from_millis(1);
/// A waiter that has not looked for this long loses its place: it may be paused, or dead.
const PLACE_KEPT_MS: u64 = 200;

/// What was published of a device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedDevice {
    /// The size of the shared memory on it, in bytes.
    pub size: u64,
    /// What opens that memory in another process, such as a CUDA IPC handle.
    pub handle: Vec<u8>,
}

fn device(memory: &SharedMemory, index: usize) -> Result<&Device> {
    memory.header().devices.get(index).ok_or_else(|| {
        Error::invalid(format!(
            "a board has devices 0 to {}, not {index}",
            DEVICES - 1
        ))
    })
}

impl Board {
    /// Publishes a device's size, and a handle of up to 256 bytes. Devices count from 0 to 31.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the index or the handle is too large.
    pub fn publish_device(&self, index: usize, size: u64, handle: &[u8]) -> Result<()> {
        if handle.len() > HANDLE_BYTES {
            return Err(Error::invalid(format!(
                "a device's handle has up to {HANDLE_BYTES} bytes, not {}",
                handle.len()
            )));
        }
        if let Some(memory) = self.memory() {
            let bytes = [&size.to_le_bytes(), handle].concat();
            device(memory, index)?.published.write(&bytes);
        }
        Ok(())
    }

    /// What was last published of a device. It is `None` in the instant that this is replaced.
    pub fn device(&self, index: usize) -> Option<SharedDevice> {
        let bytes = device(self.memory()?, index).ok()?.published.read()?;
        let (size, handle) = bytes.split_first_chunk()?;
        Some(SharedDevice {
            size: u64::from_le_bytes(*size),
            handle: handle.into(),
        })
    }
}

/// A worker's turn on a device, until it is dropped.
#[derive(Debug)]
#[must_use = "the lock is released when this is dropped"]
pub struct DeviceLock {
    worker: Worker,
    index: usize,
    taken_over: bool,
}

impl Worker {
    /// Waits for a device's lock, behind those who asked earlier. Returns `None` if `timeout` has
    /// passed; asking again at once keeps the place. With no board the lock is given at once.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the index is above 31, or the worker has no slot or holds this lock
    /// already.
    pub fn lock_device(&self, index: usize, timeout: Duration) -> Result<Option<DeviceLock>> {
        let lock = |taken_over| DeviceLock {
            worker: self.clone(),
            index,
            taken_over,
        };
        let Some(seat) = self.seat() else {
            return Ok(Some(lock(false)));
        };
        let (device, slots) = (device(&seat.memory, index)?, seat.memory.all_slots());
        let ((ours, ticket), began) = (seat.place(), Instant::now());
        self.check_registered()?;
        let place = place_of(ours, index).unwrap_or_else(|| device.queue.fetch_add(1, Relaxed));
        loop {
            // SeqCst: the lock also orders what its holders do to other shared memory.
            let holder = Ticket(device.holder.load(SeqCst));
            if holder == ticket {
                return Err(Error::invalid(format!(
                    "this worker holds device {index} already; release it before locking it again"
                )));
            }
            let is_taken =
                (slots.get(holder.index())).is_some_and(|slot| slot.is_occupied_by(holder));
            let is_ahead = |slot| place_of(slot, index).is_some_and(|theirs| theirs < place);
            if !is_taken
                && !slots[..seat.memory.slots()].iter().any(is_ahead)
                && (device
                    .holder
                    .compare_exchange(holder.0, ticket.0, SeqCst, SeqCst))
                .is_ok()
            {
                wait_in(ours, [0; 3]);
                return Ok(Some(lock(holder.0 != 0)));
            }
            wait_in(ours, [index as u64 + 1, place, now_ms()]);
            if began.elapsed() >= timeout {
                return Ok(None);
            }
            std::thread::sleep(POLL);
            self.check_registered()?;
        }
    }

    fn check_registered(&self) -> Result<()> {
        let why = match self.registration() {
            Registration::Slot(_) => return Ok(()),
            Registration::Full => "the board is full",
            _ => "it left or was taken for dead, or the board was reset or closed",
        };
        Err(Error::invalid(format!(
            "this worker has no slot, so it cannot lock a device: {why}"
        )))
    }
}

// Relaxed in both: the queue only makes turns fair, and the holder's word alone makes them safe.
fn wait_in(slot: &Slot, values: [u64; 3]) {
    for (word, value) in slot.waiting.iter().zip(values) {
        word.store(value, Relaxed);
    }
}

fn place_of(slot: &Slot, index: usize) -> Option<u64> {
    let [device, place, looked] = slot.waiting.each_ref().map(|word| word.load(Relaxed));
    (device == index as u64 + 1 && now_ms().abs_diff(looked) < PLACE_KEPT_MS).then_some(place)
}

impl DeviceLock {
    /// Whether the last holder never released it, so that its work on the device may be half done.
    pub fn was_taken_over(&self) -> bool {
        self.taken_over
    }

    /// Whether it is still this worker's. One that was paused and taken for dead has lost it, and
    /// must not trust what it has read from the device.
    pub fn is_held(&self) -> bool {
        matches!(
            self.worker.registration(),
            Registration::Slot(_) | Registration::NoBoard
        )
    }

    /// Releases the lock, and returns whether it was held to the end.
    pub fn release(self) -> bool {
        self.is_held()
    }
}

impl Drop for DeviceLock {
    fn drop(&mut self) {
        // A lock that was lost keeps the ticket, so that the next holder is told.
        if let Some(seat) = self.worker.seat().filter(|_| self.is_held()) {
            let holder = &seat.memory.header().devices[self.index].holder;
            let _ = holder.compare_exchange(seat.place().1.0, 0, SeqCst, SeqCst);
        }
    }
}
