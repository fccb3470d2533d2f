//! One worker's place on a board.
//!
//! A writer fills the record that readers are not using, and then flips to it, so a writer that
//! is paused or killed halfway holds up no reader. A slot that is taken away in the middle of a
//! write is given to no one else until that write has ended, or its process has.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::workers::process::{Member, is_unused};

// The bits of a slot's state, from the lowest.
const PID: u64 = (1 << 22) - 1;
const NEXT_TENANT: u64 = 1 << 22;
const TENANT: u64 = ((1 << 20) - 1) * NEXT_TENANT;
const TAKEN: u64 = 1 << 42;
const WRITING: u64 = 1 << 43;
/// The tenant has said who it is.
const READY: u64 = 1 << 44;
/// The version is at the top, where it wraps without harm.
const NEXT_VERSION: u64 = 1 << 45;

/// A heartbeat has the tenant above these bits, so that no former tenant can beat.
const BEAT_MS: u64 = (1 << 44) - 1;

/// The generation of a run's own worker, which outlasts resets and silence.
pub(crate) const RESIDENT: u64 = u64::MAX;

/// How often a write waits for another thread's, through the same handle, before it is dropped.
const TRIES: u32 = 1_000_000;

#[repr(C, align(64))]
pub(crate) struct Slot {
    state: AtomicU64,
    records: [[AtomicU64; 6]; 2],
    beat: AtomicU64,
    pub(crate) member: [AtomicU64; 3],
    generation: AtomicU64,
    /// While the worker waits for a device: which, its place in the queue, and when it last looked.
    pub(crate) waiting: [AtomicU64; 3],
}

/// One tenancy of one slot. Once it has ended, it never holds again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) u64);

impl Ticket {
    fn of(state: u64, index: usize) -> Self {
        Self(state & (PID | TENANT) | TAKEN | (index as u64 * NEXT_VERSION))
    }

    pub(crate) fn index(self) -> usize {
        (self.0 / NEXT_VERSION) as usize
    }

    pub(crate) fn is_for(self, member: Member) -> bool {
        self.0 & PID == u64::from(member.pid) & PID
    }

    fn fits(self, state: u64) -> bool {
        (self.0 ^ state) & (PID | TENANT | TAKEN) == 0 && state & TAKEN != 0
    }

    fn beat(self, now: u64) -> u64 {
        (self.0 & TENANT) << 22 | now & BEAT_MS
    }
}

/// What a worker is doing. Times are those of [`now_ms`](crate::workers::process::now_ms).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) job: Option<u64>,
    /// 0 is idle.
    pub(crate) phase: u16,
    pub(crate) job_began: u64,
    pub(crate) phase_began: u64,
    pub(crate) progress: u64,
    pub(crate) advanced: u64,
}

/// A slot, as it was at one instant.
#[derive(Debug, Clone, Copy)]
pub(crate) struct View {
    pub(crate) ticket: Ticket,
    pub(crate) member: Member,
    pub(crate) generation: u64,
    pub(crate) record: Record,
    pub(crate) beat: u64,
}

impl Slot {
    /// Takes the slot if it is free.
    pub(crate) fn claim(
        &self,
        index: usize,
        who: Member,
        generation: u64,
        now: u64,
    ) -> Option<Ticket> {
        let taken = |free: u64| {
            let tenant = free.wrapping_add(NEXT_TENANT) & TENANT;
            tenant | u64::from(who.pid) & PID | TAKEN | WRITING
        };
        let take = |state| (state & (TAKEN | WRITING) == 0).then(|| taken(state));
        // SeqCst: see `SharedMemory::generation`.
        let state = taken(self.state.fetch_update(SeqCst, SeqCst, take).ok()?);
        let ticket = Ticket::of(state, index);
        // A reader that sees any of what follows then sees the new tenant, and starts again.
        fence(Release);
        who.store(&self.member);
        self.generation.store(generation, Relaxed);
        self.beat.store(ticket.beat(now), Relaxed);
        self.store(state, Record::default());
        self.state
            .fetch_add(NEXT_VERSION + READY - WRITING, Release);
        Some(ticket)
    }

    pub(crate) fn is_occupied_by(&self, ticket: Ticket) -> bool {
        ticket.fits(self.state.load(SeqCst))
    }

