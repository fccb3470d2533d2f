//! Finding the live writer of a root without contending with it, and asking it to stop.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::status_file::read_pulse;
use super::{DEAD_AFTER, RENEWED_WITHIN, Record, busy, read_record};
use crate::error::IoContext;
use crate::events::Event;
use crate::store::format::layout::{LEASE, STOP, WORK};
use crate::store::journal::Journal;
use crate::store::root::Root;
use crate::sys::disk::{Create, optional};
use crate::sys::host::{Liveness, Process};
use crate::{Error, Result};

/// A heartbeat that is older than this by our clock is not put down to the other host's clock.
const SKEW: Duration = Duration::from_secs(300);
/// How a pulse begins if its writer repeats it every second, and how long to wait for the next.
const BEATING_PULSE: &[u8] = br#"{"beat":"#;
const PULSE_WAIT: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub(crate) struct Holder {
    pub(crate) process: Process,
    /// For how long its heartbeat has been silent, if it lives on this host all the same. It is
    /// then suspended, or its file system hangs.
    pub(crate) frozen: Option<Duration>,
    /// Its last heartbeat, by its own clock.
    pub(crate) renewed_ms: u64,
    folder: PathBuf,
}

/// Who has a folder in `work/`.
#[derive(Default)]
pub(crate) struct Writers {
    pub(crate) live: Option<Holder>,
    /// Whether some writer died without releasing the root.
    pub(crate) died: bool,
}

/// A look at a root's writers that has not waited. One on another host whose heartbeat is old may
/// be dead, or have another clock. It counts as dead until [`Sighting::confirm`] finds otherwise.
/// The wait for that runs from the look, so many roots can share one.
pub(crate) struct Sighting {
    certain: Writers,
    doubts: Vec<Doubt>,
    /// By the host's monotonic clock.
    time: Duration,
}

struct Doubt {
    holder: Holder,
    pulse: Option<Vec<u8>>,
}

/// What to wait for from a writer that may be dead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SignOfLife {
    /// A renewal of its lease.
    Lease,
    /// Its next pulse, which comes sooner, or a renewal if it writes no pulse.
    Pulse,
}

impl Writers {
    /// Unlike an opener, this trusts wall clocks, to spare a wait: a wrong answer changes nothing.
    pub(crate) fn of(root: &Root) -> Result<Self> {
        let mut sighting = Sighting::of(root)?;
        sighting.confirm(root, SignOfLife::Lease)?;
        Ok(sighting.writers())
    }
}

impl Sighting {
    pub(crate) fn of(root: &Root) -> Result<Self> {
        let (mut certain, mut doubts) = (Writers::default(), Vec::new());
        for folder in root.token_folders(WORK)? {
            let Some(record) = record(root, &folder)? else {
                continue;
            };
            let renewed_ms = record.renewed_ms;
            let age = Duration::from_millis(root.host.wall_ms().abs_diff(renewed_ms));
            let liveness = root.host.liveness(&record.process);
            let holder = Holder {
                process: record.process,
                frozen: Some(age).filter(|age| liveness == Liveness::Alive && *age >= DEAD_AFTER),
                renewed_ms,
                folder,
            };
            match liveness {
                Liveness::Alive => certain.live = Some(holder),
                Liveness::Unknown if age < DEAD_AFTER => certain.live = Some(holder),
                Liveness::Unknown if age < SKEW => doubts.push(Doubt {
                    pulse: read_pulse(root, &holder.attempt()),
                    holder,
                }),
                _ => certain.died = true,
            }
        }
        Ok(Sighting {
            certain,
            doubts,
            time: root.host.now(),
        })
    }

    pub(crate) fn writers(&self) -> Writers {
        Writers {
            live: self.certain.live.clone(),
            died: self.certain.died || !self.doubts.is_empty(),
        }
    }

    /// Settles every doubt, and returns whether a writer that counted as dead was not.
    pub(crate) fn confirm(&mut self, root: &Root, sign: SignOfLife) -> Result<bool> {
        let mut changed = false;
        for doubt in std::mem::take(&mut self.doubts) {
            let pulse = (doubt.pulse).filter(|pulse| pulse.starts_with(BEATING_PULSE));
            let wait = match pulse {
                Some(_) if sign == SignOfLife::Pulse => PULSE_WAIT,
                _ => RENEWED_WITHIN,
            };
            (root.host).sleep((self.time + wait).saturating_sub(root.host.now()));
            let has_pulsed = || {
                let both = pulse.zip(read_pulse(root, &doubt.holder.attempt()));
                both.is_some_and(|(before, now)| before != now)
            };
            match record(root, &doubt.holder.folder)? {
                Some(now) if now.renewed_ms == doubt.holder.renewed_ms && !has_pulsed() => {
                    self.certain.died = true;
                }
                Some(_) => (self.certain.live, changed) = (Some(doubt.holder), true),
                // It has ended in good order, or a new writer has replaced it.
                None => {
                    let now = Sighting::of(root)?.writers();
                    (self.certain.live, changed) = (now.live, true);
                }
            }
        }
        Ok(changed)
    }
}

fn record(root: &Root, folder: &Path) -> Result<Option<Record>> {
    let bytes = read_record(root, folder).at("read", &folder.join(LEASE))?;
    Ok(bytes.and_then(|bytes| Record::decode(&bytes)))
}

impl Holder {
    /// Returns `false` if the writer has ended meanwhile.
    pub(crate) fn ask_to_stop(&self, root: &Root) -> Result<bool> {
        let path = self.folder.join(STOP);
        let written = optional(root.disk.write(&path, Create::Append, b""));
        if written.at("write", &path)?.is_none() {
            return Ok(false);
        }
        // The request goes with the folder, so this is what tells a script not to requeue a run
        // that then ends in some other way.
        let event = Event::new(
            "checkpoint_stop_requested",
            0,
            "an operator asked for a stop",
        );
        Journal::add_from_outside(root, Some(&self.attempt()), &event)?;
        Ok(true)
    }

    /// The name of its attempt.
    pub(crate) fn attempt(&self) -> String {
        let name = self.folder.file_name().unwrap_or_default();
        name.to_string_lossy().into()
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.folder == other.folder
    }

    pub(crate) fn busy(&self, root: &Root) -> Error {
        busy(root, Some(&self.process))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::lease::RENEW_EVERY;
    use crate::store::write::leased_root::LeasedRoot;
    use crate::sys::sim::{Locks, Machine};

    #[test]
    fn roots_with_writers_in_doubt_share_one_wait() {
        let machine = Machine::new(Locks::Unsupported);
        let (far, here) = (machine.process_on("far"), machine.process_on("here"));
        let paths = ["/data/a", "/data/b", "/data/c"].map(Path::new);
        let open = |path| LeasedRoot::open(path, far.env()).unwrap();
        let _writers = paths.map(open);
        far.kill();
        machine.set_wall_ms(here.env().host.wall_ms() + 2 * DEAD_AFTER.as_millis() as u64);

        let (roots, began) = (
            paths.map(|p| Root::new(p, here.env()).unwrap()),
            machine.now(),
        );
        let sightings = roots.each_ref().map(|root| Sighting::of(root).unwrap());
        assert_eq!(machine.now(), began);
        for (root, mut sighting) in roots.iter().zip(sightings) {
            assert!(!sighting.confirm(root, SignOfLife::Pulse).unwrap());
            let Writers { live, died } = sighting.writers();
            assert!(died && live.is_none());
        }
        // They have no pulse, so they get the time for a lease.
        assert_eq!(machine.now() - began, RENEW_EVERY * 3 / 2);
    }
}
