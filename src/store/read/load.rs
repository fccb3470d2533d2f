//! Loading a generation's state into memory, for a resume or a reader.

use super::classify::inspect;
use super::metadata::{Continuation, Label, MetadataReader};
use super::objects;
use super::objects::{Fsync, split_damage};
use super::verify::{PassedOver, Verified, Verifier, first_whole, refuse_damage};
use crate::Result;
use crate::store::format::current::Listed;
use crate::store::format::digest::Location;
use crate::store::format::manifest::Manifest;
use crate::store::hashing;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;

/// A verified generation, with its job and its state.
pub(crate) struct Loaded {
    pub(crate) generation: Verified,
    pub(crate) job: Buffer,
    pub(crate) continuation: Continuation,
    /// The continuation's large parts.
    pub(crate) parts: Vec<Buffer>,
}

/// Decides whether a generation belongs to this run, given its manifest and its job.
pub(crate) type Accept<'a> = &'a mut dyn FnMut(&Manifest, &[u8]) -> Result<()>;

/// Loads a generation that `accept` lets pass. Its state is verified as it is read.
pub(crate) fn load(verifier: &mut Verifier, listed: Listed, accept: Accept) -> Result<Loaded> {
    let metadata @ MetadataReader { root, fsync } = verifier.metadata;
    let Label { manifest, job } = metadata.label(listed)?;
    accept(&manifest, &job)?;
    let (generation, continuation) = metadata.expand(listed, manifest)?;
    let read = |part| objects::read(root, Location::whole(part), fsync);
    let (generation, parts) = verifier.verify_with(generation, read)?;
    Ok(Loaded {
        generation,
        job,
        continuation,
        parts,
    })
}

pub(crate) struct Found {
    pub(crate) loaded: Loaded,
    /// The newer generations, which are damaged.
    pub(crate) passed_over: PassedOver,
}

/// Loads the newest whole generation without a lease, while a writer may be at work.
pub(crate) fn load_newest(root: &Root) -> Result<Option<Found>> {
    let hashers = hashing::pool(root.host.cores())?;
    let mut verifier = Verifier::new(root, &hashers, Fsync::No);
    let mut listed = inspect(root)?;
    while let Some(current) = listed {
        let found = first_whole(&current.generations, |listed| {
            split_damage(load(&mut verifier, listed, &mut |_, _| Ok(())))
        });
        if !found.as_ref().is_ok_and(|(_, damaged)| damaged.is_empty()) {
            // What looks like damage may be a writer collecting what it has since replaced.
            listed = inspect(root)?;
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
