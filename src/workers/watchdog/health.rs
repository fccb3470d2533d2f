//! Judging the workers on a board, from one check to the next.

use std::time::Duration;

use crate::events;
use crate::workers::board::Board;
use crate::workers::process::{Member, now_ms};
use crate::workers::report::{Health, Report};
use crate::workers::shared::layout::SharedMemory;
use crate::workers::shared::slot::{RESIDENT, Ticket, View};
use crate::workers::worker::BEAT_EVERY;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) stall_after: Option<Duration>,
    pub(super) dead_after: Duration,
}

/// Remembers the live workers that have a slot, in the order of the slots.
#[derive(Default)]
pub(super) struct HealthTracker {
    known: Vec<Known>,
}

struct Known {
    ticket: Ticket,
    member: Member,
    /// If it is stalled, when it last advanced.
    stalled: Option<u64>,
}

pub(super) struct Findings {
    pub(super) reports: Vec<Report>,
    /// Those that have stalled or died since the last check.
    pub(super) trouble: Vec<Report>,
    /// Whether a live worker has come or gone.
    pub(super) changed: bool,
}

impl HealthTracker {
    pub(super) fn check(
        &mut self,
        memory: &SharedMemory,
        limits: Limits,
        now: &dyn Fn() -> u64,
        sleep: &dyn Fn(Duration),
    ) -> Findings {
        let dead_after = limits.dead_after.max(2 * BEAT_EVERY).as_millis();
        let has_slot = |view: &View| view.ticket.index() < memory.slots();
        let is_silent = |view: &View, now: u64| {
            has_slot(view)
                && view.generation != RESIDENT
                && u128::from(now.saturating_sub(view.beat)) > dead_after
        };
        // The time comes first, so that a pause of our own never counts as a worker's.
        let (time, mut views) = (now(), self.reconciled(memory));
        if views.iter().any(|view| is_silent(view, time)) {
            sleep(2 * BEAT_EVERY);
            views = self.reconciled(memory);
        }

        let (mut reports, mut known, mut trouble) = (Vec::new(), Vec::new(), Vec::new());
        for view in views {
            let mut report = Report::of(&view, memory, limits.stall_after, time);
            if is_silent(&view, time) || view.member.is_gone() {
                // It may have left in good order since it was read.
                if !memory.all_slots()[view.ticket.index()].evict(view.ticket) {
                    continue;
                }
                report.health = Health::Dead;
                trouble.push(report.clone());
            } else if has_slot(&view) {
                let stalled = (report.health == Health::Stalled).then_some(view.record.advanced);
                if stalled.is_some() && self.find(&view).and_then(|known| known.stalled) != stalled
                {
                    trouble.push(report.clone());
                }
                known.push(Known {
                    ticket: view.ticket,
                    member: view.member,
                    stalled,
                });
            }
            reports.push(report);
        }
        memory.all_slots().iter().for_each(|slot| slot.reclaim());

        let who = |known: &Known| (known.ticket, known.member);
        let changed = !known.iter().map(who).eq(self.known.iter().map(who));
        self.known = known;
        Findings {
            reports,
            trouble,
            changed,
        }
    }

    fn find(&self, view: &View) -> Option<&Known> {
        let position =
            (self.known).binary_search_by_key(&view.ticket.index(), |k| k.ticket.index());
        Some(&self.known[position.ok()?]).filter(|known| known.ticket == view.ticket)
    }

    /// Reads the slots, and frees those that contradict themselves or what was seen of them.
    /// A worker that is alive then finds that it has no slot, and can register again.
    fn reconciled(&self, memory: &SharedMemory) -> Vec<View> {
        let (mut views, generation) = (Vec::new(), memory.generation());
        for (index, slot) in memory.all_slots().iter().enumerate() {
            let Some(view) = slot.view(index) else {
                continue;
            };
            let before = self.find(&view).map(|known| known.member);
            if !view.ticket.is_for(view.member) || before.is_some_and(|seen| seen != view.member) {
                slot.evict(view.ticket);
                events::warn(&format!(
                    "slot {index} of the board names pid {}, which is not the process that registered in it; the slot is freed",
                    view.member.pid
                ));
            } else if view.generation < generation {
                // Whoever reset the board has yet to reach this slot, or was killed before it did.
                slot.evict(view.ticket);
            } else {
                views.push(view);
            }
        }
        views
    }
}

impl Board {
    /// The workers as they stand, without judging or freeing any.
    pub(crate) fn peek(&self) -> Vec<Report> {
        let now = now_ms();
        self.views(|view, memory| Report::of(view, memory, None, now))
    }

    /// The time since any worker ticked, changed its phase or ended a job.
    pub(crate) fn quiet(&self) -> Duration {
        let advanced = self.views(|view, _| view.record.advanced).into_iter().max();
        Duration::from_millis(now_ms().saturating_sub(advanced.unwrap_or(0)))
    }

    fn views<T>(&self, each: impl Fn(&View, &SharedMemory) -> T) -> Vec<T> {
        let Some(memory) = self.memory() else {
            return Vec::new();
        };
        let slots = memory.all_slots().iter().enumerate();
        slots
            .filter_map(|(i, slot)| Some(each(&slot.view(i)?, memory)))
            .collect()
    }
}
