//! The start of an attempt: compare, verify, decode, restore, and only then change the root.

use super::open::{Links, nothing_to_resume};
use super::select::search;
use crate::checkpoint::adapter::Adapter;
use crate::checkpoint::commit::committer::Publisher;
use crate::checkpoint::config::Config;
use crate::checkpoint::config::options::Resume;
use crate::checkpoint::identity::compatibility::{Accepted, Admission};
use crate::checkpoint::identity::job;
use crate::checkpoint::identity::job::Job;
use crate::checkpoint::ranks::collective::Party;
use crate::checkpoint::stored::Artifacts;
use crate::events::{self, Event};
use crate::looper::Plan;
use crate::store::{Found, Strangers, Whole};
use crate::{Damage, Difference, Error, Result, state};

/// Where an attempt starts.
pub(crate) struct Prepared {
    pub(crate) cursor: usize,
    /// What `allow_changes` let pass.
    pub(crate) changed: Vec<Difference>,
}

pub(crate) fn prepare<A: Adapter + ?Sized>(
    publisher: &Publisher,
    config: &mut Config,
    links: &mut Links,
    adapter: &mut A,
    plan: &Plan,
) -> Result<Prepared> {
    let record = |event| publisher.journal.record(&event);
    let listed = publisher.core().writer.listed_cursor().unwrap_or(0);
    let message = format!("preparing {}", publisher.root.path.display());
    record(Event::new("checkpoint_prepare", listed, message).with("steps", plan.len()));
    let rejected = |mut error: Error| {
        if let Error::Corrupt { damage, .. } = &mut error {
            name_steps(damage, plan);
        }
        record(Event::failure(
            "checkpoint_prepare_rejected",
            listed,
            &error,
        ));
        error
    };

    let job =
        (adapter.identity()).and_then(|identity| Job::new(identity, plan, links.party.0.as_ref()));
    let job = job.and_then(|job| Ok((job.encode()?, job)));
    let ((job_bytes, job), lengths) =
        (links.party.report("the plan", job, |_| plan.len())).map_err(rejected)?;
    let begin = |party: &mut Party, cursor: u64| {
        let begun = publisher.core().writer.begin(job_bytes);
        party.confirm("the start", begun)?;
        let strangers = match cursor < plan.len() as u64 {
            true => Strangers::Remove,
            false => Strangers::Keep,
        };
        publisher.handle.shelf().remove_old_scratch(strangers);
        Ok(())
    };
    if let Some(rank) = lengths.iter().position(|steps| *steps != plan.len()) {
        let reason = format!(
            "its plan has {} steps, and this one {}",
            lengths[rank],
            plan.len()
        );
        return Err(rejected(Error::Rank { rank, reason }));
    }

    // Before the mirror adds generations.
    let surplus = publisher.core().writer.surplus();
    let (root, job) = (&publisher.root, &job);
    let found = search(
        &mut publisher.core().writer,
        links,
        &mut Admission { root, config, job },
        record,
    );
    let Some((found, accepted)) = found.map_err(rejected)? else {
        if config.resume == Resume::Required {
            return Err(rejected(nothing_to_resume(config)));
        }
        begin(&mut links.party, 0).map_err(rejected)?;
        return Ok(Prepared {
            cursor: 0,
            changed: Vec::new(),
        });
    };

    let Found { whole, passed_over } = found;
    let cursor = whole.generation.manifest.cursor;
    report_fallback(passed_over, cursor, plan, record);
    record(topology_event(cursor, &accepted, config));
    let (message, changed) = match &accepted.changed[..] {
        [] => (format!("restoring {cursor}"), false),
        list => (
            format!(
                "restoring {cursor} with allowed changes: {}",
                events::list(list)
            ),
            true,
        ),
    };
    let event = Event::new("checkpoint_restore_begin", cursor, message);
    record(event.with("changed", &accepted.changed).warn_if(changed));

    let table = whole.generation.table.clone();
    let restored = restore(publisher, adapter, whole).map_err(|e| publisher.workspace.explain(e));
    let restored = links
        .party
        .confirm("the restore", restored)
        .and_then(|()| begin(&mut links.party, cursor));
    restored.inspect_err(|e| record(Event::failure("checkpoint_restore_failed", cursor, e)))?;
    let message = format!("resumed after {cursor} of {} steps", plan.len());
    record(
        Event::new("checkpoint_restore_complete", cursor, message).with("artifacts", table.size()),
    );
    if !surplus.is_empty() && (cursor as usize) < plan.len() {
        events::warn(&format!(
            "this run keeps fewer generations than the last, so its first commit drops those after these steps: {}",
            events::list(&surplus)
        ));
    }
    publisher.handle.note_resumed(cursor as usize, table);
    Ok(Prepared {
        cursor: cursor as usize,
        changed: accepted.changed,
    })
}

fn restore<A: Adapter + ?Sized>(
    publisher: &Publisher,
    adapter: &mut A,
    mut whole: Whole,
) -> Result<()> {
    let state = state::from_value(job::take_state(&publisher.root, &mut whole)?)?;
    adapter.restore(
        state,
        Artifacts::new(publisher.handle.shelf(), whole.generation.table),
    )
}

fn topology_event(cursor: u64, accepted: &Accepted, config: &Config) -> Event {
    let message = match accepted.same_gpus {
        true => "the devices match",
        false => "resuming on other GPUs of the same model: results may not be bit-exact",
    };
    Event::new("checkpoint_topology_validated", cursor, message)
        .with("stored", &accepted.devices)
        .with("current", &config.devices)
        .with("same_gpus", accepted.same_gpus)
        .warn_if(!accepted.same_gpus)
}

/// Says of each damaged generation that the one at `cursor` is used instead.
pub(crate) fn report_fallback(
    passed_over: Vec<(u64, Vec<Damage>)>,
    cursor: u64,
    plan: &Plan,
    report: impl Fn(Event),
) {
    for (damaged, mut damage) in passed_over {
        name_steps(&mut damage, plan);
        let reason = events::list(&damage);
        let message = format!(
            "the generation after {damaged} steps is damaged, so {cursor} is used: {reason}"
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
