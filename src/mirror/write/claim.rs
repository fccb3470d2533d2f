//! Becoming a mirror's one writer, in two moves, so that a job that is refused fences nobody.
//!
//! A run first *reserves* the head. That holds the mirror still while the run fetches and restores:
//! the writer before it goes on with its steps, but publishes nothing. A run that is refused gives
//! the reservation back. One that is accepted *claims* the mirror, which fences that writer.

use std::time::Instant;

use bytes::Bytes;

use crate::mirror::bucket::{Condition, Version};
use crate::mirror::head::{HEAD, Head};
use crate::mirror::patience::Patience;
use crate::mirror::remote::{Mirror, TRIES, Tokens};
use crate::store::{Accept, envelope};
use crate::{Error, Result, events};

impl Mirror {
    /// Call [`Mirror::look`] first. It replaces the reservation of an earlier run.
    pub(in crate::mirror) fn reserve(&mut self, token: &str, check: Accept) -> Result<()> {
        let (own, mut replaced) = (token.into(), None);
        let reserved = self.put_reservation(token, check, &mut replaced);
        // Also after a failure, since the put may have landed.
        self.tokens = Some(Tokens { own, replaced });
        reserved
    }

    fn put_reservation(
        &mut self,
        token: &str,
        check: Accept,
        replaced: &mut Option<String>,
    ) -> Result<()> {
        let mut checked = self.head.job;
        for _ in 0..TRIES {
            replaced.clone_from(&self.head.reserved_by);
            let reserved = Head {
                reserved_by: Some(token.into()),
                ..self.head.clone()
            };
            let put = self.put_head(&reserved);
            if let Ok(Some(version)) = put {
                (self.head, self.version) = (reserved, Some(version));
            } else if put.as_ref().is_err_and(Error::is_outage) || !self.reread()? {
                return Err(put.err().unwrap_or_else(|| self.condition_refused()));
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
        Err(self.changing_too_fast())
    }

    /// Fails if a writer has moved on in spite of the reservation, and so may have deleted objects.
    pub(in crate::mirror) fn check_reservation(&self) -> Result<()> {
        let Some(reserved) = &self.reservation else {
            return Ok(());
        };
        match self.read_head()?.0.is_same_put(reserved) {
            true => Ok(()),
            false => Err(self.fenced()),
        }
    }

    /// Whether the reserved head still lacks a rewind that the run goes on from.
    pub(crate) fn has_missed_a_rewind(&self) -> bool {
        (self.reservation.as_ref()).is_some_and(|reserved| reserved.timeline < self.head.timeline)
    }

    /// Raises the epoch, which fences every earlier writer. After a failure it can be called again.
    pub(crate) fn claim(&mut self) -> Result<()> {
        let Some(reserved) = self.reservation.clone() else {
            return Ok(());
        };
        if self.yielding_since.is_some() {
            let (found, _) = self.read_head()?;
            if found.is_same_put(&reserved) {
                self.yield_to(found.reserved_by)?;
            }
        }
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
            self.yield_to(found.reserved_by)?;
            self.version = Some(version);
        }
        (self.head.epoch, self.head.writer) = (claimed.epoch, claimed.writer);
        (self.head.sequence, self.head.reserved_by) = (0, None);
        (self.reservation, self.tokens) = (None, None);
        Ok(())
    }

    /// Is `Busy` while a writer should leave the head to the run that has reserved it.
    pub(in crate::mirror) fn yield_to(&mut self, reserved_by: Option<String>) -> Result<()> {
        let is_own = |run: &String| self.tokens.as_ref().is_some_and(|t| t.own == *run);
        if self.is_ending || reserved_by.as_ref().is_none_or(is_own) {
            return Ok(());
        }
        let since = self.yielding_since.get_or_insert_with(Instant::now);
        match since.elapsed() < self.store.bucket.tuning().reserved_for {
            true => Err(self.busy("a run that is starting from it")),
            false => Ok(()),
        }
    }

    /// Puts a head of this writer's. Returns the other head that is in its way, if one is.
    pub(in crate::mirror) fn try_head(&mut self, head: &Head) -> Result<Option<(Head, Version)>> {
        let put = match self.put_head(head) {
            Ok(Some(version)) => {
                (self.version, self.yielding_since) = (Some(version), None);
                return Ok(None);
            }
            // It has waited for as long as it may.
            Err(error) if error.is_outage() => return Err(error),
            other => other,
        };
        // A put that reports a failure may have landed, so the head itself has to say.
        let (found, version) = self.read_head()?;
        if found.is_same_put(head) {
            self.yielding_since = None;
            // With the old version, the next put cannot overwrite a reservation unawares.
            if found.reserved_by.is_none() {
                self.version = Some(version);
            }
            return Ok(None);
        }
        match self.version.as_ref() == Some(&version) {
            true => Err(put.err().unwrap_or_else(|| self.condition_refused())),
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

    /// For a mirror that is known to have had a head.
    pub(in crate::mirror) fn read_head(&self) -> Result<(Head, Version)> {
        let why = "it is gone; mount its file system again, or if it was removed, run the job again with a new prefix";
        self.store.read_head()?.ok_or_else(|| self.head_error(why))
    }

    /// Leaves the head as it was before the reservation, unless another run has changed it since.
    fn give_back(&mut self, Tokens { own, replaced }: Tokens) -> Result<()> {
        self.store.patience = Patience::default();
        self.store.bucket.allow_last_calls();
        // Read again, since a later run may have replaced the reservation and restored it.
        let is_own = |(head, _): &(Head, _)| head.reserved_by.as_ref() == Some(&own);
        if let Some((mut head, version)) = self.store.read_head()?.filter(is_own) {
            (head.reserved_by, self.version) = (replaced, Some(version));
            self.put_head(&head)?;
        }
        Ok(())
    }

    pub(in crate::mirror) fn fenced(&self) -> Error {
        let root = self.address().as_path();
        Error::Fenced { root }
    }
}

impl Drop for Mirror {
    /// Gives back a reservation that never became a claim.
    fn drop(&mut self) {
        if let Some(tokens) = self.tokens.take()
            && let Err(error) = self.give_back(tokens)
        {
            let pause = humantime::format_duration(self.store.bucket.tuning().reserved_for);
            events::warn(&format!(
                "{error}; the mirror may stay reserved, so a run that is live on it pauses its \
                 uploads for up to {pause}"
            ));
        }
    }
}
