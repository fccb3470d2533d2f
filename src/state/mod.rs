//! The state that a loop carries from step to step, as a self-describing tree of [`Value`]s.
//!
//! An adapter keeps its state in any serde type, with [`Tensor`]s for the bulk. [`to_value`] and
//! [`from_value`] convert between that type and the tree, which is what a checkpoint stores.
//!
//! ```
//! use serde::{Deserialize, Serialize};
//! use stepkeep::state::{Tensor, from_value, to_value};
//!
//! #[derive(Serialize, Deserialize)]
//! struct Progress {
//!     seed: u64,
//!     hidden: Tensor,
//! }
//!
//! let hidden = Tensor::from_vec([2, 2], vec![1.0_f32, 2.0, 3.0, 4.0])?;
//! let tree = to_value(&Progress { seed: 7, hidden })?;
//! assert_eq!(tree.get("seed"), Some(&7.into()));
//!
//! let mut progress: Progress = from_value(tree)?;
//! progress.hidden.make_mut::<f32>()?[0] = 0.5;
//! # Ok::<(), stepkeep::Error>(())
//! ```

pub(crate) mod allocator;
mod bridge;
pub(crate) mod codec;
mod device;
mod dtype;
mod finite;
mod int;
mod map;
mod place;
#[doc(hidden)]
pub mod samples;
pub(crate) mod tensor;
pub(crate) mod tensor_file;
mod value;

#[cfg(test)]
mod arbitrary;

pub(crate) use bridge::to_value_named;
pub use bridge::{from_value, to_value};
pub use device::Device;
pub use dtype::DType;
pub(crate) use finite::check_finite;
pub use int::Int;
pub use map::{Key, Map, MapIntoIter, MapIter};
pub use tensor::{Element, Tensor};
pub use value::{Record, Value};
