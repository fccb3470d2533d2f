//! Going on from what another number of ranks committed.
//!
//! Nothing is published here. Each rank makes its state and its artifacts in memory, and the first
//! commit that has them is that of the next step. A kill before then leaves the old layout.

use std::collections::HashMap;
use std::sync::Arc;

use crate::checkpoint::adapter::{Adapter, Capture};
use crate::checkpoint::identity::compatibility::{Accepted, Compatibility};
use crate::checkpoint::identity::job;
use crate::checkpoint::old_rank::OldRank;
use crate::checkpoint::ranks::collective::Collective;
use crate::checkpoint::ranks::layouts::Commit;
use crate::checkpoint::step_log;
use crate::checkpoint::stored::Artifacts;
use crate::store::gaps::{Cause, Gap};
use crate::store::{
    ArtifactReader, Generation, Hashed, History, LeasedRoot, PassedOver, Root, Source, Verified,
    Writer, rank_name, refuse_damage, split_damage,
};
use crate::{Error, Result, Value, state};

/// The old ranks' generation, all of which some rank has verified.
pub(super) struct OldLayout {
    pub(super) cursor: u64,
    /// This rank's own part of it, if it had one.
    pub(super) head: Option<Verified>,
    pub(super) log: Vec<Hashed>,
    ranks: Vec<OldRank>,
    generations: Vec<Generation>,
    /// This rank's place in the new layout.
    rank: usize,
    size: usize,
}

impl OldLayout {
    /// The best generation to reshard that is whole on all the ranks that made it.
    pub(super) fn select(
        leased: &LeasedRoot,
        collective: &mut Collective,
        compatibility: &mut Compatibility,
    ) -> Result<(Self, Accepted, PassedOver)> {
        let (rank, size) = (collective.rank(), collective.world_size());
        let (rank, size) = (rank.unwrap_or(0), size.unwrap_or(1));
        let mut passed_over = PassedOver::new();
        for commit in &compatibility.layouts.to_reshard {
            let own = split_damage(Self::open(leased, compatibility, commit, rank, size));
            let place = format!("verifying {}", commit.cursor);
            match collective.report(&place, own, Result::is_ok)? {
                (Ok((old, accepted)), all) if !all.contains(&false) => {
                    return Ok((old, accepted, passed_over));
                }
                (own, _) => passed_over.extend(own.err().map(|damage| (commit.cursor, damage))),
            }
        }
        let folder = leased.root.parent();
        let refusal = folder.and_then(|folder| refuse_damage(&folder, &passed_over));
        collective.confirm("the damage", refusal)?;
        Err(Error::internal("no rank has found the damage"))
    }

    fn open(
        leased: &LeasedRoot,
        compatibility: &mut Compatibility,
        commit: &Commit,
        rank: usize,
        size: usize,
    ) -> Result<(Self, Accepted)> {
        let (folder, cursor) = (leased.root.parent()?, commit.cursor);
        let mut old = Self {
            cursor,
            head: None,
            log: Vec::new(),
            ranks: Vec::new(),
            generations: Vec::new(),
            rank,
            size,
        };
        let (count, mut accepted) = (commit.world_size.unwrap_or(0), None);
        for number in 0..count {
            let mut add = || {
                let history = match number == rank {
                    true => leased.history()?,
                    false => {
                        let path = folder.join(&rank_name(number));
                        History::open_serial(Root::new(&path, folder.env())?)?
                    }
                };
                let (root, generation) = (history.root(), history.outline(cursor)?);
                let (manifest, stored) = (&generation.manifest, history.job(&generation.manifest)?);
                // A rank that is new takes after the last old one.
                if number == rank.min(count - 1) {
                    accepted = Some(compatibility.accept_other_layout(manifest, &stored)?);
                }
                if number == rank {
                    old.log = step_log::read_parts(root, manifest)?;
                }
                if number % size == rank {
                    let verified = leased.verifier_of(root).verify(generation.listed)?;
                    old.head = old.head.take().or((number == rank).then_some(verified));
                }
                let (job, _) = job::read(root, manifest, &stored)?;
                let reader = Arc::new(ArtifactReader::new(root));
                old.ranks.push(OldRank {
                    artifacts: Artifacts::new(&reader, generation.table.clone()),
                    history: Arc::new(history),
                    cursor,
                    identity: Arc::new(job.identity),
                    plan: job.plan,
                });
                old.generations.push(generation);
                Ok(())
            };
            add().map_err(|error| in_rank(error, number))?;
        }
        let accepted = accepted.ok_or_else(|| Error::internal("a commit has no ranks"))?;
        Ok((old, accepted))
    }

    /// Has the adapter make this rank's share, gives the artifacts to the writer, and returns the state.
    pub(super) fn reshard(
        &self,
        adapter: &mut (impl Adapter + ?Sized),
        writer: &mut Writer,
    ) -> Result<Value> {
        let Capture {
            state, artifacts, ..
        } = adapter.reshard(&self.ranks, self.rank, self.size)?;
        // A fork that has no state yet keeps what the package has noted of the whole job.
        let state = match self.cursor {
            0 => self.ranks[self.rank.min(self.ranks.len() - 1)].state()?,
            _ => state::to_value(&state)?,
        };
        let (mut lenders, mut steps, mut gaps) = (HashMap::new(), HashMap::new(), Vec::new());
        for (old, generation) in self.ranks.iter().zip(&self.generations) {
            for entry in generation.table.values() {
                lenders.insert(entry.at.object, old.history.root());
            }
            for (name, entry) in &generation.table {
                let step = steps.entry((name, entry.at.content)).or_insert(entry.step);
                *step = entry.step.max(*step);
            }
            gaps.extend(generation.manifest.gaps());
        }
        let finished = self.generations.first().and_then(|first| {
            job::Notes::of(&first.manifest).map(|notes| notes.finished(self.cursor))
        });
        let last = finished.unwrap_or(self.cursor).saturating_sub(1);
        let of_path = |path, frozen| Source::File {
            path,
            frozen,
            expect: None,
        };
        let root = writer.root().clone();
        let mut changes = artifacts.into_changes(last as usize, of_path, &|| root.check_abort());
        for (name, put) in &mut changes.puts {
            match put
                .source
                .handle()
                .and_then(|at| steps.get(&(name, at.content)))
            {
                Some(step) => put.step = *step,
                None => gaps.push(Gap::new(1, last, Cause::Changed, name)),
            }
        }
        let foreign = || {
            Error::invalid(
                "reshard gave the handle of an artifact that no old rank has; return only \
                 artifacts of the old ranks that it was given, or new data",
            )
        };
        let lender = |object| lenders.get(&object).copied().ok_or_else(foreign);
        writer.adopt(self.cursor, changes, gaps, lender)?;
        Ok(state)
    }
}

/// Names damaged files by their paths in the group's folder.
fn in_rank(mut error: Error, rank: usize) -> Error {
    if let Error::Corrupt { damage, .. } = &mut error {
        (damage.iter_mut()).for_each(|d| d.file = format!("{}/{}", rank_name(rank), d.file));
    }
    error
}
