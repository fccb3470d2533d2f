//! Telling a slow worker from a stalled or a dead one.
//!
//! A [`Board`] lies in shared memory. Each [`Worker`] writes its job, phase and progress into a
//! slot of its own, and a [`Watchdog`] reads them all.
//!
//! ```
//! use std::time::Duration;
//! use stepkeep::workers::{Board, Phase, Watchdog};
//!
//! let board = Board::create(8)?;
//! let watchdog = Watchdog::new(&board).stall_after(Duration::from_secs(600));
//!
//! // In any thread or process of this user:
//! let worker = Board::attach(board.name())?.register();
//! worker.start_job(7);
//! worker.set_phase(Phase::COMPILING);
//! worker.tick();
//!
//! let reports = watchdog.check();
//! assert_eq!((reports[0].job, reports[0].phase.as_deref()), (Some(7), Some("compiling")));
//! # Ok::<(), stepkeep::Error>(())
//! ```

mod board;
mod device;
mod phase;
mod process;
mod report;
mod shared;
mod watchdog;
mod worker;

#[cfg(test)]
mod tests;

pub use board::Board;
pub use device::{DeviceLock, SharedDevice};
pub use phase::Phase;
pub use report::{Health, Report};
pub(crate) use shared::file::reclaim_abandoned;
pub use watchdog::Watchdog;
pub use worker::{Registration, Worker};