    /// Changes the record, unless the tenancy has ended.
    pub(crate) fn update(&self, ticket: Ticket, change: impl FnOnce(&mut Record)) {
        let begin = |state| (ticket.fits(state) && state & WRITING == 0).then_some(state | WRITING);
        for _ in 0..TRIES {
            // Acquire: the last write may have been another thread's.
            match self.state.fetch_update(Acquire, Relaxed, begin) {
                Ok(state) => {
                    // A reader that sees any of what follows then sees the flag.
                    fence(Release);
                    let mut record = self.load(state);
                    change(&mut record);
                    self.store(state, record);
                    // Release: publishes the record. An addition keeps an eviction that came between.
                    self.state.fetch_add(NEXT_VERSION - WRITING, Release);
                    return;
                }
                Err(state) if ticket.fits(state) => std::thread::yield_now(),
                Err(_) => return,
            }
        }
    }

    /// Returns whether the tenancy goes on.
    pub(crate) fn beat(&self, ticket: Ticket, now: u64) -> bool {
        let beat = ticket.beat(now);
        let ours = |last: u64| ((last ^ beat) & !BEAT_MS == 0).then_some(beat);
        // Relaxed: the time is all that is communicated.
        self.is_occupied_by(ticket) && self.beat.fetch_update(Relaxed, Relaxed, ours).is_ok()
    }

    /// `None` if the slot has no tenant.
    pub(crate) fn view(&self, index: usize) -> Option<View> {
        loop {
            // Acquire: pairs with the end of a write.
            let before = self.state.load(Acquire);
            if before & (TAKEN | READY) != TAKEN | READY {
                return None;
            }
            let view = View {
                ticket: Ticket::of(before, index),
                member: Member::load(&self.member),
                generation: self.generation.load(Relaxed),
                record: self.load(before),
                beat: self.beat.load(Relaxed) & BEAT_MS,
            };
            // Pairs with the fences of `claim` and `update`.
            fence(Acquire);
            // This record is written again only once the next write has ended and another began.
            let resting = before & !WRITING;
            let intact = [
                resting,
                resting | WRITING,
                resting.wrapping_add(NEXT_VERSION),
            ];
            if intact.contains(&self.state.load(Relaxed)) {
                return Some(view);
            }
        }
    }

    /// Ends a tenancy. Returns whether it still held.
    pub(crate) fn evict(&self, ticket: Ticket) -> bool {
        let evict = |state| ticket.fits(state).then_some(state & !TAKEN);
        self.state.fetch_update(SeqCst, SeqCst, evict).is_ok()
    }

    /// Ends whatever tenancy there is.
    pub(crate) fn evict_anyone(&self) {
        self.state.fetch_and(!TAKEN, SeqCst);
    }

    /// Ends the tenancy, unless the tenant is a run's own worker.
    pub(crate) fn evict_guest(&self) {
        if self.generation.load(Relaxed) != RESIDENT {
            self.evict_anyone();
        }
    }

    /// Frees a slot that has no tenant, and whose last writer died in the middle of a write.
    pub(crate) fn reclaim(&self) {
        let state = self.state.load(Acquire);
        if state & WRITING == 0 || state & (TAKEN | READY) == TAKEN | READY {
            return;
        }
        let is_gone = match state & READY {
            // It has not said who it is, so only a pid that no process has counts.
            0 => is_unused((state & PID) as u32),
            _ => Member::load(&self.member).is_gone(),
        };
        if is_gone {
            let _ = (self.state).compare_exchange(state, state & TENANT, SeqCst, Relaxed);
        }
    }

    fn load(&self, state: u64) -> Record {
        let words = &self.records[usize::from(state & NEXT_VERSION != 0)];
        let [job, phase, job_began, phase_began, progress, advanced] =
            words.each_ref().map(|word| word.load(Relaxed));
        Record {
            job: (phase >> 16 != 0).then_some(job),
            phase: phase as u16,
            job_began,
            phase_began,
            progress,
            advanced,
        }
    }

    /// Fills the record of the version after `state`.
    fn store(&self, state: u64, record: Record) {
        let values = [
            record.job.unwrap_or(0),
            u64::from(record.job.is_some()) << 16 | u64::from(record.phase),
            record.job_began,
            record.phase_began,
            record.progress,
            record.advanced,
        ];
        let words = &self.records[usize::from(state & NEXT_VERSION == 0)];
        for (word, value) in words.iter().zip(values) {
            word.store(value, Relaxed);
        }
    }
}
