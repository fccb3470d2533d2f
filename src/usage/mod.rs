//! What a process tree uses of its machine: CPU, memory and GPUs.
//!
//! A [`Sampler`] takes [`Reading`]s, keeps the last five minutes of them, and feeds any number of
//! [`Window`]s. What cannot be read is `None`, and never an error.
//!
//! ```
//! let sampler = stepkeep::usage::Sampler::new(std::process::id());
//! sampler.start()?;
//! let mut window = sampler.window();
//! for layer in 0..3 {
//!     // Do the layer's work here.
//!     println!("layer {layer}: {}", window.split(1.0));
//! }
//! # Ok::<(), stepkeep::Error>(())
//! ```

mod cgroup;
mod gpus;
mod history;
mod memory;
mod pace;
mod probe;
mod reading;
mod sampler;
mod summary;
mod tree;
mod trend;
mod window;

pub(crate) use cgroup::Cgroup;
pub(crate) use gpus::GpuUse;
pub(crate) use memory::{available_memory, field, size, text};
pub use reading::{GpuReading, Reading};
pub use sampler::Sampler;
pub use summary::{Percentiles, Summary};
pub(crate) use tree::Tree;
pub(crate) use trend::Trend;
pub use window::Window;
