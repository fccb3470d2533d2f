//! Handing stored artifacts to the caller, as bytes or as paths. It needs no lease, and works
//! after the run has closed.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bytes::Bytes;
use tempfile::TempDir;

use super::late_check::LateCheck;
use super::locator::Locator;
use super::objects::{Fsync, split_damage};
use super::scratch::Strangers;
use super::{objects, scratch};
use crate::error::IoContext;
use crate::store::format::digest::{Digest, Location, ObjectRef};
use crate::store::format::layout::{EXTRACTED, FILES, OBJECTS};
use crate::store::hashing;
use crate::store::lease::workspace::Workspace;
use crate::store::root::Root;
use crate::store::write::draft::Source;
use crate::sys::buffer::Buffer;
use crate::sys::disk::{Create, Disk, optional};
use crate::sys::process_local::ProcessLocal;
use crate::sys::stream;
use crate::sys::sync::lock;
use crate::{Damage, Error, Result};

pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub(crate) struct ArtifactReader {
    root: Root,
    /// The run's token. A reader has none, and never writes into the root.
    token: Option<String>,
    copies: Mutex<Copies>,
    locator: Locator,
    /// The check of the resumed artifacts, if that was put off.
    late: OnceLock<Weak<LateCheck>>,
}

/// Artifacts that were copied out, because they are packed or not yet committed.
#[derive(Default)]
struct Copies {
    by_path: HashMap<PathBuf, Location>,
    /// Where a reader's copies lie.
    temporary: Option<ProcessLocal<TempDir>>,
}

/// A copy of content that no commit held when its handle was made.
#[derive(Clone)]
pub(crate) enum Uncommitted {
    File(Arc<Loan>),
    /// The disk had no room for it.
    Memory(Bytes),
}

/// A copy in scratch space that goes with its last handle, unless its path was given out.
pub(crate) struct Loan {
    path: PathBuf,
    disk: Mutex<Option<ProcessLocal<Arc<dyn Disk>>>>,
}

impl Loan {
    /// The path, which from now on stays.
    pub(crate) fn keep(&self) -> PathBuf {
        lock(&self.disk).take();
        self.path.clone()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(Ok(disk)) = lock(&self.disk).as_ref().map(ProcessLocal::get) {
            // What is left goes with the scratch folder.
            let _ = disk.remove_file(&self.path);
        }
    }
}

impl ArtifactReader {
    pub(crate) fn new(root: &Root) -> Self {
        Self {
            root: root.clone(),
            token: None,
            copies: Mutex::default(),
            locator: Locator::default(),
            late: OnceLock::new(),
        }
    }

    /// A reader with scratch space in the root. It gets a disk of its own, since handles must
    /// outlive an abort of their run.
    pub(crate) fn for_run(workspace: &Workspace, disk: Arc<dyn Disk>) -> Self {
        let mut reader = Self::new(&workspace.root);
        (reader.token, reader.root.disk) = (Some(workspace.token.clone()), disk);
        reader
    }

    /// Tells `check` what reads have verified, and has it fetch what they miss.
    pub(crate) fn work_with(&self, check: &Arc<LateCheck>) {
        self.late.get_or_init(|| Arc::downgrade(check));
    }

    /// The caller's own folder in scratch space.
    pub(crate) fn scratch(&self) -> Result<PathBuf> {
        self.folder(&mut lock(&self.copies), FILES)
    }

    /// Removes the scratch space of runs that have ended.
    pub(crate) fn remove_old_scratch(&self, strangers: Strangers) {
        if let Some(token) = &self.token {
            scratch::remove_old(&self.root, token, strangers);
        }
    }

    /// Reads content, and checks these very bytes against their digest.
    pub(crate) fn read(&self, at: Location) -> Result<Buffer> {
        self.wherever(at, |at| objects::read(&self.root, at, Fsync::No))
    }

    /// Like [`ArtifactReader::read`], into `targets`, which together have the content's length.
    pub(crate) fn read_into(&self, at: Location, targets: &mut [Buffer]) -> Result<()> {
        self.wherever(at, |at| objects::read_into(&self.root, at, targets))
    }

    /// A plain, read-only file with the verified content: its object, or a copy if it lies in a pack.
    pub(crate) fn path(&self, at: Location) -> Result<PathBuf> {
        self.wherever(at, |at| {
            if at.is_whole() {
                objects::verify_if_changed(&self.root, at.object)?;
                return Ok(self.root.object(at.object.digest));
            }
            self.extract(at, &at.content.digest.to_string(), |sink| {
                sink(&objects::read(&self.root, at, Fsync::No)?)
            })
        })
    }

