//! What [`push`](super::push) and [`pull`](super::pull) share.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::checkpoint::{differences, job};
use crate::events::Event;
use crate::mirror::{Mirror, Patience, Store};
use crate::store::{Journal, LeasedRoot, Manifest, Root};
use crate::{Error, Result};

/// How a push or a pull talks to its caller.
#[derive(Default)]
#[must_use]
pub struct CopyOptions<'a> {
    progress: Option<Arc<dyn Fn(u64) + Send + Sync>>,
    confirm: Option<Confirm<'a>>,
    patience: Option<Duration>,
}

type Confirm<'a> = Box<dyn FnMut(&[usize]) -> bool + 'a>;

impl<'a> CopyOptions<'a> {
    /// Is called with the length of each piece that has moved.
    pub fn progress(mut self, progress: impl Fn(u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(progress));
        self
    }

    /// Is asked before the receiving side loses generations, as after a rewind, with their cursors.
    /// If it returns `false`, or is not given, the copy ends there and its result is `None`.
    pub fn confirm(mut self, confirm: impl FnMut(&[usize]) -> bool + 'a) -> Self {
        self.confirm = Some(Box::new(confirm));
        self
    }

    /// How long to wait for a mirror that is away, or that throttles its requests. The default is
    /// 5 minutes. The error after that is an [outage](Error::is_outage).
    pub fn patience(mut self, most: Duration) -> Self {
        self.patience = Some(most);
        self
    }

    pub(super) fn connect(&self, url: &str, root: &Root) -> Result<Store> {
        let mut store = Store::connect(url.parse()?, None)?;
        store.address.check_apart_from(&root.path)?;
        store.patience = Patience::new(self.patience.unwrap_or(Patience::DEFAULT_LIMIT));
        store.progress = self.progress.clone().unwrap_or(store.progress);
        Ok(store)
    }

    /// Whether these generations may go.
    pub(super) fn allows(&mut self, lost: &[u64]) -> bool {
        let lost: Vec<_> = lost.iter().map(|cursor| *cursor as usize).collect();
        lost.is_empty() || self.confirm.as_mut().is_some_and(|confirm| confirm(&lost))
    }
}

impl fmt::Debug for CopyOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CopyOptions").finish_non_exhaustive()
    }
}

/// What a push or a pull did.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Copied {
    /// The cursor that the receiving side now holds. For a group it is the lowest of its ranks'.
    pub cursor: usize,
    /// The size of the objects that were moved.
    pub bytes: u64,
    /// The ranks that were copied. There is none for a run alone.
    pub ranks: Vec<usize>,
}

impl Copied {
    /// Sums up each root's cursor and bytes.
    pub(super) fn of(roots: &[(u64, u64)], ranks: Vec<usize>) -> Self {
        Self {
            cursor: roots.iter().map(|(cursor, _)| *cursor).min().unwrap_or(0) as usize,
            bytes: roots.iter().map(|(_, bytes)| bytes).sum(),
            ranks,
        }
    }
}

/// A check that refuses a mirror's job unless it is the root's own, if the root has one.
pub(super) fn same_job<'a>(
    root: &'a Root,
    own: Option<(Manifest, Vec<u8>)>,
    mirror: &Mirror,
) -> impl FnMut(&Manifest, &[u8]) -> Result<()> + use<'a> {
    let address = mirror.address().clone();
    move |manifest, theirs| {
        let Some((own_manifest, own)) = &own else {
            return Ok(());
        };
        let ((own, own_notes), (theirs, their_notes)) = (
            job::read(root, own_manifest, own)?,
            job::read(root, manifest, theirs)?,
        );
        let mut differences = differences::compare(&theirs.identity, &own.identity, &[]).refused;
        differences.extend(their_notes.other_lineage(&own_notes));
        differences.extend(differences::compare_plans(&theirs.plan, &own.plan));
        let advice = format!(
            "{address} holds another job than {}; check both paths. If the job's settings were \
             changed with allow_changes, run the job with its mirror instead",
            root.path.display()
        );
        match differences.is_empty() {
            true => Ok(()),
            false => Err(Error::Mismatch {
                differences,
                advice,
            }),
        }
    }
}

/// Notes in the root's journal how far the mirror is.
pub(super) fn note(leased: &LeasedRoot, mirror: &Mirror, event: Event) {
    let event = mirror.address().stamp(event, mirror.cursor());
    Journal::new(leased.workspace().clone()).record(&event);
}
