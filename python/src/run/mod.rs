//! One run. Start at `engine.rs`, which is what `stepkeep.Run` calls.

mod calls;
pub(crate) mod engine;
mod group;
mod job;
pub(crate) mod progress;
pub(crate) mod settings;
