//! Whether a stored generation is this run's to continue.

use std::path::Path;

use super::differences::Comparison;
use super::job::{Job, Notes, RESERVED};
use super::{differences, job};
use crate::checkpoint::config::Config;
use crate::devices::{self, Placement, Topology};
use crate::store::{Manifest, Root};
use crate::{Difference, Error, Result};

/// A stored generation that this run may continue.
pub(crate) struct Accepted {
    pub(crate) devices: Topology,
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
}

impl Compatibility<'_> {
    /// Compares the identity and the plan. `place` is the root or the mirror that has them.
    pub(crate) fn check_job(&self, place: &Path, manifest: &Manifest, stored: &[u8]) -> Result<()> {
        let (stored, _) = job::read(self.root, manifest, stored)?;
        let (Comparison { refused, .. }, advice) = self.compare(place, &stored);
        match refused.is_empty() {
            true => Ok(()),
            false => Err(Error::Mismatch {
                differences: refused,
                advice,
            }),
        }
    }

    /// Compares the identity, the plan and the devices.
    pub(crate) fn accept(
        &mut self,
        place: &Path,
        manifest: &Manifest,
        stored: &[u8],
    ) -> Result<Accepted> {
        let (stored, Notes { devices, .. }) = job::read(self.root, manifest, stored)?;
        let (
            Comparison {
                mut refused,
                allowed,
            },
            advice,
        ) = self.compare(place, &stored);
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
        let mut compared = devices::compare(&devices, &config.devices, config.device_check);
        if let (Err(Error::Mismatch { advice, .. }), Some(why)) = (&mut compared, no_driver) {
            *advice = format!("{why}; to go on without GPUs, set the device check to `any`");
        }
        match compared {
            Ok(same_gpus) if refused.is_empty() => {
                return Ok(Accepted {
                    placement: config.placement_from(&devices)?,
                    devices,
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

    fn compare(&self, place: &Path, stored: &Job) -> (Comparison, String) {
        let allow = &self.config.allow_changes;
        let mut comparison = differences::compare(&stored.identity, &self.job.identity, allow);
        // No pattern lets a rank take another's place.
        let is_ours = |d: &mut Difference| d.path().split('.').next() == Some(RESERVED);
        comparison
            .refused
            .extend(comparison.allowed.extract_if(.., is_ours));

        let plan_differences = differences::compare_plans(&stored.plan, &self.job.plan);
        let kind = if place == &*self.root.path {
            "root"
        } else {
            "mirror"
        };
        let mut advice = format!(
            "resume {} with the same settings, or use another {kind}",
            place.display()
        );
        if plan_differences.is_empty() && !comparison.refused.iter_mut().any(is_ours) {
            advice.push_str("; a change that cannot alter the result can be allowed by its path");
        }
        comparison.refused.extend(plan_differences);
        (comparison, advice)
    }
}
