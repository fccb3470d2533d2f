//! Letting a binding allocate the memory that stored data is read into, so that it needs no copy.

use super::tensor::Layout;
use crate::limits::SMALL_BYTES;
use crate::sys::buffer::{Buffer, ForeignMemory};
use crate::{Error, Result};

/// The data of one large value.
#[derive(Clone)]
pub struct Allocation {
    /// The number of bytes.
    pub len: usize,
    /// `None` for a byte string.
    pub tensor: Option<Layout>,
}

/// Gives memory for each of the values, or `None` where the library is to allocate it.
pub type Allocator =
    dyn Fn(Vec<Allocation>) -> Result<Vec<Option<Box<dyn ForeignMemory>>>> + Send + Sync;

/// Memory for each of the values. The allocator is asked once, for all that are large.
pub(crate) fn allocate(
    values: &[Allocation],
    allocator: Option<&Allocator>,
) -> Result<Vec<Buffer>> {
    let is_large = |value: &&Allocation| value.len >= SMALL_BYTES;
    let large: Vec<_> = values.iter().filter(is_large).cloned().collect();
    let allocator = allocator.filter(|_| !large.is_empty());
    let given = allocator.map_or(Ok(Vec::new()), |allocator| allocator(large))?;
    let mut given = given.into_iter();
    let memory = |value| match is_large(&value).then(|| given.next()).flatten().flatten() {
        None => Buffer::zeroed(value.len),
        Some(memory) if (*memory).as_ref().len() == value.len => Ok(Buffer::foreign(memory)),
        Some(_) => Err(Error::internal("allocated memory has the wrong length")),
    };
    values.iter().map(memory).collect()
}
