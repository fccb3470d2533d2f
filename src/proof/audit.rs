//! Compares the generations in a root with the commits that were reported durable.

use std::collections::{BTreeMap, BTreeSet};

use super::script::{STEPS, Script};
use super::{Outcome, ROOT, in_root};
use crate::state::codec;
use crate::store::{History, Loaded, Root, Verifier};
use crate::sys::sim::Machine;
use crate::{Digest, Error};

/// The cursors at which a root may open.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Promise {
    pub(super) acknowledged: usize,
    /// The newest commit that was begun.
    pub(super) in_flight: usize,
    /// A generation that the test itself damaged, until a commit replaces it.
    pub(super) spoiled: Option<usize>,
}

impl Promise {
    pub(super) fn acknowledge(&mut self, cursor: usize) {
        self.acknowledged = self.acknowledged.max(cursor);
        self.spoiled.take_if(|spoiled| *spoiled <= cursor);
    }

    pub(super) fn check(&self, holdings: &Holdings) -> Outcome {
        if let Some((cursor, why)) = (holdings.damaged.iter()).find(|d| Some(d.0) != self.spoiled) {
            return Err(format!("generation {cursor} is listed, but {why}"));
        }
        match holdings.cursor() {
            cursor if (self.acknowledged..=self.in_flight).contains(&cursor) => Ok(()),
            cursor => Err(format!("the root opens at {cursor}, against {self:?}")),
        }
    }
}

/// The generations that a root lists, oldest first.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    /// Those that hold exactly what the script has at their cursor.
    pub(super) whole: Vec<usize>,
    damaged: Vec<(usize, String)>,
    reached: BTreeSet<Digest>,
}

impl Holdings {
    /// Where a resume has to start.
    pub(super) fn cursor(&self) -> usize {
        self.whole.last().copied().unwrap_or(0)
    }

    /// The promise of a machine that booted with this root: it can no longer go either way.
    pub(super) fn promise(&self) -> Promise {
        Promise {
            acknowledged: self.cursor(),
            in_flight: self.cursor(),
            spoiled: self.damaged.first().map(|(cursor, _)| *cursor),
        }
    }
}

pub(super) fn history(machine: &Machine) -> crate::Result<History> {
    History::open(Root::new(ROOT.as_ref(), machine.process().env())?)
}

fn load_at(history: &History, cursor: u64) -> crate::Result<Loaded> {
    let pool = crate::store::hashing::pool(0)?;
    let mut verifier = Verifier::new(history.root(), &pool, crate::store::parsers::Fsync::No);
    crate::store::load(&mut verifier, history.listed(cursor)?, &mut |_, _| Ok(()))
}

/// Verifies every listed generation, since each is one that a fallback may need.
pub(super) fn audit(script: &Script, machine: &Machine) -> Outcome<Holdings> {
    // On a pool's thread, hashing would share its work with the threads that are being watched.
    if rayon::current_thread_index().is_some() {
        return std::thread::scope(|scope| scope.spawn(|| audit(script, machine)).join().unwrap());
    }
    let history = history(machine).map_err(|error| format!("the root is refused: {error}"))?;
    let mut holdings = Holdings::default();
    for cursor in history.cursors().into_iter().map(|cursor| cursor as usize) {
        let mut whole = match load_at(&history, cursor as u64) {
            Ok(whole) => whole,
            Err(error @ Error::Corrupt { .. }) => {
                holdings.damaged.push((cursor, error.to_string()));
                continue;
            }
            Err(error) => return Err(format!("generation {cursor} is unreadable: {error}")),
        };
        let (state, artifacts) = &script.expected[cursor];
        let parts = std::mem::take(&mut whole.parts);
        let table = whole.generation.table.iter();
        let found: BTreeMap<_, _> = table.map(|(n, e)| (&**n, e.at.content.digest)).collect();
        let expected = artifacts.iter().map(|(n, bytes)| (*n, Digest::of(bytes)));
        if codec::decode(whole.continuation.body(), parts)? != *state || !expected.eq(found) {
            return Err(format!("generation {cursor} holds wrong bytes"));
        }
        holdings.whole.push(cursor);
        (holdings.reached).extend(whole.generation.reach().map(|object| object.digest));
    }
    Ok(holdings)
}

/// Checks that the run is complete, and that all it no longer needs is gone.
pub(super) fn audit_finished(script: &Script, machine: &Machine) -> Outcome<Holdings> {
    let holdings = audit(script, machine)?;
    let [objects, work] = ["objects", "work"].map(|dir| machine.names(in_root(dir)).unwrap());
    if holdings.cursor() != STEPS || !holdings.damaged.is_empty() {
        return Err(format!("the finished root holds {holdings:?}"));
    }
    match objects.len() - holdings.reached.len() + work.len() {
        0 => Ok(holdings),
        left => Err(format!("the finished root has {left} leftovers")),
    }
}
