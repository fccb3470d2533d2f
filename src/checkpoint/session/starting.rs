//! From an open checkpoint to a running one.

use super::Session;
use super::together::Together;
use crate::Result;
use crate::checkpoint::adapter::Adapter;
use crate::checkpoint::commit::disk_forecast::Forecast;
use crate::checkpoint::commit::pipeline::Pipeline;
use crate::checkpoint::commit::schedule::Schedule;
use crate::checkpoint::config::Config;
use crate::checkpoint::config::deadline::TimeLimit;
use crate::checkpoint::mirroring::Mirroring;
use crate::checkpoint::resume::open::Links;
use crate::checkpoint::resume::restore::prepare;
use crate::looper::Plan;

/// A checkpoint that holds its root, and has not seen its job.
pub(in crate::checkpoint) struct Opened {
    pub(in crate::checkpoint) pipeline: Pipeline,
    pub(in crate::checkpoint) config: Config,
    pub(in crate::checkpoint) links: Links,
    pub(in crate::checkpoint) limit: TimeLimit,
}

impl Session {
    pub(in crate::checkpoint) fn start(
        opened: Opened,
        adapter: &mut (impl Adapter + ?Sized),
        plan: &Plan,
    ) -> Result<Self> {
        let Opened {
            pipeline,
            mut config,
            mut links,
            limit,
        } = opened;
        let publisher = &pipeline.publisher;
        pipeline.watch.restoring(plan);
        let prepared = prepare(publisher, &mut config, &mut links, adapter, plan)?;
        publisher.core().forecast = Some(Forecast::new(plan.len(), config.retention.keep_every));

        let Links { mut party, mirror } = links;
        publisher.core().alone = party.0.is_none();
        let mirrored = mirror.as_ref().map(|mirror| mirror.generations().to_vec());
        let mirroring = mirror.map(|mirror| Mirroring::start(mirror, publisher, &config));
        if let Some(mirroring) = party.confirm("the mirror", mirroring.transpose())? {
            publisher.mirroring.get_or_init(|| mirroring);
        }
        let together = party
            .0
            .map(|ranks| Together::start(ranks, publisher, mirrored))
            .transpose()?;
        if let Some(mirroring) = publisher.mirroring.get().filter(|_| together.is_none()) {
            // Also if it is there: that uploads what the mirror has lost, and deletes leftovers.
            let head = publisher.core().writer.pin_head();
            head.into_iter()
                .for_each(|head| mirroring.uploader.offer(head, Vec::new()));
        }
        pipeline.watch.idle();
        Ok(Self {
            schedule: Schedule::new(publisher.root.host.now(), limit.deadline),
            landed: None,
            limit,
            mirror_settled: false,
            together,
            pipeline,
            config,
            plan: plan.clone(),
            cursor: prepared.cursor,
            captured_at: 0,
            overdue: None,
            committed_late: adapter.takes_committed_late(),
            changed: prepared.changed,
            restorable: false,
        })
    }
}
