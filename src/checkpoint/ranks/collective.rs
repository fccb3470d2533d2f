//! Calls that every rank makes at the same place. For a run alone, each returns at once.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::group::{Group, Message};
use crate::checkpoint::identity::Identity;
use crate::checkpoint::identity::job::RESERVED;
use crate::{Error, Result};

/// The longest reason that is passed on.
const REASON_CHARS: usize = 2000;

/// This process's group, if it has one. Dropping it before [`Collective::end`] tells the others.
pub(crate) struct Collective(Option<Link>);

struct Link {
    group: Arc<dyn Group>,
    rank: usize,
    size: usize,
    /// Why there are no more exchanges.
    ended: Option<String>,
}

impl Collective {
    pub(crate) fn new(group: Option<Arc<dyn Group>>) -> Result<Self> {
        let Some(group) = group else {
            return Ok(Self(None));
        };
        let (rank, size) = (group.rank(), group.size());
        if rank >= size {
            return Err(Error::invalid(format!(
                "a group of {size} has no rank {rank}; ranks count from 0"
            )));
        }
        Ok(Self(Some(Link {
            group,
            rank,
            size,
            ended: None,
        })))
    }

    pub(crate) fn rank(&self) -> Option<usize> {
        self.0.as_ref().map(|link| link.rank)
    }

    pub(crate) fn world_size(&self) -> Option<usize> {
        self.0.as_ref().map(|link| link.size)
    }

    /// Adds this rank's place to an identity.
    pub(crate) fn identify(&self, identity: Identity) -> Result<Identity> {
        let Some(Link { rank, size, .. }) = &self.0 else {
            return Ok(identity);
        };
        (identity.with(&format!("{RESERVED}.rank"), rank)?)
            .with(&format!("{RESERVED}.world_size"), size)
    }

    /// Returns what each rank says at this place, or fails on all of them if one has failed.
    pub(crate) fn share<T>(&mut self, place: &str, own: Result<T>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let own = own.inspect_err(|error| self.fail(error))?;
        let Some(link) = &mut self.0 else {
            return Ok(vec![own]);
        };
        let heard = link.gather(&Message::At(place.into(), own));
        let all = heard.and_then(|heard| link.read(place, &heard));
        all.inspect_err(|error| _ = link.ended.get_or_insert_with(|| error.to_string()))
    }

    /// Keeps a result, and returns with it what each rank has to say of its own.
    pub(crate) fn report<T, S>(
        &mut self,
        place: &str,
        own: Result<T>,
        say: impl FnOnce(&T) -> S,
    ) -> Result<(T, Vec<S>)>
    where
        S: Serialize + DeserializeOwned,
    {
        let own = own.inspect_err(|error| self.fail(error))?;
        let all = self.share(place, Ok(say(&own)))?;
        Ok((own, all))
    }

    /// Returns this rank's result once every rank has succeeded.
    pub(crate) fn confirm<T>(&mut self, place: &str, own: Result<T>) -> Result<T> {
        Ok(self.report(place, own, |_| ())?.0)
    }

    /// Gives an error to the others, at a place where they are about to listen.
    pub(super) fn fail(&mut self, error: &Error) {
        if let Some(link) = &mut self.0 {
            let reason: String = error.to_string().chars().take(REASON_CHARS).collect();
            let _ = link.gather(&Message::<()>::Failed(reason.clone()));
            link.ended.get_or_insert(reason);
        }
    }

    /// Ends the exchanges, at a place where all ranks do.
    pub(super) fn end(&mut self) {
        if let Some(link) = &mut self.0 {
            link.ended.get_or_insert_with(|| "the run has ended".into());
        }
    }

    /// Ends the exchanges, and tells the others unless they know.
    pub(super) fn leave(&mut self, reason: &str) {
        if let Some(link) = self.0.as_mut().filter(|link| link.ended.is_none()) {
            link.ended = Some(reason.into());
            link.group.leave(reason);
        }
    }
}

impl Drop for Collective {
    fn drop(&mut self) {
        self.leave("it left the run");
    }
}

impl Link {
    fn gather(&self, message: &Message<impl Serialize>) -> Result<Vec<Vec<u8>>> {
        if let Some(why) = &self.ended {
            return Err(Error::invalid(format!(
                "rank {} cannot go on: the run has already ended on the other ranks: {why}",
                self.rank
            )));
        }
        let message = serde_json::to_vec(message).map_err(Error::internal)?;
        self.group.all_gather(&message)
    }

    fn read<T: DeserializeOwned>(&self, place: &str, heard: &[Vec<u8>]) -> Result<Vec<T>> {
        let parse = |bytes: &Vec<u8>| serde_json::from_slice::<Message<serde_json::Value>>(bytes);
        let messages: Vec<_> = heard.iter().map(|bytes| parse(bytes).ok()).collect();
        if messages.len() != self.size {
            let (count, size) = (messages.len(), self.size);
            return Err(Error::invalid(format!(
                "all_gather gave {count} messages for {size} ranks; it must return one from each \
                 rank"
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
                Some(Message::At(at, _)) if at != place => format!("it is at {at}, and rank {} at {place}; all ranks must run the same steps, \
                     and commit and stop at the same points", self.rank),
                Some(Message::At(_, value)) if let Ok(value) = T::deserialize(&value) => return Ok(value),
                _ => "its message cannot be read; all ranks must run one version of stepkeep, and make the same collective calls".into(),
            };
            Err(Error::Rank { rank, reason })
        };
        messages.into_iter().enumerate().map(value).collect()
    }
}
