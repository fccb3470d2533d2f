//! Registering on a board, and reporting to it.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::board::Board;
use super::phase::Phase;
use super::process::{Member, forks, now_ms};
use super::shared::layout::SharedMemory;
use super::shared::slot::{RESIDENT, Record, Slot, Ticket};

pub(super) const BEAT_EVERY: Duration = Duration::from_millis(250);

thread_local! {
    /// This thread's workers, one for each board.
    static REGISTERED: RefCell<Vec<Worker>> = const { RefCell::new(Vec::new()) };
}

/// Reports one thread's jobs. No call takes a lock or fails; without a slot, it does nothing.
///
/// Clones write to the same slot. A forked child's copy does not, so the child registers itself.
#[derive(Clone, Default)]
pub struct Worker(Option<Arc<Seat>>);

/// Where a [`Worker`] stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Registration {
    /// It has the slot of this number.
    Slot(usize),
    /// The board was full. Its jobs are reported by their duration alone.
    Full,
    /// It left or was taken for dead, or the board was reset or closed.
    Ended,
    /// There is no board.
    NoBoard,
}

pub(super) struct Seat {
    pub(super) memory: Arc<SharedMemory>,
    member: Member,
    generation: u64,
    forks: u64,
    has_slot: bool,
    /// A [`Ticket`], or 0. A worker with no slot has one for a spare, while it has a job.
    ticket: AtomicU64,
}

impl Board {
    /// Gives the calling thread a slot, or the one that it has, and starts a thread that beats for
    /// it. The slot is freed by [`Worker::leave`], or when the thread and all clones have gone.
    pub fn register(&self) -> Worker {
        let id = |memory: &SharedMemory| memory.header().id.load(Ordering::Relaxed);
        let Some(board) = self.memory().map(|memory| id(memory)) else {
            return Worker::default();
        };
        let find = |workers: &RefCell<Vec<Worker>>| {
            let workers = &mut *workers.borrow_mut();
            workers.retain(|worker| worker.registration() != Registration::Ended);
            let is_here = |worker: &&Worker| worker.seat().is_some_and(|s| id(&s.memory) == board);
            workers.iter().find(is_here).cloned().unwrap_or_else(|| {
                let worker = self.join();
                workers.push(worker.clone());
                worker
            })
        };
        // It fails only while the thread is ending.
        REGISTERED.try_with(find).unwrap_or_else(|_| self.join())
    }

    /// A new worker, which belongs to no thread.
    pub(super) fn join(&self) -> Worker {
        self.join_in(self.generation())
    }

    /// A new worker for a run's loop, which keeps its slot until the board is closed.
    pub(crate) fn reside(&self) -> Worker {
        self.join_in(RESIDENT)
    }

    fn join_in(&self, generation: u64) -> Worker {
        let Some(memory) = self.memory() else {
            return Worker::default();
        };
        let mut seat = Seat {
            memory: memory.clone(),
            member: Member::current(),
            generation,
            forks: forks(),
            has_slot: false,
            ticket: AtomicU64::new(0),
        };
        if let Some(ticket) = seat.claim(0..memory.slots()) {
            let memory = memory.clone();
            let beat = move || {
                while memory.all_slots()[ticket.index()].beat(ticket, now_ms()) {
                    std::thread::sleep(BEAT_EVERY);
                }
            };
            let thread = std::thread::Builder::new().name("stepkeep-beat".into());
            seat.has_slot = true;
            if thread.spawn(beat).is_err() {
                // With no heartbeat it would be taken for dead.
                seat.vacate();
            }
        }
        Worker(Some(Arc::new(seat)))
    }
}

impl Seat {
    fn is_current(&self) -> bool {
        let now = self.memory.generation();
        self.forks == forks() && now != 0 && [now, RESIDENT].contains(&self.generation)
    }

    fn claim(&self, mut among: std::ops::Range<usize>) -> Option<Ticket> {
        self.is_current().then_some(())?;
        let (slots, now) = (self.memory.all_slots(), now_ms());
        let ticket = among.find_map(|i| slots[i].claim(i, self.member, self.generation, now))?;
        // Relaxed, here and below: the slot's own state orders all else.
        self.ticket.store(ticket.0, Ordering::Relaxed);
        // A reset may have passed this slot before it was claimed.
        if !self.is_current() {
            self.vacate();
        }
        Some(ticket)
    }

    pub(super) fn place(&self) -> (&Slot, Ticket) {
        let ticket = Ticket(self.ticket.load(Ordering::Relaxed));
        (&self.memory.all_slots()[ticket.index()], ticket)
    }

    fn vacate(&self) {
        if self.forks == forks() {
            let (slot, ticket) = self.place();
            slot.evict(ticket);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.vacate();
    }
}

impl Worker {
    /// Where this worker stands now.
    pub fn registration(&self) -> Registration {
        let Some(seat) = self.seat() else {
            return Registration::NoBoard;
        };
        let (slot, ticket) = seat.place();
        match (seat.is_current(), seat.has_slot) {
            (true, true) if slot.is_occupied_by(ticket) => Registration::Slot(ticket.index()),
            (true, false) => Registration::Full,
            _ => Registration::Ended,
        }
    }

    /// Begins a job, in [`Phase::RUNNING`] and with no progress.
    pub fn start_job(&self, job: u64) {
        let Some(seat) = self.seat().filter(|seat| seat.is_current()) else {
            return;
        };
        if !seat.has_slot {
            seat.vacate();
            seat.claim(seat.memory.slots()..seat.memory.all_slots().len());
        }
        let ((slot, ticket), now) = (seat.place(), now_ms());
        slot.update(ticket, |record| {
            *record = Record {
                job: Some(job),
                phase: Phase::RUNNING.number(),
                job_began: now,
                phase_began: now,
                progress: 0,
                advanced: now,
            }
        });
    }

    /// Enters a phase, which counts as progress. Entering the present one changes nothing.
    pub fn set_phase(&self, phase: Phase) {
        self.update(|record, now| {
            if record.phase == 0 {
                record.job_began = now;
            }
            if std::mem::replace(&mut record.phase, phase.number()) != phase.number() {
                (record.phase_began, record.advanced) = (now, now);
            }
        });
    }

    /// Says that the job has advanced.
    pub fn tick(&self) {
        self.update(|record, now| {
            record.progress = record.progress.wrapping_add(1);
            record.advanced = now;
        });
    }

    /// Ends the job. An idle worker is never stalled.
    pub fn clear(&self) {
        match self.seat() {
            Some(seat) if !seat.has_slot => seat.vacate(),
            _ => self.update(|record, advanced| {
                *record = Record {
                    advanced,
                    ..Record::default()
                }
            }),
        }
    }

    /// Frees the slot.
    pub fn leave(&self) {
        self.seat().into_iter().for_each(Seat::vacate);
        let is_other = |other: &Self| {
            other.seat().map(std::ptr::from_ref) != self.seat().map(std::ptr::from_ref)
        };
        let _ = REGISTERED.try_with(|workers| workers.borrow_mut().retain(is_other));
    }

    pub(super) fn seat(&self) -> Option<&Seat> {
        self.0.as_deref()
    }

    fn update(&self, change: impl FnOnce(&mut Record, u64)) {
        if let Some(seat) = self
            .seat()
            .filter(|seat| seat.has_slot && seat.is_current())
        {
            let ((slot, ticket), now) = (seat.place(), now_ms());
            slot.update(ticket, |record| change(record, now));
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.registration()).finish()
    }
}
