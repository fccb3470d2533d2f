//! The largest things that stepkeep accepts.
//!
//! Anything above a limit is refused before a byte is written. The limits hold on reading too.
//! An object has no size limit: files stream. A later release may raise a limit.

/// Steps in a plan.
pub const STEPS: usize = 1_000_000;
/// Artifacts in a generation.
pub const ARTIFACTS: usize = 5_000_000;
/// Bytes in the name of a step, an artifact or a record type.
pub const NAME_BYTES: usize = 4096;
/// Containers inside one another in a state or an identity, and dimensions of a tensor.
pub const NESTING: usize = 128;
/// Bytes in an encoded identity.
pub const IDENTITY_BYTES: usize = 16 << 20;

/// Data below this size shares an object with other data, because a file of its own would cost
/// more to make durable than its bytes do.
pub(crate) const SMALL_BYTES: usize = 256 << 10;

/// The most that is read, hashed, copied or written between two looks at whether to abort.
pub(crate) const UNINTERRUPTED_BYTES: usize = 16 << 20;

/// Refuses a name that is too long. `what` reads like "an artifact name".
pub(crate) fn check_name(what: &str, name: &str) -> crate::Result<()> {
    if name.len() <= NAME_BYTES {
        return Ok(());
    }
    let start: String = name.chars().take(40).collect();
    Err(crate::Error::invalid(format!(
        "{what} has {} bytes, above the limit of {NAME_BYTES}: {start:?}…",
        name.len()
    )))
}
