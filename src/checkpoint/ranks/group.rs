//! The trait through which the ranks of a job reach one another.

use serde::{Deserialize, Serialize};

use crate::Result;

/// The processes of one job, each with a root and a state of its own. They commit at the same
/// boundaries, stop at the same step, and resume from a generation that all of them hold.
///
/// The calls come from the thread that opens the checkpoint or runs the loop, in the same order on
/// every rank: at open, at start, at each boundary and at the end.
pub trait Group: Send + Sync {
    /// This process's place, from 0.
    fn rank(&self) -> usize;

    /// How many processes there are.
    fn size(&self) -> usize;

    /// Gives every rank's message to every rank, in the order of ranks. The messages differ in
    /// length. It must fail, after a time, if some rank never calls it.
    ///
    /// # Errors
    ///
    /// Any error ends the run on this rank, and reaches the caller unchanged.
    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Tells the others that this rank has left the run between two boundaries, as when its step
    /// failed. It is the last call.
    ///
    /// The default joins their next [`all_gather`](Self::all_gather). If your steps wait for one
    /// another, the others may never get there: then override it with something that does not
    /// block, and makes their next `all_gather` fail.
    fn leave(&self, reason: &str) {
        if let Ok(message) = serde_json::to_vec(&Message::<()>::Failed(reason.into())) {
            let _ = self.all_gather(&message);
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message<T> {
    /// Where the rank is, and what it has to say there.
    At(String, T),
    Failed(String),
}
