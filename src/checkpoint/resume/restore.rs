//! The start of an attempt: select, decode, restore, and only then change the root.

use std::sync::Arc;

use bytes::Bytes;

use super::open::nothing_to_resume;
use super::reshard::OldLayout;
use super::select::{Found, Selection, select};
use crate::checkpoint::adapter::{Adapter, Replay};
use crate::checkpoint::config::Config;
use crate::checkpoint::config::options::Resume;
use crate::checkpoint::damage::{report_fallback, with_step_names};
use crate::checkpoint::identity::compatibility::{Accepted, Compatibility};
use crate::checkpoint::identity::job;
use crate::checkpoint::identity::job::{Heritage, Job};
use crate::checkpoint::ranks::collective::Collective;
use crate::checkpoint::ranks::layouts::Layouts;
use crate::checkpoint::reporter::{Reporter, warn_of_surplus};
use crate::checkpoint::step_log;
use crate::checkpoint::stored::Artifacts;
use crate::devices::{DeviceCheck, Placement};
use crate::events::Event;
use crate::looper::Plan;
use crate::mirror::{Mirror, Recovery};
use crate::store::{
    Current, Hashed, LateCheck, LeasedRoot, Loaded, RunSettings, Strangers, Table, Verified, Writer,
};
use crate::sys::sync::lock;
use crate::{Difference, Error, Result, Value, events, state};

/// A run that is ready for its next step.
pub(crate) struct Resumed {
    pub(crate) writer: Writer,
    pub(crate) cursor: usize,
    pub(crate) heritage: Heritage,
    /// Whether the root itself holds the generation at the cursor. After a reshard it does not.
    pub(crate) is_own: bool,
    pub(crate) late: Option<Arc<LateCheck>>,
}

/// The parts of an open checkpoint that a resume works with.
pub(crate) struct Restorer<'a> {
    pub(crate) config: &'a mut Config,
    pub(crate) collective: &'a mut Collective,
    pub(crate) mirror: Option<&'a mut Mirror>,
    pub(crate) reporter: &'a Reporter,
    pub(crate) plan: &'a Plan,
}