    /// A verified file with the content of a copy that [`ArtifactReader::copy_out`] made.
    pub(crate) fn path_of_copy(&self, copy: &Uncommitted, at: Location) -> Result<PathBuf> {
        match copy {
            Uncommitted::File(loan) => self
                .stream(&loan.path, at, &mut |_| Ok(()))
                .map(|()| loan.keep()),
            Uncommitted::Memory(bytes) => {
                self.extract(at, &at.content.digest.to_string(), |sink| sink(bytes))
            }
        }
    }

    /// Makes content that no commit holds yet readable, by copying it to scratch space, or into
    /// memory if the disk refuses. Returns where it lies, and the copy if one was needed.
    pub(crate) fn copy_out(&self, source: &Source) -> Result<(Location, Option<Uncommitted>)> {
        let disk = &self.root.disk;
        let (at, path) = match source {
            Source::Refused(why) => return Err(Error::invalid(why)),
            Source::Streamed(streamed) => {
                let bytes = stream::copy(&**streamed, &|| Ok(()))?;
                return self.copy_out(&Source::Owned(bytes.into()));
            }
            Source::Placed { at, spool: None } => return Ok((*at, None)),
            Source::Borrowed(blob) | Source::Owned(blob) => {
                let (digest, len) = (blob.digest(&self.root)?, blob.len() as u64);
                let at = Location::whole(ObjectRef { digest, len });
                let copy = match self.lend(at, |sink| blob.0.iter().try_for_each(|b| sink(b))) {
                    Err(Error::Storage { .. }) => Uncommitted::Memory(blob.copy(&self.root)?),
                    other => other?,
                };
                return Ok((at, Some(copy)));
            }
            // A commit that failed may have moved the file.
            Source::Placed {
                at,
                spool: Some(spool),
            } => match spool.exists() {
                Ok(false) => (*at, self.root.object(at.object.digest)),
                _ => (*at, spool.path.clone()),
            },
            Source::File { path, expect, .. } => {
                let file = disk.open(path).at("read", path)?;
                let found = hashing::hash_file(&hashing::pool(1)?, &*file, path)?;
                let digest = expect.unwrap_or(found.digest);
                (Location::whole(ObjectRef { digest, ..found }), path.clone())
            }
        };
        let whole = Location::whole(at.content);
        let copy = match self.lend(whole, |sink| self.stream(&path, at, sink)) {
            Err(Error::Storage { .. }) => Uncommitted::Memory(self.read_file(&path, at)?),
            other => other?,
        };
        Ok((whole, Some(copy)))
    }

    pub(crate) fn stream_stored(&self, at: Location, sink: Sink) -> Result<()> {
        self.stream(&self.root.object(at.object.digest), at, sink)
    }

    /// The first `len` bytes of some content, or all of it. They are not verified.
    pub(crate) fn peek(&self, at: Location, len: u64) -> Result<Vec<u8>> {
        let (path, mut bytes) = (
            self.root.object(at.object.digest),
            vec![0; len.min(at.content.len) as usize],
        );
        let read = self
            .root
            .disk
            .open(&path)
            .and_then(|file| file.read_at(&mut bytes, at.offset));
        read.at("read", &path).map(|()| bytes)
    }

    /// Reads a copy that [`ArtifactReader::copy_out`] made.
    pub(crate) fn read_copy(&self, copy: &Uncommitted, at: Location) -> Result<Bytes> {
        match copy {
            Uncommitted::File(loan) => self.read_file(&loan.path, at),
            Uncommitted::Memory(bytes) => Ok(bytes.clone()),
        }
    }

    fn read_file(&self, path: &Path, at: Location) -> Result<Bytes> {
        let mut bytes = Buffer::zeroed(at.content.len as usize)?;
        let mut free = &mut bytes[..];
        self.stream(path, at, &mut |chunk| {
            free.write_all(chunk).at("read", path)
        })?;
        Ok(Bytes::from_owner(bytes))
    }

