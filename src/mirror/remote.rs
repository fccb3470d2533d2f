//! Opening a mirror, and reading it.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use bytes::Bytes;

use super::address::Address;
use super::bucket::Version;
use super::connection::Store;
use super::head::{HEAD, Head, MirroredGeneration};
use super::keys::{self, Key, Table};
use super::patience::Patience;
use crate::store::{
    Accept, Digest, Manifest, ObjectRef, Unreadable, object_name, other_layout, rank_of,
    split_damage,
};
use crate::{Damage, Error, Result};

/// How often a read starts again because a writer has moved on.
pub(super) const TRIES: usize = 100;

/// What it takes to give a reservation back.
pub(super) struct Tokens {
    pub(super) own: String,
    /// That of the earlier run whose reservation this one has replaced.
    pub(super) replaced: Option<String>,
}

pub(crate) struct Mirror {
    pub(super) store: Store,
    /// As last read or written, less the generations that this writer has given up.
    pub(super) head: Head,
    /// `None` if there is no head.
    pub(super) version: Option<Version>,
    /// That of the head, and what this writer has uploaded since.
    pub(super) table: Table,
    /// Keys to delete, once a head that does not need them is known to be in place.
    pub(super) garbage: BTreeSet<Key>,
    /// Whether a try has failed since the keys were listed, and may have left some.
    pub(super) needs_sweep: bool,
    /// The ranks whose mirrors lie below this prefix, if it has no head of its own.
    ranks: Vec<usize>,
    /// The head as this run has reserved it, until it claims the mirror.
    pub(super) reservation: Option<Head>,
    /// From its first try to reserve the mirror until it claims it.
    pub(super) tokens: Option<Tokens>,
    /// When a reservation first held this writer up, since its last put of a head.
    pub(super) yielding_since: Option<Instant>,
    /// Whether the run is ending, and so yields to no reservation.
    pub(super) is_ending: bool,
}

impl Mirror {
    /// Reads the head, and changes nothing.
    pub(crate) fn open(store: Store) -> Result<Self> {
        let (mut found, mut ranks) = (store.read_head()?, Vec::new());
        if found.is_none() {
            // A missing bucket reads as a missing key, and some servers create one at a put.
            let names = store.list()?;
            let rank = |name: &str| rank_of(name.strip_suffix(HEAD)?.strip_suffix('/')?);
            ranks.extend(names.iter().filter_map(|(name, _)| rank(name)));
            ranks.sort_unstable();
            if names
                .iter()
                .any(|(name, _)| name == "CURRENT" || name == "rank-0/CURRENT")
            {
                return Err(Error::invalid(format!(
                    "{} holds a root, which is not laid out as a mirror; use it as the root, or \
                     `stepkeep push` it to a new place",
                    store.address
                )));
            }
            if names.iter().any(|(name, _)| Key::from_name(name).is_some()) {
                // A writer may have come meanwhile. It puts a head before any object.
                let lost = Unreadable::from("is missing, though the prefix holds a run's objects");
                let lost = || lost.at(&store.address.as_path(), HEAD);
                found = Some(store.read_head()?.ok_or_else(lost)?);
            }
        }
        let (head, version) = found.unzip();
        Ok(Self {
            store,
            head: head.unwrap_or_default(),
            version,
            table: Table::new(),
            garbage: BTreeSet::new(),
            needs_sweep: false,
            ranks,
            reservation: None,
            tokens: None,
            yielding_since: None,
            is_ending: false,
        })
    }

    /// Opens a rank's mirror below this place, or that of a run alone. A place that is laid
    /// out for the other kind is refused.
    pub(crate) fn open_for(store: &Store, rank: Option<usize>) -> Result<Self> {
        let place = &store.address.as_path();
        let mirror = Self::open(rank.map_or(store.clone(), |rank| store.of_rank(rank)))?;
        let is_other = match rank {
            Some(_) => store
                .read_head()?
                .is_some_and(|(head, _)| head.cursor().is_some()),
            None => !mirror.ranks.is_empty(),
        };
        match is_other {
            true => Err(other_layout(place, rank.is_none())),
            false => Ok(mirror),
        }
    }

