//! The processes that commit together, and how they talk.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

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
    /// length. It must fail, after a time, if some rank never calls it. Its error ends the run.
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
enum Message<T> {
    /// Where the rank is, and what it has to say there.
    At(String, T),
    Failed(String),
}

/// The longest reason that is passed on.
const REASON_CHARS: usize = 2000;

/// A group in use. Dropping it before [`Ranks::part`] tells the others.
pub(crate) struct Ranks {
    group: Arc<dyn Group>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Why there are no more exchanges.
    ended: Option<String>,
}

impl Ranks {
    pub(crate) fn new(group: Arc<dyn Group>) -> Result<Self> {
        let (rank, size) = (group.rank(), group.size());
        if rank >= size {
            return Err(Error::invalid(format!(
                "a group of {size} has no rank {rank}"
            )));
        }
        Ok(Self {
            group,
            rank,
            size,
            ended: None,
        })
    }

    /// Returns what each rank says at this place, or fails on all of them if one has failed.
    pub(crate) fn share<T>(&mut self, place: &str, own: Result<T>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let own = own.inspect_err(|error| self.fail(error))?;
        let heard = self.gather(&Message::At(place.into(), own));
        let all = heard.and_then(|heard| self.read(place, &heard));
        all.inspect_err(|error| _ = self.ended.get_or_insert_with(|| error.to_string()))
    }

    /// Gives an error to the others, at a place where they are about to listen.
    fn fail(&mut self, error: &Error) {
        let reason: String = error.to_string().chars().take(REASON_CHARS).collect();
        let _ = self.gather(&Message::<()>::Failed(reason.clone()));
        self.ended.get_or_insert(reason);
    }

    fn gather(&self, message: &Message<impl Serialize>) -> Result<Vec<Vec<u8>>> {
        if let Some(why) = &self.ended {
            return Err(Error::invalid(format!("the ranks have parted: {why}")));
        }
        let message = serde_json::to_vec(message).map_err(|e| Error::invalid(e.to_string()))?;
        self.group.all_gather(&message)
    }

    /// The same for a result that stays with its rank.
    pub(crate) fn confirm<T>(&mut self, place: &str, own: Result<T>) -> Result<T> {
        let own = own.inspect_err(|error| self.fail(error))?;
        self.share(place, Ok(())).map(|_| own)
    }

    fn read<T: DeserializeOwned>(&self, place: &str, heard: &[Vec<u8>]) -> Result<Vec<T>> {
        let parse = |bytes: &Vec<u8>| serde_json::from_slice::<Message<serde_json::Value>>(bytes);
        let messages: Vec<_> = heard.iter().map(|bytes| parse(bytes).ok()).collect();
        if messages.len() != self.size {
            let (count, size) = (messages.len(), self.size);
            return Err(Error::invalid(format!(
                "all_gather gave {count} messages for {size} ranks"
            )));
        }
        for (rank, message) in messages.iter().enumerate() {
            if let Some(Message::Failed(reason)) = message {
                let reason = reason.clone();
                return Err(Error::Rank { rank, reason });
            }
        }
        let value = |(rank, message)| {
            let reason = match message {
                Some(Message::At(at, _)) if at != place => format!("it is at {at}, and rank {} at {place}", self.rank),
                Some(Message::At(_, value)) if let Ok(value) = T::deserialize(&value) => return Ok(value),
                _ => "its message cannot be read; all ranks must run one version of stepkeep, and make the same collective calls".into(),
            };
            Err(Error::Rank { rank, reason })
        };
        messages.into_iter().enumerate().map(value).collect()
    }

    /// Ends the exchanges, at a place where all ranks do.
    pub(crate) fn part(&mut self) {
        self.ended.get_or_insert_with(|| "the run has ended".into());
    }

    /// Ends the exchanges, and tells the others unless they know.
    pub(crate) fn leave(&mut self, reason: &str) {
        if self.ended.is_none() {
            self.ended = Some(reason.into());
            self.group.leave(reason);
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.leave("it left the run");
    }
}

/// A [`Group`] in the settings.
#[derive(Clone)]
pub(crate) struct SharedGroup(pub(crate) Arc<dyn Group>);

impl fmt::Debug for SharedGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.0.rank(), self.0.size())
    }
}
