//! Steps that are the same for a run alone and for a rank.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::group::Ranks;
use crate::Result;

/// The group, or a run alone as a group of one.
pub(crate) struct Party(pub(crate) Option<Ranks>);

impl Party {
    /// See [`Ranks::share`].
    pub(crate) fn share<T>(&mut self, place: &str, own: Result<T>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        match &mut self.0 {
            Some(ranks) => ranks.share(place, own),
            None => own.map(|own| vec![own]),
        }
    }

    /// See [`Ranks::confirm`].
    pub(crate) fn confirm<T>(&mut self, place: &str, own: Result<T>) -> Result<T> {
        match &mut self.0 {
            Some(ranks) => ranks.confirm(place, own),
            None => own,
        }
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
        let own = own.or_else(|error| self.confirm(place, Err(error)))?;
        let all = self.share(place, Ok(say(&own)))?;
        Ok((own, all))
    }
}
