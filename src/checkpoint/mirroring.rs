//! A run's use of its mirror: what to upload, and how long to wait for it at the end. With no
//! mirror, each call does nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::config::Config;
use super::reporter::{Reporter, warn_of_surplus};
use crate::events::Event;
use crate::mirror::{Mirror, Uploader};
use crate::store::{Listed, Pinned, Retention, Writer};
use crate::{Error, Result};

/// How long one wait lasts, so that an abort and the other ranks are heard in between.
const SLICE: Duration = Duration::from_millis(100);
/// With no limit from the caller, a wait ends once nothing has arrived for this long.
const STALLED_AFTER: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Mirroring {
    uploader: Option<Uploader>,
    retention: Retention,
    abort: Option<Arc<AtomicBool>>,
    /// The longest that a stop and the last step wait, if the caller set that.
    most_wait: Option<Duration>,
    /// The cursor that this attempt started from.
    resumed: u64,
    /// Whether the mirror still lists what a rewind has taken back.
    missed_a_rewind: bool,
}

/// What a short wait for the mirror came to.
pub(super) struct Waited {
    /// Whether the mirror has all that it was offered.
    pub(super) caught_up: bool,
    /// Whether the time is up.
    pub(super) late: bool,
}

impl Mirroring {
    /// It takes a writer, so that what was resumed is durable here first.
    pub(super) fn start(
        mirror: Option<Mirror>,
        writer: &Writer,
        config: &Config,
        reporter: &Reporter,
    ) -> Result<Self> {
        let Some(mut mirror) = mirror else {
            return Ok(Self::default());
        };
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
            warn_of_surplus(&format!(" from {}", mirror.address()), &surplus);
        }
        let (resumed, journal) = (
            reporter.progress.stats().durable() as u64,
            &reporter.journal,
        );
        let message = format!("mirroring to {}", mirror.address());
        let event = Event::new("checkpoint_mirror_opened", resumed, message);
        journal.record(&mirror.address().stamp(event, mirror.cursor()));

        let missed_a_rewind = mirror.has_missed_a_rewind();
        let progress = reporter.progress.clone();
        let on_upload = move |cursor| progress.note_uploaded(cursor);
        let uploader = Uploader::start(mirror, writer.root().clone(), journal.clone(), on_upload)?;
        let mirroring = Self {
            uploader: Some(uploader),
            retention,
            abort: config.abort.clone(),
            most_wait: config.mirror_wait,
            resumed,
            missed_a_rewind,
        };
        (writer.retained().rev()).for_each(|listed| mirroring.note(*listed));
        Ok(mirroring)
    }

    pub(super) fn is_on(&self) -> bool {
        self.uploader.is_some()
    }

    /// A job that has finished a step is past all its checks. A mirror that lacks what was resumed,
    /// or a rewind, does not wait that long.
    pub(super) fn step_begins(&self, cursor: usize) {
        if cursor as u64 > self.resumed || self.mirrored() < self.resumed || self.missed_a_rewind {
            self.uploader.iter().for_each(Uploader::claim);
        }
    }

    /// Hears of every generation that counts, whether or not it is offered.
    pub(super) fn note(&self, listed: Listed) {
        if self.retention.keeps_forever(listed.cursor) {
            self.uploader
                .iter()
                .for_each(|uploader| uploader.keep(listed));
        }
    }

    /// Has `head` uploaded. `agreed` is the cursor that the mirrors of all ranks hold.
    pub(super) fn offer(&self, head: Pinned, agreed: Option<u64>) {
        if let Some(uploader) = &self.uploader {
            uploader.offer(head, Vec::from_iter(agreed));
        }
    }

    /// Has a new commit uploaded, for a run that mirrors whatever it commits.
    pub(super) fn follow(&self, head: Pinned) {
        let listed = head.listed;
        self.uploader.iter().for_each(Uploader::claim);
        self.offer(head, None);
        self.note(listed);
    }

    /// Fails once another writer has taken the mirror over.
    pub(super) fn check(&self) -> Result<()> {
        self.uploader.iter().try_for_each(Uploader::check)
    }

    /// How many steps the mirror holds.
    pub(super) fn mirrored(&self) -> u64 {
        (self.uploader.as_ref().and_then(Uploader::mirrored)).unwrap_or(0)
    }

    pub(super) fn has_caught_up(&self) -> bool {
        self.uploader.iter().any(Uploader::has_caught_up)
    }

    /// Whether the upload cannot end, because the root's own copy is damaged.
    pub(super) fn is_stuck(&self) -> bool {
        self.uploader.iter().any(Uploader::is_stuck)
    }

    /// The time to allow for the last upload, which may have to wait for the one before.
    pub(super) fn time_needed(&self) -> Duration {
        let one = self.uploader.as_ref().map(Uploader::upload_time);
        let both = one.unwrap_or_default().saturating_mul(2);
        self.most_wait.map_or(both, |most| both.min(most))
    }

    /// Adds to an event how far the mirror is.
    pub(super) fn stamp(&self, event: Event) -> Event {
        match &self.uploader {
            Some(uploader) => uploader.address().stamp(event, uploader.mirrored()),
            None => event,
        }
    }

    /// Waits a little, and not beyond `end`.
    pub(super) fn wait(&self, end: Option<Instant>) -> Result<Waited> {
        let left = end.map_or(SLICE, |end| end.saturating_duration_since(Instant::now()));
        // Relaxed: it only ends a wait.
        let is_aborted = self.abort.iter().any(|flag| flag.load(Ordering::Relaxed));
        let caught_up = match &self.uploader {
            Some(_) if is_aborted => return Err(Error::aborted("wait for the mirror")),
            Some(uploader) => uploader.wait(left.min(SLICE))?,
            None => true,
        };
        let has_stalled = |uploader: &Uploader| uploader.stalled_for() >= STALLED_AFTER;
        let gives_up =
            !caught_up && self.most_wait.is_none() && self.uploader.iter().any(has_stalled);
        let late = left.is_zero() || gives_up;
        Ok(Waited { caught_up, late })
    }

    /// Warns that the run ends before the mirror has all.
    pub(super) fn report_behind(&self, reporter: &Reporter) {
        let Some(uploader) = &self.uploader else {
            return;
        };
        let (address, mirrored) = (uploader.address(), uploader.mirrored());
        let cursor = reporter.progress.stats().durable();
        let has = match mirrored.unwrap_or(0) {
            steps if steps == cursor as u64 => {
                "it lacks older checkpoints, or some of their files".into()
            }
            steps => format!("it holds {steps} of the {cursor} steps that are durable here"),
        };
        let why = uploader
            .failure()
            .map_or(String::new(), |why| format!(" ({why})"));
        let message = format!(
            "the mirror {address} is behind as the run ends: {has}{why}; run the job again, or `stepkeep push`"
        );
        let event = Event::new("checkpoint_mirror_behind", cursor as u64, message);
        (reporter.journal).record(&address.stamp(event, mirrored).warn_if(true));
    }
}