    /// Passes on the content at `at` of a file, and fails if it has changed.
    fn stream(&self, path: &Path, at: Location, sink: Sink) -> Result<()> {
        let file = self.root.disk.open(path).at("read", path)?;
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; at.content.len.min(1 << 20) as usize];
        for done in (0..at.content.len).step_by(1 << 20) {
            let chunk = &mut buffer[..(at.content.len - done).min(1 << 20) as usize];
            file.read_at(chunk, at.offset + done).at("read", path)?;
            hasher.update(chunk);
            sink(chunk)?;
        }
        if Digest::finish(&hasher) == at.content.digest {
            return Ok(());
        }
        let file = path
            .strip_prefix(&self.root.path)
            .unwrap_or(path)
            .display()
            .to_string();
        Err(self
            .root
            .corrupt(vec![Damage::new(file, "does not match its digest")]))
    }

    fn lend(&self, at: Location, fill: impl FnOnce(Sink) -> Result<()>) -> Result<Uncommitted> {
        let path = self.extract(at, &self.root.new_token()?, fill)?;
        let disk = Mutex::new(Some(ProcessLocal::new(self.root.disk.clone())));
        Ok(Uncommitted::File(Arc::new(Loan { path, disk })))
    }

    /// The copy of some content in scratch space. `fill` gives the bytes if there is no whole one.
    fn extract(
        &self,
        at: Location,
        name: &str,
        fill: impl FnOnce(Sink) -> Result<()>,
    ) -> Result<PathBuf> {
        let disk = &self.root.disk;
        let mut copies = lock(&self.copies);
        let folder = self.folder(&mut copies, EXTRACTED)?;
        let path = folder.join(name);
        let found = optional(disk.stat(&path)).at("look at", &path)?;
        let verify = || self.stream(&path, Location::whole(at.content), &mut |_| Ok(()));
        if found.is_none_or(|found| found.len != at.content.len || verify().is_err()) {
            // Renamed into place, so that a full disk never leaves half a copy under its name.
            let temp = folder.join(self.root.new_token()?);
            let write = || {
                let mut file = disk.create(&temp, Create::ReadOnly).at("create", &temp)?;
                fill(&mut |bytes| file.write(bytes).at("write", &temp))?;
                file.close()
                    .and_then(|()| disk.rename(&temp, &path))
                    .at("write", &path)
            };
            write().inspect_err(|_| drop(disk.remove_file(&temp)))?;
        }
        copies.by_path.insert(path.clone(), at);
        Ok(path)
    }

    /// The source for a file that was given as an artifact. If this root handed the path out
    /// and still holds the content, the file is not read.
    pub(crate) fn source(
        &self,
        path: PathBuf,
        frozen: bool,
        present: impl Fn(Digest) -> Option<Location>,
    ) -> Source {
        let copy = lock(&self.copies).by_path.get(&path).copied();
        let named = self.digest_in(&path);
        let at = match copy {
            Some(at) => present(at.object.digest).map(|_| at),
            None => named.and_then(present),
        };
        let expect = named.or(copy.map(|at| at.content.digest));
        match at {
            Some(at) => Source::Placed { at, spool: None },
            None => Source::File {
                path,
                frozen,
                expect,
            },
        }
    }

    fn digest_in(&self, path: &Path) -> Option<Digest> {
        let inside = path.strip_prefix(&self.root.path).ok()?;
        Digest::from_name(inside.strip_prefix(OBJECTS).ok()?.to_str()?)
    }

    fn folder(&self, copies: &mut Copies, part: &str) -> Result<PathBuf> {
        if let Some(token) = &self.token {
            return scratch::ensure(&self.root, token, part);
        }
        if let Some(Ok(folder)) = copies.temporary.as_ref().map(ProcessLocal::get) {
            return Ok(folder.path().to_owned());
        }
        let folder = TempDir::with_prefix("stepkeep-");
        let folder = folder.at("create a folder in", &std::env::temp_dir())?;
        let path = folder.path().to_owned();
        copies.temporary = Some(ProcessLocal::new(folder));
        Ok(path)
    }

    /// Runs `read` on the place where the content is now. An object that a writer has collected
    /// since the handle was made is not damage.
    fn wherever<T>(
        &self,
        mut at: Location,
        mut read: impl FnMut(Location) -> Result<T>,
    ) -> Result<T> {
        let late = self.late.get().and_then(Weak::upgrade);
        loop {
            let damage = match (split_damage(read(at))?, &late) {
                (Ok(content), Some(late)) if at.is_whole() => {
                    late.note_whole(at.object);
                    return Ok(content);
                }
                (Ok(content), _) => return Ok(content),
                (Err(damage), _) => damage,
            };
            if let Some(late) = &late
                && late.heal(at.object, damage)?
            {
                self.root.health.forget(at.object.digest);
                continue;
            }
            let found = self.locator.locate(&self.root, at).unwrap_or(Some(at));
            if found == Some(at) {
                // It may have been collected, and written again since.
                return read(at);
            }
            self.root.health.forget(at.object.digest);
            at = found.ok_or_else(|| {
                Error::not_found(format!(
                    "these bytes are no longer in {}: the artifact was replaced or removed, and \
                     no checkpoint that is still kept has it; look it up again by its name",
                    self.root.path.display()
                ))
            })?;
        }
    }
}
