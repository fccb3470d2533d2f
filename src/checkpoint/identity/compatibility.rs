//! Whether a stored generation is this run's to continue.

use std::path::Path;

use super::differences::Comparison;
use super::job::{Job, Notes, RESERVED};
use super::{differences, job};
use crate::checkpoint::config::Config;
use crate::checkpoint::ranks::layouts::{Layouts, RESHARD_HINT, WORLD_SIZE};
use crate::devices::{self, Placement};
use crate::store::{Manifest, Root};
use crate::{Difference, Error, Result};

/// A stored generation that this run may continue.
pub(crate) struct Accepted {
    pub(crate) notes: Notes,
    pub(crate) same_gpus: bool,
    pub(crate) placement: Placement,
    /// What `allow_changes` let pass.
    pub(crate) changed: Vec<Difference>,
}

/// Compares stored generations with this run's identity, plan and devices.
pub(crate) struct Compatibility<'a> {
    pub(crate) root: &'a Root,
    pub(crate) config: &'a mut Config,
    pub(crate) job: &'a Job,
    pub(crate) layouts: &'a Layouts,
    /// The notes of the root's newest generation, once they are read.
    pub(crate) own: Option<Notes>,
}

/// The name by which `allow_changes` lets the steps that are left change.
const PLAN: &str = "plan";

