//! A run's board, its own slot on that, and its sampler.

use crate::usage::{GpuUse, Sampler};
use crate::workers::{Board, Worker};

/// The parts that a job can use too.
#[derive(Clone)]
pub(crate) struct Instruments {
    pub(crate) board: Board,
    pub(crate) worker: Worker,
    pub(crate) sampler: Sampler,
}

impl Instruments {
    /// With no board, and a sampler that has not started.
    pub(crate) fn idle() -> Self {
        Self {
            board: Board::default(),
            worker: Worker::default(),
            sampler: Sampler::with_gpus(std::process::id(), GpuUse::OnceOpened),
        }
    }
}