impl Restorer<'_> {
    /// Takes the job to the newest whole generation, if there is one, and begins to write the root.
    pub(crate) fn resume(
        mut self,
        leased: LeasedRoot,
        attempt: String,
        adapter: &mut (impl Adapter + ?Sized),
    ) -> Result<Resumed> {
        let (plan, journal, retention) = (self.plan, &self.reporter.journal, self.config.retention);
        let listed = leased.found.cursors().next().unwrap_or(0);
        let message = format!("preparing {}", leased.root.path.display());
        journal
            .record(&Event::new("checkpoint_prepare", listed, message).with("steps", plan.len()));
        let rejected = |error| {
            let error = with_step_names(error, plan);
            journal.record(&Event::failure(
                "checkpoint_prepare_rejected",
                listed,
                &error,
            ));
            error
        };

        let (job, bytes) = self.job(adapter).map_err(rejected)?;
        let run = RunSettings {
            job: bytes,
            attempt,
            retention,
        };
        let Selection {
            listing,
            found,
            passed_over,
        } = self.select(&leased, &job).map_err(rejected)?;
        let Some((found, accepted)) = found else {
            return Ok(Resumed {
                writer: self.begin(leased, listing, None, run).map_err(rejected)?,
                cursor: 0,
                heritage: Heritage::default(),
                is_own: true,
                late: None,
            });
        };

        let surplus = retention.surplus_of(&leased.found);
        let (cursor, late, is_own) = match &found {
            Found::Own(Loaded { generation, .. }) => {
                let late = generation.late_check().cloned();
                (generation.listed.cursor, late, true)
            }
            Found::OtherLayout(old) => (old.cursor, None, false),
        };
        report_fallback(passed_over, cursor, plan, |event| journal.record(&event));
        journal.record(&topology_event(cursor, &accepted, self.config));
        journal.record(&restore_event(cursor, &accepted.changed));
        let heritage = Heritage::of(&accepted.notes, cursor, accepted.changed);
        let progress = &self.reporter.progress;
        progress.placement.get_or_init(|| accepted.placement);
        lock(&progress.log).reused = heritage.reused();
        let writer = match found {
            Found::Own(loaded) => self.resume_own(leased, listing, loaded, run, adapter),
            Found::OtherLayout(old) => self.resume_resharded(leased, listing, old, run, adapter),
        };
        let writer = writer.inspect_err(|e| {
            journal.record(&Event::failure("checkpoint_restore_failed", cursor, e))
        })?;

        let table = writer.table();
        let message = format!("resumed after {cursor} of {} steps", plan.len());
        let event = Event::new("checkpoint_restore_complete", cursor, message);
        journal.record(&event.with("artifacts", table.size()));
        if !surplus.is_empty() && (cursor as usize) < plan.len() {
            warn_of_surplus("", &surplus);
        }
        self.reporter.progress.note_resumed(cursor as usize, table);
        Ok(Resumed {
            writer,
            cursor: cursor as usize,
            heritage,
            is_own,
            late,
        })
    }

    /// This run's identity and plan, and their stored form. All ranks must have as many steps.
    fn job(&mut self, adapter: &(impl Adapter + ?Sized)) -> Result<(Job, Bytes)> {
        let job = adapter.identity().and_then(|identity| {
            let (identity, plan) = (self.collective.identify(identity)?, self.plan.clone());
            let job = Job { identity, plan };
            job.encode().map(|bytes| (job, bytes))
        });
        let own = self.plan.len();
        let (job, lengths) = self.collective.report("the plan", job, |_| own)?;
        match lengths
            .into_iter()
            .enumerate()
            .find(|(_, steps)| *steps != own)
        {
            None => Ok(job),
            Some((rank, steps)) => {
                let reason = format!(
                    "its plan has {steps} steps, and this one {own}; give every rank the same \
                     number of steps"
                );
                Err(Error::Rank { rank, reason })
            }
        }
    }

    fn select(&mut self, leased: &LeasedRoot, job: &Job) -> Result<Selection> {
        let mirrored = self.mirror.as_ref().and_then(|mirror| mirror.cursor());
        let layouts = Layouts::survey(self.collective, leased, mirrored, self.config.reshard);
        let recovery = Recovery::new(leased, self.mirror.as_deref_mut());
        let compatibility = &mut Compatibility {
            root: &leased.root,
            config: self.config,
            job,
            layouts: &leased.explain(layouts)?,
            own: None,
        };
        let selection = select(
            recovery,
            self.collective,
            compatibility,
            &self.reporter.journal,
        );
        let selection = leased.explain(selection)?;
        if selection.found.is_none() && self.config.resume == Resume::Required {
            return Err(nothing_to_resume(self.config));
        }
        Ok(selection)
    }

    fn resume_own(
        &mut self,
        leased: LeasedRoot,
        listing: Current,
        mut loaded: Loaded,
        run: RunSettings,
        adapter: &mut (impl Adapter + ?Sized),
    ) -> Result<Writer> {
        let (head, progress) = (loaded.generation.clone(), &self.reporter.progress);
        if let Some(late) = head.late_check() {
            progress.reader.work_with(late);
        }
        let restored = step_log::read_parts(&leased.root, &head.manifest).and_then(|log| {
            let placement = progress.placement.get_or_init(Placement::default);
            let state = job::take_state(&leased.root, &mut loaded, placement)?;
            self.restore(adapter, head.listed.cursor, state, head.table.clone(), log)
        });
        drop(loaded);
        (self.collective).confirm("the restore", leased.explain(restored))?;
        self.begin(leased, listing, Some(head), run)
    }

    /// The writer comes first here, since the job's handles have to lead into its own root.
    fn resume_resharded(
        &mut self,
        leased: LeasedRoot,
        listing: Current,
        old: OldLayout,
        run: RunSettings,
        adapter: &mut (impl Adapter + ?Sized),
    ) -> Result<Writer> {
        let mut writer = self.begin(leased, listing, old.head.clone(), run)?;
        let restored = old
            .reshard(adapter, &mut writer)
            .and_then(|state| self.restore(adapter, old.cursor, state, writer.table(), old.log));
        self.collective.confirm("the restore", restored)?;
        Ok(writer)
    }

    fn restore(
        &self,
        adapter: &mut (impl Adapter + ?Sized),
        cursor: u64,
        state: Value,
        table: Table,
        log: Vec<Hashed>,
    ) -> Result<()> {
        let progress = &self.reporter.progress;
        let reused = {
            let own = &mut *lock(&progress.log);
            own.parts = log;
            own.reused
        };
        let (artifacts, mut remnant) = (Artifacts::new(&progress.reader, table), None);
        match cursor == 0 && reused > 0 {
            true => remnant = Some(state),
            false => adapter.restore(state::from_value(state)?, artifacts.clone())?,
        }
        match cursor < reused {
            true => adapter.replay(Replay {
                reused: reused as usize,
                artifacts,
                remnant,
            }),
            false => Ok(()),
        }
    }

    fn begin(
        &mut self,
        leased: LeasedRoot,
        listing: Current,
        head: Option<Verified>,
        run: RunSettings,
    ) -> Result<Writer> {
        let cursor = head.as_ref().map_or(0, |head| head.listed.cursor);
        let writer = Writer::begin(leased, listing, head, run);
        let writer = self.collective.confirm("the start", writer)?;
        let strangers = match cursor < self.plan.len() as u64 {
            true => Strangers::Remove,
            false => Strangers::Keep,
        };
        self.reporter.progress.reader.remove_old_scratch(strangers);
        Ok(writer)
    }
}

fn restore_event(cursor: u64, changed: &[Difference]) -> Event {
    let message = match changed {
        [] => format!("restoring {cursor}"),
        list => format!(
            "restoring {cursor} with allowed changes: {}",
            events::list(list)
        ),
    };
    let event = Event::new("checkpoint_restore_begin", cursor, message);
    event.with("changed", changed).warn_if(!changed.is_empty())
}

fn topology_event(cursor: u64, accepted: &Accepted, config: &Config) -> Event {
    let placement = &accepted.placement;
    let (moves, skipped) = (
        placement.moves(&accepted.notes.devices),
        placement.skipped(),
    );
    let is_exact = accepted.same_gpus && moves.is_empty();
    let mut message = String::from(match (is_exact, config.device_check) {
        (true, _) => "the devices match",
        (false, DeviceCheck::Any) => "resuming on other devices: results may not be bit-exact",
        (false, _) => "resuming on other GPUs of the same model: results may not be bit-exact",
    });
    if !moves.is_empty() {
        let moves = Vec::from_iter(moves.iter().map(|(from, to)| format!("{from} to {to}")));
        message += &format!("; the state moves from {}", events::list(&moves));
    }
    if !skipped.is_empty() {
        message += &format!(
            "; device_map may have been applied already, so the state stays on its targets: {}",
            events::list(skipped)
        );
    }
    Event::new("checkpoint_topology_validated", cursor, message)
        .with("stored", &accepted.notes.devices)
        .with("current", &config.devices)
        .with("same_gpus", accepted.same_gpus)
        .with("moved", &moves)
        .warn_if(!is_exact || !skipped.is_empty())
}
