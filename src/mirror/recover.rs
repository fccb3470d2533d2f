//! Making a generation of a root or of its mirror whole.
//!
//! Resuming from the mirror and healing from it are one thing: an object that is missing or
//! damaged is fetched, and the generation is verified again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::choices::Choices;
use super::connection::Store;
use super::head::Head;
use super::keys::Row;
use super::remote::Mirror;
use super::transfer;
use crate::events::Event;
use crate::store::{
    Accept, Digest, Fetch, Journal, Label, Lazily, LeasedRoot, Listed, Loaded, Manifest, Root,
    Verified, Verifier, Wishes, Workspace, load_for_run, split_damage,
};
use crate::{Damage, Error, Result};

/// A leased root that has no writer yet, and its mirror if it has one.
pub(crate) struct Recovery<'a> {
    leased: &'a LeasedRoot,
    verifier: Verifier<'a>,
    mirror: Option<&'a mut Mirror>,
    /// The objects that were taken from the mirror, and their bytes.
    pub(crate) fetched: (usize, u64),
    tried: BTreeSet<Digest>,
}

impl<'a> Recovery<'a> {
    pub(crate) fn new(leased: &'a LeasedRoot, mirror: Option<&'a mut Mirror>) -> Self {
        Self {
            verifier: leased.verifier(),
            leased,
            mirror,
            fetched: (0, 0),
            tried: BTreeSet::new(),
        }
    }

    pub(crate) fn root(&self) -> &Root {
        &self.leased.root
    }

    pub(crate) fn leased(&self) -> &LeasedRoot {
        self.leased
    }

    pub(crate) fn mirror(&self) -> Option<&Mirror> {
        self.mirror.as_deref()
    }

    /// The mirror's address, for messages.
    pub(crate) fn place(&self) -> PathBuf {
        (self.mirror().map(|mirror| mirror.address().as_path())).unwrap_or_default()
    }

    /// The manifest and the job of the root's newest generation in which they are whole.
    pub(crate) fn local_job(&self) -> Result<Option<(Manifest, Vec<u8>)>> {
        for listed in &self.leased.found.generations {
            if let Ok(Label { manifest, job }) =
                split_damage(self.verifier.metadata.label(*listed))?
            {
                return Ok(Some((manifest, job.to_vec())));
            }
        }
        Ok(None)
    }

    /// Reads the mirror, and shows its job to `check`. It changes nothing.
    pub(crate) fn look(&mut self, check: Accept) -> Result<()> {
        self.mirror.as_mut().map_or(Ok(()), |m| m.look(check))
    }

    /// Holds the mirror still, after [`Recovery::look`]. It fences nobody yet.
    pub(crate) fn reserve(&mut self, check: Accept) -> Result<()> {
        let token = self.leased.workspace().token();
        (self.mirror.as_mut()).map_or(Ok(()), |mirror| mirror.reserve(token, check))
    }

    /// The generations to choose from, by the mirror as it was last read.
    pub(crate) fn choices(&self) -> Choices {
        let none = Head::default();
        let head = self.mirror().map_or(&none, |mirror| &mirror.head);
        Choices::new(&self.leased.found, head)
    }

    /// The attempt that committed a generation. It is empty if the manifest is damaged.
    pub(crate) fn attempt_of(&self, listed: Listed) -> Result<String> {
        let mut mirrored = self.mirror().into_iter().flat_map(Mirror::generations);
        if let Some(known) = mirrored.find(|known| known.listed == listed) {
            return Ok(known.attempt.clone());
        }
        let manifest = split_damage(self.verifier.metadata.manifest(listed))?;
        Ok(manifest.map_or(String::new(), |manifest| manifest.attempt))
    }

    /// Verifies a generation, and fetches what it lacks. The inner error is damage that is left.
    pub(crate) fn verify(&mut self, listed: Listed) -> Result<Result<Verified, Vec<Damage>>> {
        self.heal(|verifier| verifier.verify(listed))
    }

    /// Loads a generation, and fetches what it lacks. The inner error is damage that is left.
    pub(crate) fn load(
        &mut self,
        listed: Listed,
        accept: Accept,
        mut wishes: Wishes,
    ) -> Result<Result<Loaded, Vec<Damage>>> {
        // The root must not give up generations of its own for one that may yet prove damaged.
        let own = &self.leased.found.generations;
        (wishes.lazily).take_if(|_| !own.is_empty() && !own.contains(&listed));
        self.heal(|verifier| load_for_run(verifier, listed, accept, wishes))
    }

