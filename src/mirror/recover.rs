//! Making a generation of a root or of its mirror whole.
//!
//! Resuming from the mirror and healing from it are one thing: an object that is missing or
//! damaged is fetched, and the generation is verified again.

use std::collections::BTreeSet;

use super::choices::Choices;
use super::head::{Head, Held};
use super::remote::Mirror;
use super::transfer;
use crate::store::split_damage;
use crate::store::{Accept, Current, Digest, Listed, Loader, Manifest, Root, Whole, Writer};
use crate::{Damage, Result};

/// A writer that has not begun, and its mirror if it has one.
pub(crate) struct Recovery<'a> {
    writer: &'a Writer,
    loader: Loader<'a>,
    local: Current,
    mirror: Option<&'a mut Mirror>,
    /// The objects that were taken from the mirror, and their bytes.
    pub(crate) fetched: (usize, u64),
    tried: BTreeSet<Digest>,
}

impl<'a> Recovery<'a> {
    pub(crate) fn new(writer: &'a Writer, mirror: Option<&'a mut Mirror>) -> Self {
        Self {
            loader: writer.loader(),
            local: writer.listing(),
            writer,
            mirror,
            fetched: (0, 0),
            tried: BTreeSet::new(),
        }
    }

    pub(crate) fn root(&self) -> &Root {
        self.writer.root()
    }

    pub(crate) fn mirror(&self) -> Option<&Mirror> {
        self.mirror.as_deref()
    }

    /// The manifest and the job of the root's newest generation in which they are whole.
    pub(crate) fn local_job(&self) -> Result<Option<(Manifest, Vec<u8>)>> {
        for listed in &self.local.generations {
            if let Ok((manifest, job)) = split_damage(self.loader.label(*listed))? {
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
        let token = self.writer.workspace().token();
        (self.mirror.as_mut()).map_or(Ok(()), |mirror| mirror.reserve(token, check))
    }

    /// By the mirror as it was last read.
    pub(crate) fn choices(&self) -> Result<Choices> {
        let none = Head::default();
        let head = self.mirror().map_or(&none, |mirror| &mirror.head);
        let mut local = Vec::new();
        for &listed in &self.local.generations {
            let known = head.generations.iter().find(|held| held.listed == listed);
            local.push(match (known, split_damage(self.loader.manifest(listed))?) {
                (Some(held), _) => held.clone(),
                (None, Ok(manifest)) => Held::new(listed, &manifest),
                // Verifying it will say what is wrong.
                (None, Err(_)) => Held {
                    listed,
                    attempt: String::new(),
                },
            });
        }
        Ok(Choices::new(&self.local, local, head))
    }

    /// Verifies a generation, and fetches what it lacks. The inner error is damage that is left.
    pub(crate) fn verify(
        &mut self,
        listed: Listed,
        accept: Accept,
    ) -> Result<Result<Whole, Vec<Damage>>> {
        loop {
            let mut damage = match split_damage(self.loader.whole(listed, accept))? {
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
        let lost = transfer::download(&mirror.store, self.writer.workspace(), &rows)?;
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

    /// Fails with all that is wrong with these generations, if anything is.
    pub(crate) fn refuse_damage(&self, passed_over: &[(u64, Vec<Damage>)]) -> Result<()> {
        self.loader.refuse_damage(passed_over)
    }

    /// Makes the mirror's next head go on from `chosen`, without the generations that were passed
    /// over or taken back. Until then the mirror stays as it is.
    pub(crate) fn settle(&mut self, choices: &Choices, chosen: Option<Listed>) {
        if let Some(mirror) = &mut self.mirror {
            choices.settle(&mut mirror.head, chosen);
        }
    }
}
