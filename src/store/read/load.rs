//! Loading a generation's state into memory, for a resume or a reader.

use std::sync::Mutex;

use super::classify::{inspect, inspect_after_damage};
use super::late_check::Lazily;
use super::metadata::{Continuation, Label, MetadataReader};
use super::objects;
use super::objects::{Fsync, split_damage};
use super::verify::{PassedOver, Verified, Verifier, first_whole, refuse_damage};
use crate::Result;
use crate::store::format::current::Listed;
use crate::store::format::digest::ObjectRef;
use crate::store::format::manifest::Manifest;
use crate::store::hashing;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::sys::sync::lock;

/// A verified generation, with its job and its state.
pub(crate) struct Loaded<P = Buffer> {
    pub(crate) generation: Verified,
    pub(crate) job: Buffer,
    pub(crate) continuation: Continuation,
    /// The continuation's large parts.
    pub(crate) parts: Vec<P>,
}

/// Decides whether a generation belongs to this run, given its manifest and its job.
pub(crate) type Accept<'a> = &'a mut dyn FnMut(&Manifest, &[u8]) -> Result<()>;

/// Gives the memory for each large part of a continuation, or for none.
pub(crate) type Allocate<'a> = &'a dyn Fn(&Continuation) -> Result<Vec<Buffer>>;

/// How a run wants its generation loaded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wishes<'a> {
    pub(crate) allocate: Option<Allocate<'a>>,
    pub(crate) lazily: Option<&'a Lazily>,
}

/// Loads a generation that `accept` lets pass. Its state is verified as it is read.
pub(crate) fn load(verifier: &mut Verifier, listed: Listed, accept: Accept) -> Result<Loaded> {
    load_for_run(verifier, listed, accept, Wishes::default())
}

/// Like [`load`], in the way that a run asks for.
pub(crate) fn load_for_run(
    verifier: &mut Verifier,
    listed: Listed,
    accept: Accept,
    Wishes { allocate, lazily }: Wishes,
) -> Result<Loaded> {
    let MetadataReader { root, fsync } = verifier.metadata;
    load_with(verifier, listed, accept, lazily, |continuation| {
        // Only the files' real lengths vouch for those that the continuation claims.
        let is_there = |part: &ObjectRef| objects::check_present(root, *part).is_ok();
        let allocate = allocate.filter(|_| continuation.parts.iter().all(is_there));
        let targets = allocate.map_or(Ok(Vec::new()), |allocate| allocate(continuation))?;
        let targets = Mutex::new(Vec::from_iter(targets.into_iter().map(Some)));
        Ok(move |position: usize, part| {
            let target = lock(&targets).get_mut(position).and_then(Option::take);
            objects::read_part(root, part, target, fsync)
        })
    })
}

/// Verifies a generation, and keeps of each large part what `keep` returns. That must verify it.
pub(super) fn load_keeping<P: Send>(
    verifier: &mut Verifier,
    listed: Listed,
    keep: impl Fn(ObjectRef) -> Result<P> + Sync,
) -> Result<Loaded<P>> {
    let keep = |_, part| keep(part);
    load_with(verifier, listed, &mut |_, _| Ok(()), None, |_| Ok(keep))
}

/// `prepare` returns the function that verifies the part at a position.
fn load_with<P: Send, F: Fn(usize, ObjectRef) -> Result<P> + Sync>(
    verifier: &mut Verifier,
    listed: Listed,
    accept: Accept,
    lazily: Option<&Lazily>,
    prepare: impl FnOnce(&Continuation) -> Result<F>,
) -> Result<Loaded<P>> {
    let Label { manifest, job } = verifier.metadata.label(listed)?;
    accept(&manifest, &job)?;
    let (generation, continuation) = verifier.metadata.expand(listed, manifest)?;
    let (generation, parts) = verifier.verify_with(generation, lazily, prepare(&continuation)?)?;
    Ok(Loaded {
        generation,
        job,
        continuation,
        parts,
    })
}

pub(crate) struct Found<P = Buffer> {
    pub(crate) loaded: Loaded<P>,
    /// The newer generations, which are damaged.
    pub(crate) passed_over: PassedOver,
}

/// Loads the newest whole generation without a lease, while a writer may be at work.
pub(crate) fn load_newest(root: &Root) -> Result<Option<Found>> {
    newest(root, |verifier, listed| {
        load(verifier, listed, &mut |_, _| Ok(()))
    })
}

/// Like [`load_newest`], but the large parts of the state are only verified.
pub(crate) fn verify_newest(root: &Root) -> Result<Option<Found<()>>> {
    let verify = |part| objects::verify(root, part, Fsync::No);
    newest(root, |verifier, listed| {
        load_keeping(verifier, listed, verify)
    })
}

pub(super) fn newest<P>(
    root: &Root,
    load: impl Fn(&mut Verifier, Listed) -> Result<Loaded<P>>,
) -> Result<Option<Found<P>>> {
    let hashers = hashing::pool(root.host.cores())?;
    let mut verifier = Verifier::new(root, &hashers, Fsync::No);
    let mut listed = inspect(root)?;
    while let Some(current) = listed {
        let found = first_whole(&current.generations, |listed| {
            split_damage(load(&mut verifier, listed))
        });
        if !found.as_ref().is_ok_and(|(_, damaged)| damaged.is_empty()) {
            // What looks like damage may be a writer collecting what it has since replaced.
            listed = inspect_after_damage(root, &current)?;
            if listed.as_ref() != Some(&current) {
                continue;
            }
        }
        return match found? {
            (Some(loaded), passed_over) => Ok(Some(Found {
                loaded,
                passed_over,
            })),
            (None, passed_over) => refuse_damage(root, &passed_over).map(|()| None),
        };
    }
    Ok(None)
}
