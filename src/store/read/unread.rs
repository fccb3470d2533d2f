//! A state that is verified now and read later, even if a writer has collected it by then.

use super::load::{Found, load_keeping, newest};
use super::objects;
use super::objects::Fsync;
use crate::Result;
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::hashing;
use crate::store::root::Root;
use crate::sys::buffer::Buffer;
use crate::sys::disk::FileReader;

/// One large part of a continuation.
pub(crate) struct UnreadPart {
    object: ObjectRef,
    kept: Kept,
}

enum Kept {
    File(Box<dyn FileReader>),
    /// This file system cannot keep the file, so it was read after all.
    Memory(Buffer),
}

/// Like [`load_newest`](super::load::load_newest), but it holds the state's files and not its bytes.
pub(crate) fn keep_newest(root: &Root) -> Result<Option<Found<UnreadPart>>> {
    let keep = |object| {
        let at = Location::whole(object);
        let lasting = objects::with_object(root, object, |file| {
            let verify = |_| objects::read_file(root, file, at, &mut [], Fsync::No);
            let lasting = file.lasting();
            lasting.as_ref().map_or(Ok(()), verify).map(|()| lasting)
        })?;
        let kept = match lasting {
            Some(file) => Kept::File(file),
            None => Kept::Memory(objects::read(root, at, Fsync::No)?),
        };
        Ok(UnreadPart { object, kept })
    };
    newest(root, |verifier, listed| {
        load_keeping(verifier, listed, keep)
    })
}

/// Reads and verifies the parts, and empties `parts`. After an error it can be called again.
/// `allocate` gives memory for all of them, and is called only if none is in memory yet.
pub(crate) fn read_parts(
    root: &Root,
    parts: &mut Vec<UnreadPart>,
    allocate: impl FnOnce() -> Result<Vec<Buffer>>,
) -> Result<Vec<Buffer>> {
    let is_file = |part: &UnreadPart| matches!(part.kept, Kept::File(_));
    let mut targets = match parts.iter().all(is_file) {
        true => allocate()?.into_iter(),
        false => Vec::new().into_iter(),
    };
    let mut unread = Vec::new();
    for part in parts.iter_mut().filter(|part| is_file(part)) {
        let own = || Buffer::zeroed(part.object.len as usize);
        let target = targets.next().map_or_else(own, Ok)?;
        unread.push((part, target));
    }
    let read = |(part, mut target): (&mut UnreadPart, Buffer)| {
        if let Kept::File(file) = &part.kept {
            let at = Location::whole(part.object);
            objects::read_file(
                root,
                &**file,
                at,
                std::slice::from_mut(&mut target),
                Fsync::No,
            )?;
            part.kept = Kept::Memory(target);
        }
        Ok(())
    };
    hashing::pool(root.host.cores())?.try_map(unread, read)?;
    let memory = |part: UnreadPart| match part.kept {
        Kept::Memory(buffer) => Some(buffer),
        Kept::File(_) => None,
    };
    Ok(parts.drain(..).filter_map(memory).collect())
}
