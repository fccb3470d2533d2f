//! A run's use of its mirror: what to upload, and how long to wait for it at the end.

use std::time::{Duration, Instant};

use super::commit::committer::Publisher;
use super::config::Config;
use crate::events::{self, Event};
use crate::mirror::{Mirror, Uploader};
use crate::store::{Listed, Pinned, Retention};
use crate::{Error, Result};

/// How long one wait lasts, so that an abort and the other ranks are heard in between.
const SLICE: Duration = Duration::from_millis(100);

pub(crate) struct Mirroring {
    pub(crate) uploader: Uploader,
    retention: Retention,
    /// The cursor that this attempt started from.
    resumed: u64,
    /// Whether the mirror still lists what a rewind has taken back.
    missed_a_rewind: bool,
}

impl Mirroring {
    /// For a writer that has begun, so that what it resumed is durable here first.
    pub(crate) fn start(
        mut mirror: Mirror,
        publisher: &Publisher,
        config: &Config,
    ) -> Result<Self> {
        if !config.checks_after_start {
            match mirror.claim() {
                // A later run is starting too. The uploader finds out what becomes of it.
                Err(Error::Busy { .. }) => {}
                claimed => claimed?,
            }
        }
        let retention = config.retention;
        let surplus = mirror.retain(retention);
        if !surplus.is_empty() {
            events::warn(&format!(
                "this run keeps fewer generations than the last, so its first commit drops those after these steps from {}: {}",
                mirror.address(),
                events::list(&surplus)
            ));
        }
        let (root, journal, handle) = (
            publisher.root.clone(),
            publisher.journal.clone(),
            publisher.handle.clone(),
        );
        let message = format!("mirroring to {}", mirror.address());
        let event = Event::new(
            "checkpoint_mirror_opened",
            handle.stats().durable() as u64,
            message,
        );
        journal.record(&mirror.address().stamp(event, mirror.cursor()));

        let resumed = handle.stats().durable() as u64;
        let alone = publisher.core().alone;
        let tell = move |cursor| {
            if alone {
                handle.note_mirrored(cursor as usize);
            }
        };
        let missed_a_rewind = mirror.has_missed_a_rewind();
        let uploader = Uploader::start(mirror, root, journal, tell)?;
        let mirroring = Self {
            uploader,
            retention,
            resumed,
            missed_a_rewind,
        };
        let listed = publisher
            .core()
            .writer
            .listing()
            .generations
            .into_iter()
            .rev();
        listed
            .filter(|listed| listed.cursor <= resumed)
            .for_each(|listed| mirroring.note(listed));
        Ok(mirroring)
    }

    /// A job that has finished a step is past all its checks. A mirror that lacks what was resumed,
    /// or a rewind, does not wait that long.
    pub(crate) fn step_begins(&self, cursor: usize) {
        let is_behind = self.uploader.mirrored().unwrap_or(0) < self.resumed;
        if cursor as u64 > self.resumed || is_behind || self.missed_a_rewind {
            self.uploader.claim();
        }
    }

    /// Hears of every generation that counts, whether or not it is offered.
    pub(crate) fn note(&self, listed: Listed) {
        if self.retention.pins(listed.cursor) {
            self.uploader.keep(listed);
        }
    }

    /// For a run alone, which mirrors whatever it commits.
    pub(crate) fn follow(&self, head: Pinned) {
        let listed = head.listed;
        self.uploader.claim();
        self.uploader.offer(head, Vec::new());
        self.note(listed);
    }

    /// Waits a little. Returns whether the mirror has all that it was offered, and whether the
    /// time is up.
    pub(crate) fn wait(&self, config: &Config, end: Option<Instant>) -> Result<(bool, bool)> {
        if config.is_aborted() {
            return Err(Error::aborted("wait for the mirror"));
        }
        let left = end.map_or(SLICE, |end| end.saturating_duration_since(Instant::now()));
        Ok((self.uploader.wait(left.min(SLICE))?, left.is_zero()))
    }

    /// The warning that the run ends before the mirror has all.
    pub(crate) fn behind(&self, cursor: usize) -> Event {
        let (address, mirrored) = (self.uploader.address(), self.uploader.mirrored());
        let held = match mirrored.unwrap_or(0) {
            held if held == cursor as u64 => "it lacks older generations, or objects".into(),
            held => format!("it holds {held} of the {cursor} steps that are durable here"),
        };
        let why = self
            .uploader
            .failure()
            .map_or(String::new(), |why| format!(" ({why})"));
        let message = format!(
            "the mirror {address} is behind as the run ends: {held}{why}; run the job again, or `stepkeep push`"
        );
        let event = Event::new("checkpoint_mirror_behind", cursor as u64, message);
        address.stamp(event, mirrored).warn_if(true)
    }
}
