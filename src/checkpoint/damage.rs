//! Describing damage in the plan's terms.

use crate::events::Event;
use crate::looper::Plan;
use crate::store::PassedOver;
use crate::{Damage, Error, events};

/// Says of each damaged generation that the one at `cursor` is used instead.
pub(super) fn report_fallback(
    passed_over: PassedOver,
    cursor: u64,
    plan: &Plan,
    report: impl Fn(Event),
) {
    for (damaged, mut damage) in passed_over {
        name_steps(&mut damage, plan);
        let reason = events::list(&damage);
        let message = format!(
            "the checkpoint after {damaged} steps is damaged, so the one after {cursor} is used: \
             {reason}"
        );
        let event = Event::new("checkpoint_fallback", cursor, message);
        report(
            event
                .with("damaged", damaged)
                .with("reason", reason)
                .warn_if(true),
        );
    }
}

/// The store knows the steps that made damaged artifacts only by position.
pub(crate) fn name_steps(damage: &mut [Damage], plan: &Plan) {
    for artifact in damage.iter_mut().flat_map(|damage| &mut damage.artifacts) {
        artifact.step_name = plan
            .steps()
            .get(artifact.step as usize)
            .map(ToString::to_string);
    }
}

/// Names the steps in an error about damage. Any other passes as it is.
pub(super) fn with_step_names(mut error: Error, plan: &Plan) -> Error {
    if let Error::Corrupt { damage, .. } = &mut error {
        name_steps(damage, plan);
    }
    error
}