    pub(crate) fn address(&self) -> &Address {
        &self.store.address
    }

    pub(crate) fn patience(&mut self) -> &mut Patience {
        &mut self.store.patience
    }

    pub(crate) fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Newest first.
    pub(crate) fn generations(&self) -> &[MirroredGeneration] {
        &self.head.generations
    }

    pub(crate) fn cursor(&self) -> Option<u64> {
        self.head.cursor()
    }

    pub(crate) fn timeline(&self) -> u64 {
        self.head.timeline
    }

    pub(crate) fn agreed(&self) -> &[u64] {
        &self.head.agreed
    }

    /// Reads the head again. Returns whether it has changed.
    pub(super) fn reread(&mut self) -> Result<bool> {
        let before = self.version.clone();
        *self = Self::open(self.store.clone())?;
        Ok(self.version != before)
    }

    /// Reads the head and its table, and shows the newest job that can be read to `check`.
    pub(crate) fn look(&mut self, check: Accept) -> Result<()> {
        self.reread()?;
        for _ in 0..TRIES {
            match self.read_table().and_then(|()| self.check_job(check)) {
                // What looks like damage may be a writer deleting what it has since replaced.
                Err(Error::Corrupt { .. }) if self.reread()? => {}
                outcome => return outcome,
            }
        }
        Err(self.changing_too_fast())
    }

    pub(super) fn read_table(&mut self) -> Result<()> {
        if let Some((key, len)) = self.head.table {
            let table = keys::decode(&self.read_key(key, len)?);
            self.table = table.map_err(|why| self.unreadable(&key.to_string(), why))?;
        }
        Ok(())
    }

    /// Fails if the mirror has generations and none says whose it is.
    fn check_job(&self, check: Accept) -> Result<()> {
        let mut damage = Vec::new();
        for MirroredGeneration { listed, .. } in &self.head.generations {
            let label = self.read(listed.manifest).and_then(|bytes| {
                let name = object_name(listed.manifest.digest);
                let manifest = Manifest::decode(&bytes).map_err(|w| self.unreadable(&name, w))?;
                Ok((self.read(manifest.job)?, manifest))
            });
            match split_damage(label)? {
                Ok((job, manifest)) => return check(&manifest, &job),
                Err(found) => damage.extend(found),
            }
        }
        damage.dedup();
        self.refuse_damage(damage)
    }

    fn refuse_damage(&self, damage: Vec<Damage>) -> Result<()> {
        let root = self.address().as_path();
        match damage.is_empty() {
            true => Ok(()),
            false => Err(Error::corrupt(root, damage)),
        }
    }

    fn read(&self, ObjectRef { digest, len }: ObjectRef) -> Result<Bytes> {
        match self.table.get(&digest) {
            Some(row) => self.read_key(row.key, len),
            None => Err(self.unreadable(&digest.to_string(), "has no key".into())),
        }
    }

    fn read_key(&self, key: Key, len: u64) -> Result<Bytes> {
        let (name, range) = (key.to_string(), 0..len.max(1));
        let bytes = self
            .store
            .call("read", &name, |b, key| b.get_range(key, range.clone()))?;
        match Digest::of(&bytes) == key.digest {
            true => Ok(bytes),
            false if bytes.is_empty() => Err(self.unreadable(&name, "is missing".into())),
            false => Err(self.unreadable(&name, "does not match its digest".into())),
        }
    }

    fn unreadable(&self, name: &str, why: Unreadable) -> Error {
        why.at(&self.address().as_path(), name)
    }

    pub(super) fn changing_too_fast(&self) -> Error {
        self.busy("a run that replaces its checkpoints faster than they can be read")
    }

    pub(super) fn busy(&self, holder: &str) -> Error {
        Error::Busy {
            root: self.address().as_path(),
            holder: holder.into(),
            pid: None,
        }
    }

    pub(super) fn condition_refused(&self) -> Error {
        self.head_error(
            "the server refuses a conditional put whose condition holds; use one that honours \
             If-Match and If-None-Match",
        )
    }

    pub(super) fn head_error(&self, why: &str) -> Error {
        let action = format!("write {}/{HEAD}", self.address());
        Error::system(action, io::Error::other(why))
    }
}
