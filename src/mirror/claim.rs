//! Becoming a mirror's one writer, in two moves, so that a job that is refused fences nobody.
//!
//! A run first *reserves* the head. That holds the mirror still while the run fetches and restores:
//! the writer before it goes on with its steps, but publishes nothing. A run that is refused gives
//! the reservation back. One that is accepted *claims* the mirror, which fences that writer.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::bucket::{Condition, Version};
use super::head::{HEAD, Head};
use super::patience::Patience;
use super::remote::{Mirror, TRIES};
use crate::store::{Accept, envelope};
use crate::{Error, Result, events};

/// How long a writer yields to one reservation. Its run may have been killed.
const RESERVED_FOR: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 900 });

impl Mirror {
    /// Call [`Mirror::look`] first. It replaces the reservation of an earlier run.
    pub(super) fn reserve(&mut self, token: &str, check: Accept) -> Result<()> {
        let mut checked = self.head.job;
        for _ in 0..TRIES {
            let reserved = Head {
                reserved_by: Some(token.into()),
                ..self.head.clone()
            };
            let put = self.put_head(&reserved);
            if let Ok(Some(version)) = put {
                (self.head, self.version) = (reserved, Some(version));
            } else if put.as_ref().is_err_and(Error::is_outage) || !self.reread()? {
                return Err(put.err().unwrap_or_else(|| self.obstinate()));
            }
            if self.head.reserved_by.as_deref() == Some(token) {
                self.reservation = Some(self.head.clone());
                return self.read_table();
            }
            if self.head.job != checked {
                self.look(check)?;
                checked = self.head.job;
            }
        }
        Err(self.restless())
    }

    /// Fails if a writer has moved on in spite of the reservation, and so may have deleted objects.
    pub(super) fn check_reservation(&self) -> Result<()> {
        let Some(reserved) = &self.reservation else {
            return Ok(());
        };
        match Head::read(&self.store)? {
            Some((found, _)) if found.is_same_put(reserved) => Ok(()),
            Some(_) => Err(self.fenced()),
            None => Err(self.removed()),
        }
    }

    /// Raises the epoch, which fences every earlier writer. After a failure it can be called again.
    pub(crate) fn claim(&mut self) -> Result<()> {
        let Some(reserved) = self.reservation.clone() else {
            return Ok(());
        };
        self.sweep()?;
        // Not `self.head`, which is without the generations that the first upload gives up.
        let mut claimed = reserved.clone();
        claimed.writer = claimed.reserved_by.take().unwrap_or_default();
        (claimed.epoch, claimed.sequence) = (reserved.epoch.saturating_add(1), 0);
        while let Some((found, version)) = self.try_head(&claimed)? {
            if !found.is_same_put(&reserved) {
                return Err(self.fenced());
            }
            // A later run may yet be refused, and then leaves the head as it was.
            self.yield_to(found.reserved_by.filter(|run| *run != claimed.writer))?;
            self.version = Some(version);
        }
        (self.head.epoch, self.head.writer) = (claimed.epoch, claimed.writer);
        (self.head.sequence, self.head.reserved_by) = (0, None);
        self.reservation = None;
        Ok(())
    }

    /// Is `Busy` while a writer should leave the head to the run that has reserved it.
    pub(super) fn yield_to(&mut self, reserved_by: Option<String>) -> Result<()> {
        self.yielding
            .take_if(|(run, _)| Some(&*run) != reserved_by.as_ref());
        let Some(run) = reserved_by else {
            return Ok(());
        };
        let (_, since) = self.yielding.get_or_insert((run, Instant::now()));
        match since.elapsed() < RESERVED_FOR {
            true => Err(self.busy("a run that is starting from it")),
            false => Ok(()),
        }
    }

    /// Puts a head of this writer's. Returns the other head that is in its way, if one is.
    pub(super) fn try_head(&mut self, head: &Head) -> Result<Option<(Head, Version)>> {
        let put = match self.put_head(head) {
            Ok(Some(version)) => {
                self.version = Some(version);
                return Ok(None);
            }
            // It has waited for as long as it may.
            Err(error) if error.is_outage() => return Err(error),
            other => other,
        };
        // A put that reports a failure may have landed, so the head itself has to say.
        let (found, version) = Head::read(&self.store)?.ok_or_else(|| self.removed())?;
        if found.is_same_put(head) {
            // With the old version, the next put cannot overwrite a reservation unawares.
            if found.reserved_by.is_none() {
                self.version = Some(version);
            }
            return Ok(None);
        }
        match self.version.as_ref() == Some(&version) {
            true => Err(put.err().unwrap_or_else(|| self.obstinate())),
            false => Ok(Some((found, version))),
        }
    }

    /// Replaces the head if it is still the one that was last seen.
    fn put_head(&self, head: &Head) -> Result<Option<Version>> {
        let condition = (self.version.clone()).map_or(Condition::Absent, Condition::Unchanged);
        let bytes = Bytes::from(envelope::seal(head)?);
        (self.store).call("write", HEAD, |bucket, key| {
            bucket.put(key, bytes.clone(), condition.clone())
        })
    }

    fn removed(&self) -> Error {
        self.head_error("it was removed; run the job again with a new prefix")
    }

    pub(super) fn fenced(&self) -> Error {
        let root = self.address().as_path();
        Error::Fenced { root }
    }
}

impl Drop for Mirror {
    /// Gives back a reservation that never became a claim.
    fn drop(&mut self) {
        let Some(mut head) = self.reservation.take() else {
            return;
        };
        (head.reserved_by, self.store.patience) = (None, Patience::default());
        if let Err(error) = self.put_head(&head)
            && !error.is_interruption()
            && !head.writer.is_empty()
        {
            let pause = humantime::format_duration(RESERVED_FOR);
            events::warn(&format!(
                "{error}; a run that is live on this mirror pauses its uploads for {pause}"
            ));
        }
    }
}
