//! A stretch of readings that the caller begins and ends.

use std::sync::Arc;

use super::reading::Reading;
use super::sampler::{Readings, Sampler};
use super::summary::Summary;
use crate::sys::sync::lock;

/// Keeps every reading of its sampler from its start until it is split or dropped, however long
/// that is.
#[derive(Debug)]
pub struct Window {
    sampler: Sampler,
    readings: Arc<Readings>,
}

impl Sampler {
    /// Starts a window, with a reading taken now.
    pub fn window(&self) -> Window {
        let readings = Arc::default();
        self.feed(&readings);
        self.now();
        let sampler = self.clone();
        Window { sampler, readings }
    }
}

impl Window {
    /// The readings so far, oldest first.
    pub fn readings(&self) -> Vec<Reading> {
        self.with(|readings| readings.clone())
    }

    /// What they come to, for this many units of work, such as layers or tokens.
    pub fn summary(&self, units: f64) -> Summary {
        self.with(|readings| Summary::of(readings, units))
    }

    /// Ends the window with a reading taken now, and starts the next from that same reading.
    pub fn split(&mut self, units: f64) -> Summary {
        self.sampler.now();
        self.with(|readings| {
            let summary = Summary::of(readings, units);
            readings.drain(..readings.len().saturating_sub(1));
            summary
        })
    }

    fn with<T: Default>(&self, work: impl FnOnce(&mut Vec<Reading>) -> T) -> T {
        // In a forked child the lock may be held for good.
        match self.sampler.is_ours() {
            true => work(&mut lock(&self.readings)),
            false => T::default(),
        }
    }
}
