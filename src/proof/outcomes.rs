//! Every disk that a power cut could leave while some processes work.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{STATES, states_wanted};
use crate::sys::sim::{Fault, Loss, Machine, SimProcess};
use crate::sys::sync::lock;

/// Machines that have booted after a cut, by their disks. Each has the highest promise that was
/// made while the disk could come to that. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Outcomes(Arc<Mutex<HashMap<u64, (Machine, usize)>>>);

impl Outcomes {
    /// Cuts the power before each call by which `process` changes the disk.
    pub(super) fn watch(
        &self,
        machine: &Machine,
        process: &SimProcess,
        promise: impl Fn() -> usize + Send + 'static,
    ) {
        let (outcomes, machine) = (self.clone(), machine.clone());
        process.on_call(move |call| {
            if call.changes() {
                outcomes.cut(&machine, promise());
            }
            Fault::None
        });
    }

    pub(super) fn cut(&self, machine: &Machine, promise: usize) {
        let all = &mut *lock(&self.0);
        let seeds = (all.len() as u64 * 1000..).take(1 + states_wanted() / STATES / 10);
        for loss in [Loss::All, Loss::Bytes, Loss::Nothing]
            .into_iter()
            .chain(seeds.map(Loss::Seeded))
        {
            let booted = machine.after_power_cut(loss);
            let (_, most) = all.entry(booted.state_hash()).or_insert((booted, promise));
            *most = promise.max(*most);
        }
    }

    pub(super) fn take(&self) -> Vec<(Machine, usize)> {
        lock(&self.0).drain().map(|(_, outcome)| outcome).collect()
    }
}