    /// What a check of the artifacts after the resume needs, with the mirror as it was last read.
    pub(crate) fn lazily(&self, journal: Arc<Journal>) -> Lazily {
        let rows = self
            .mirror()
            .into_iter()
            .flat_map(|mirror| mirror.table.values());
        let rows: BTreeMap<_, _> = (rows.filter(|row| !row.lost))
            .map(|row| (row.key.digest, *row))
            .collect();
        let fetchable = Arc::new(rows.keys().copied().collect());
        let workspace = self.leased.workspace().clone();
        let fetch = self
            .mirror()
            .map(|mirror| fetcher(mirror.store.clone(), rows, workspace));
        Lazily {
            journal,
            fetchable,
            fetch,
        }
    }

    fn heal<T>(
        &mut self,
        mut read: impl FnMut(&mut Verifier) -> Result<T>,
    ) -> Result<Result<T, Vec<Damage>>> {
        loop {
            let mut damage = match split_damage(read(&mut self.verifier))? {
                Ok(whole) => return Ok(Ok(whole)),
                Err(damage) => damage,
            };
            if self.fetch(&damage)? {
                continue;
            }
            if let Some(mirror) = self.mirror() {
                let nor = format!(", and {} has no whole copy", mirror.address());
                damage.iter_mut().for_each(|d| d.problem.push_str(&nor));
            }
            return Ok(Err(damage));
        }
    }

    /// The event that says what was fetched for a resume from `chosen`, if anything was.
    pub(crate) fn fetched_event(&self, chosen: Option<Listed>) -> Option<Event> {
        let (objects @ 1.., bytes) = self.fetched else {
            return None;
        };
        let healed = chosen.is_some_and(|chosen| self.leased.found.generations.contains(&chosen));
        let why = if healed {
            ", in place of damaged ones"
        } else {
            ""
        };
        let what = if objects == 1 { "object" } else { "objects" };
        let message = format!(
            "fetched {objects} {what} from {}{why}",
            self.place().display()
        );
        let event = Event::new(
            "checkpoint_fetched",
            chosen.map_or(0, |c| c.cursor),
            message,
        );
        Some(
            event
                .with("objects", objects)
                .with("bytes", bytes)
                .warn_if(healed),
        )
    }

    /// Returns whether anything was fetched.
    fn fetch(&mut self, damage: &[Damage]) -> Result<bool> {
        let Some(mirror) = &mut self.mirror else {
            return Ok(false);
        };
        let digest = |damage: &Damage| Digest::from_name(damage.file.rsplit('/').next()?);
        let untried = damage
            .iter()
            .filter_map(digest)
            .filter(|d| self.tried.insert(*d));
        let rows = untried.filter_map(|digest| mirror.table.get(&digest));
        let mut rows: Vec<_> = rows.copied().collect();
        let lost = transfer::download(&mirror.store, self.leased.workspace(), &rows, &|| Ok(()))?;
        if !lost.is_empty() {
            mirror.check_reservation()?;
        }
        for digest in &lost {
            mirror
                .table
                .entry(*digest)
                .and_modify(|row| row.lost = true);
        }
        rows.retain(|row| !lost.contains(&row.key.digest));
        self.fetched.0 += rows.len();
        self.fetched.1 += rows.iter().map(|row| row.len).sum::<u64>();
        Ok(!rows.is_empty())
    }

    /// For a reader of a live mirror, after damage: reads the mirror again, and returns whether
    /// its writer has moved on.
    pub(crate) fn look_again(&mut self, check: Accept) -> Result<bool> {
        let version = |recovery: &Self| recovery.mirror().map(|mirror| mirror.version.clone());
        let before = version(self);
        self.look(check)?;
        self.tried.clear();
        Ok(version(self) != before)
    }

    /// Makes the mirror's next head go on from `chosen`, without the generations that were passed
    /// over or taken back. Until then the mirror stays as it is.
    pub(crate) fn settle(&mut self, choices: &Choices, chosen: Option<Listed>) {
        if let Some(mirror) = &mut self.mirror {
            choices.settle(&mut mirror.head, chosen);
        }
    }
}

fn fetcher(store: Store, rows: BTreeMap<Digest, Row>, into: Arc<Workspace>) -> Fetch {
    Arc::new(move |objects, cancelled| {
        let (mut store, flag) = (store.clone(), cancelled.clone());
        store.patience.end_when(move || flag.load(Ordering::SeqCst));
        let abort = || match cancelled.load(Ordering::SeqCst) {
            true => Err(Error::aborted("fetch from the mirror")),
            false => Ok(()),
        };
        let wanted = objects.iter().filter_map(|object| rows.get(&object.digest));
        let wanted: Vec<_> = wanted.copied().collect();
        let lost = transfer::download(&store, &into, &wanted, &abort)?;
        let arrived = wanted.iter().map(|row| row.key.digest);
        Ok(arrived.filter(|digest| !lost.contains(digest)).collect())
    })
}
