//! The staging budget: the most memory that a run takes for copies of its data.

use crate::usage::available_memory;

/// The budget where the available memory cannot be read.
const FALLBACK_BUDGET: usize = 256 << 20;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Budget {
    pub(crate) wish: Option<usize>,
    /// How many ranks share this machine's memory.
    pub(crate) ranks: usize,
}

impl Budget {
    pub(crate) fn bytes(self) -> usize {
        let quarter = || available_memory().map_or(FALLBACK_BUDGET, |bytes| (bytes / 4) as usize);
        self.wish.unwrap_or_else(|| quarter() / self.ranks)
    }
}
