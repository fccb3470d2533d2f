//! The devices that a run uses, so that a resume on different ones is noticed.
//!
//! A [`Topology`] is stored with each generation, and is compared with the new run's before
//! anything is restored. [`DeviceCheck`] says how alike the two must be.
//!
//! ```
//! use stepkeep::devices::Topology;
//! use stepkeep::state::Device;
//!
//! // With `Device::cuda(0)` in a pool, this would also record the visible GPUs.
//! let topology = Topology::new()
//!     .with_pool("quantize", [Device::cpu()])
//!     .discover_if_needed()?;
//! assert!(topology.gpus().is_empty());
//! # Ok::<(), stepkeep::Error>(())
//! ```

mod check;
#[cfg(feature = "cuda")]
mod child;
mod comparison;
#[cfg(feature = "cuda")]
mod discovery;
#[cfg(feature = "cuda")]
mod driver;
mod gpu;
pub(crate) mod placement;
mod topology;

pub use check::DeviceCheck;
pub(crate) use comparison::compare;
pub use gpu::Gpu;
pub(crate) use placement::Placement;
pub use topology::Topology;

/// Whether the CUDA driver can be loaded. It is not initialised.
pub(crate) fn has_driver() -> bool {
    #[cfg(feature = "cuda")]
    return driver::Driver::load().is_ok();
    #[cfg(not(feature = "cuda"))]
    false
}