impl Compatibility<'_> {
    /// Compares the identity and the plan. `place` is the root or the mirror that has them.
    pub(crate) fn check_job(&self, place: &Path, manifest: &Manifest, stored: &[u8]) -> Result<()> {
        let (stored, notes) = job::read(self.root, manifest, stored)?;
        let any_layout = self.is_other_layout(place, manifest);
        let (Comparison { refused, .. }, advice) =
            self.compare(place, (&stored, &notes), manifest.cursor, any_layout);
        match refused.is_empty() {
            true => Ok(()),
            false => Err(Error::Mismatch {
                differences: refused,
                advice,
            }),
        }
    }

    /// Whether this is a generation of another number of ranks, from which the job has moved on
    /// or is about to.
    pub(crate) fn is_other_layout(&self, place: &Path, manifest: &Manifest) -> bool {
        let own = self.job.identity.get(WORLD_SIZE);
        let stored = Notes::of(manifest).and_then(|notes| notes.world_size);
        let is_left = |newest| place == &*self.root.path || manifest.cursor <= newest;
        stored.is_some_and(|size| own != Some(&size.into()))
            && self.layouts.newest.is_some_and(is_left)
    }

    /// Compares the identity, the plan and the devices.
    pub(crate) fn accept(
        &mut self,
        place: &Path,
        manifest: &Manifest,
        stored: &[u8],
    ) -> Result<Accepted> {
        self.accept_if(place, manifest, stored, false)
    }

    /// Like [`Compatibility::accept`], for a generation that is to be resharded.
    pub(crate) fn accept_other_layout(
        &mut self,
        manifest: &Manifest,
        stored: &[u8],
    ) -> Result<Accepted> {
        self.accept_if(&self.root.path, manifest, stored, true)
    }

    fn accept_if(
        &mut self,
        place: &Path,
        manifest: &Manifest,
        stored: &[u8],
        any_layout: bool,
    ) -> Result<Accepted> {
        let ((stored, notes), cursor) = (job::read(self.root, manifest, stored)?, manifest.cursor);
        let (
            Comparison {
                mut refused,
                allowed,
            },
            advice,
        ) = self.compare(place, (&stored, &notes), cursor, any_layout);
        if refused.is_empty() && cursor < notes.finished(cursor) && !self.config.replay {
            return Err(needs_replay(place, notes.finished(cursor)));
        }
        let devices = &notes.devices;
        let config = &mut *self.config;
        let needs_gpus = !devices.gpus().is_empty() || config.maps_to_a_gpu();
        let no_driver = match config.look_for_gpus(needs_gpus) {
            Ok(()) => None,
            // On a machine with no driver, the comparison says which GPUs are missing.
            Err(error) if needs_gpus && !devices::has_driver() => Some(error),
            // A driver that fails may work later, and says nothing of whose root this is.
            Err(error) if refused.is_empty() => return Err(error),
            Err(_) => {
                return Err(Error::Mismatch {
                    differences: refused,
                    advice,
                });
            }
        };
        let mut compared = devices::compare(devices, &config.devices, config.device_check);
        if let (Err(Error::Mismatch { advice, .. }), Some(why)) = (&mut compared, no_driver) {
            *advice = format!("{why}; to go on without GPUs, set the device check to `any`");
        }
        match compared {
            Ok(same_gpus) if refused.is_empty() => {
                return Ok(Accepted {
                    placement: config.placement_from(devices)?,
                    notes,
                    same_gpus,
                    changed: allowed,
                });
            }
            Err(error) if refused.is_empty() => return Err(error),
            Err(Error::Mismatch { differences, .. }) => refused.extend(differences),
            _ => {}
        }
        Err(Error::Mismatch {
            differences: refused,
            advice,
        })
    }

    fn compare(
        &self,
        place: &Path,
        (stored, notes): (&Job, &Notes),
        cursor: u64,
        any_layout: bool,
    ) -> (Comparison, String) {
        let fork = notes.fork.iter().filter(|fork| cursor <= fork.at as u64);
        let mut allow = self.config.allow_changes.clone();
        allow.extend(fork.flat_map(|fork| fork.allow_changes.clone()));
        if any_layout {
            allow.extend(
                self.config
                    .per_rank
                    .iter()
                    .cloned()
                    .chain([RESERVED.into()]),
            );
        }
        let mut found = differences::compare(&stored.identity, &self.job.identity, &allow);
        // No pattern lets a rank take another's place.
        let is_ours = |d: &mut Difference| d.path().split('.').next() == Some(RESERVED);
        if !any_layout {
            found.refused.extend(found.allowed.extract_if(.., is_ours));
        }

        let finished = notes.finished(cursor) as usize;
        let mut plan = differences::compare_plans(&stored.plan, &self.job.plan);
        let keeps_finished =
            stored.plan.steps().get(..finished) == self.job.plan.steps().get(..finished);
        if keeps_finished && allow.iter().any(|path| path == PLAN) {
            found.allowed.append(&mut plan);
        }
        let kind = match place == &*self.root.path {
            true => "root",
            false => "mirror",
        };
        let own = self.own.as_ref().filter(|_| kind == "mirror");
        let lineage = own.and_then(|own| notes.other_lineage(own));
        let hint = match () {
            () if lineage.is_some() => "; a fork needs a mirror of its own",
            () if found.refused.iter().any(|d| d.path() == WORLD_SIZE) => RESHARD_HINT,
            () if found.refused.iter_mut().any(is_ours) => "",
            () if plan.is_empty() => {
                ". If a change cannot alter the result, give its name from the list above to \
                 allow_changes or --allow-change"
            }
            () if keeps_finished => {
                "; to change the steps that are left, allow the path `plan` in allow_changes"
            }
            () => "; finished steps cannot change, but `stepkeep fork` goes back to before them",
        };
        let place = place.display();
        found.refused.extend(plan.into_iter().chain(lineage));
        let advice = format!("resume {place} with the same settings, or use another {kind}{hint}");
        (found, advice)
    }
}

fn needs_replay(place: &Path, reused: u64) -> Error {
    let [stored, current] = [format!("{reused} steps to replay"), "replay off".into()].map(Some);
    Error::Mismatch {
        differences: vec![Difference::new("replay", stored, current)],
        advice: format!(
            "{} is a fork that has the results of those steps, but not the state after them. \
             Make the loop skip the work of a reused step and set `replay`, or fork at a step \
             whose checkpoint is still kept (`stepkeep status` lists those as generations)",
            place.display()
        ),
    }
}
