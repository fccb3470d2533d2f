//! A file system in memory that keeps live and durable state apart.
//!
//! At a power cut each unsynced change to a directory survives or not, whatever became of the
//! others, and each unsynced block of a file is written, left as zeros, left as
//! garbage or cut off.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use crate::sys::disk::{
    Blocks, Create, DirectWriter, Disk, FileReader, FileWriter, Kind, Lock, Stat,
};
use crate::sys::sync::lock;

/// Smaller than any disk's sector, so that even `CURRENT` can tear.
const BLOCK: usize = 64;

const DIRECT_BLOCK: usize = 64;

type Names = BTreeMap<OsString, usize>;

#[derive(Clone)]
enum Node {
    File {
        live: Arc<Vec<u8>>,
        /// What a power cut is sure to leave. Later bytes are unsynced.
        durable: Arc<Vec<u8>>,
    },
    Dir {
        live: Names,
        durable: Names,
        unsynced: Vec<(OsString, Option<usize>)>,
    },
}

/// How much of the unsynced state a power cut takes.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Loss {
    All,
    /// Every file's unsynced bytes, while every name survives.
    Bytes,
    /// As after a clean shutdown.
    Nothing,
    Seeded(u64),
}

#[derive(Clone)]
pub(super) struct MemoryDisk(Arc<Mutex<Nodes>>);

/// Node 0 is `/`.
struct Nodes(Vec<Node>);

fn errno<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

fn dir(names: Names) -> Node {
    Node::Dir {
        live: names.clone(),
        durable: names,
        unsynced: Vec::new(),
    }
}

impl Nodes {
    fn names(&self, node: usize) -> io::Result<&Names> {
        match &self.0[node] {
            Node::Dir { live, .. } => Ok(live),
            Node::File { .. } => errno(libc::ENOTDIR),
        }
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        path.iter().skip(1).try_fold(0, |node, name| {
            self.names(node)?
                .get(name)
                .map_or(errno(libc::ENOENT), |child| Ok(*child))
        })
    }

    /// The parent of `path`, its name there, and what the name leads to.
    fn slot<'a>(&self, path: &'a Path) -> io::Result<(usize, &'a OsStr, Option<usize>)> {
        let (parent, name) = (
            self.find(path.parent().unwrap())?,
            path.file_name().unwrap(),
        );
        Ok((parent, name, self.names(parent)?.get(name).copied()))
    }

    fn link(&mut self, parent: usize, name: &OsStr, node: Option<usize>) {
        if let Node::Dir { live, unsynced, .. } = &mut self.0[parent] {
            set(live, name, node);
            unsynced.push((name.into(), node));
        }
    }

    fn add(&mut self, path: &Path, node: Node) -> io::Result<usize> {
        let (parent, name, None) = self.slot(path)? else {
            return errno(libc::EEXIST);
        };
        self.0.push(node);
        self.link(parent, name, Some(self.0.len() - 1));
        Ok(self.0.len() - 1)
    }

    fn sync(&mut self, node: usize) {
        match &mut self.0[node] {
            Node::File { live, durable } if live.starts_with(durable) => *durable = live.clone(),
            // What a failed sync dropped stays dropped.
            Node::File { live, durable } => {
                let synced = durable.len();
                Arc::make_mut(durable).extend_from_slice(&live[synced..]);
            }
            Node::Dir {
                durable, unsynced, ..
            } => {
                for (name, child) in unsynced.drain(..) {
                    set(durable, &name, child);
                }
            }
        }
    }

    /// Copies into `after` what a power cut leaves of `node`, and returns its number there.
    fn survive(&self, node: usize, loss: Loss, rng: &mut Rng, after: &mut Vec<Node>) -> usize {
        let number = after.len();
        after.push(dir(Names::new()));
        after[number] = match &self.0[node] {
            Node::File { live, durable } => {
                let left = match loss {
                    Loss::Seeded(_) if live.len() > durable.len() => tear(live, durable, rng),
                    Loss::Nothing => live.clone(),
                    _ => durable.clone(),
                };
                Node::File {
                    live: left.clone(),
                    durable: left,
                }
            }
            Node::Dir {
                durable, unsynced, ..
            } => {
                let mut names = durable.clone();
                // In eighths. Uneven odds reach the states where all but one change went one way.
                let odds = match loss {
                    Loss::All => 0,
                    Loss::Bytes | Loss::Nothing => 8,
                    Loss::Seeded(_) => [1, 4, 4, 7][rng.usize(..4)],
                };
                for (name, child) in unsynced {
                    if rng.u8(..8) < odds {
                        set(&mut names, name, *child);
                    }
                }
                for child in names.values_mut() {
                    *child = self.survive(*child, loss, rng, after);
                }
                dir(names)
            }
        };
        number
    }
}

fn set(names: &mut Names, name: &OsStr, node: Option<usize>) {
    match node {
        Some(node) => names.insert(name.into(), node),
        None => names.remove(name),
    };
}

fn tear(live: &Arc<Vec<u8>>, durable: &[u8], rng: &mut Rng) -> Arc<Vec<u8>> {
    let mut left = [durable, &live[durable.len()..]].concat();
    if rng.bool() {
        left.truncate(rng.usize(durable.len()..=live.len()));
    }
    if rng.bool() {
        for block in left[durable.len()..].chunks_mut(BLOCK) {
            match rng.u8(..4) {
                0 => block.fill(0),
                1 => rng.fill(block),
                _ => {}
            }
        }
    }
    Arc::new(left)
}

impl MemoryDisk {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Nodes(vec![dir(Names::new())]))))
    }

    /// Another disk, with what a power cut would leave of this one.
    pub(super) fn after_power_cut(&self, loss: Loss) -> Self {
        let mut rng = Rng::with_seed(if let Loss::Seeded(seed) = loss {
            seed
        } else {
            0
        });
        let mut after = Vec::new();
        lock(&self.0).survive(0, loss, &mut rng, &mut after);
        Self(Arc::new(Mutex::new(Nodes(after))))
    }

    /// A sync failed: what it should have saved can still be read, but no later sync saves it.
    /// Only new folders are spared, since no program could make up for losing those.
    pub(super) fn drop_unsynced(&self, path: &Path) {
        let mut nodes = lock(&self.0);
        let Ok(node) = nodes.find(path) else { return };
        let is_dir: Vec<_> = nodes
            .0
            .iter()
            .map(|n| matches!(n, Node::Dir { .. }))
            .collect();
        match &mut nodes.0[node] {
            Node::File { live, durable } => Arc::make_mut(durable).resize(live.len(), 0),
            Node::Dir { unsynced, .. } => unsynced.retain(|(_, n)| n.is_some_and(|n| is_dir[n])),
        }
    }

    /// The files of a folder, without a copy. A write leaves these bytes as they are.
    pub(super) fn contents(&self, dir: &Path) -> Option<Vec<(OsString, Arc<Vec<u8>>)>> {
        let nodes = lock(&self.0);
        let file = |(name, node): (&OsString, &usize)| match &nodes.0[*node] {
            Node::File { live, .. } => Some((name.clone(), live.clone())),
            Node::Dir { .. } => None,
        };
        let names = nodes.names(nodes.find(dir).ok()?).ok()?;
        Some(names.iter().filter_map(file).collect())
    }

    /// Tells apart disks whose live names or bytes differ.
    pub(super) fn state_hash(&self) -> u64 {
        fn visit(nodes: &Nodes, node: usize, hasher: &mut DefaultHasher) {
            match &nodes.0[node] {
                Node::File { live, .. } => blake3::hash(live).hash(hasher),
                Node::Dir { live, .. } => {
                    live.len().hash(hasher);
                    for (name, child) in live {
                        name.hash(hasher);
                        visit(nodes, *child, hasher);
                    }
                }
            }
        }
        let mut hasher = DefaultHasher::new();
        visit(&lock(&self.0), 0, &mut hasher);
        hasher.finish()
    }
}

impl Disk for MemoryDisk {
    fn create(&self, path: &Path, mode: Create) -> io::Result<Box<dyn FileWriter>> {
        let mut nodes = lock(&self.0);
        let node = match nodes.find(path) {
            Ok(node) if mode == Create::Append => node,
            _ => nodes.add(
                path,
                Node::File {
                    live: Arc::default(),
                    durable: Arc::default(),
                },
            )?,
        };
        Ok(Box::new(Handle(self.clone(), node)))
    }

    /// So small that the tests' objects take this path, in several stretches and with a tail.
    fn direct_blocks(&self) -> Option<Blocks> {
        Some(Blocks {
            size: DIRECT_BLOCK,
            stretch: 2 * DIRECT_BLOCK,
            least: 100,
        })
    }

    fn create_direct(&self, path: &Path, len: u64) -> io::Result<Box<dyn DirectWriter>> {
        let (live, durable) = (Arc::new(vec![0; len as usize]), Arc::default());
        let node = lock(&self.0).add(path, Node::File { live, durable })?;
        Ok(Box::new(Handle(self.clone(), node)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn FileReader>> {
        Ok(Box::new(Handle(self.clone(), lock(&self.0).find(path)?)))
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let nodes = lock(&self.0);
        Ok(stat(&nodes.0[nodes.find(path)?]))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<(OsString, Kind)>> {
        let nodes = lock(&self.0);
        let names = nodes.names(nodes.find(dir)?)?.iter();
        Ok(names
            .map(|(name, node)| (name.clone(), stat(&nodes.0[*node]).kind))
            .collect())
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        lock(&self.0).find(path).map(|_| path.into())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut nodes = lock(&self.0);
        let node = nodes.find(from)?;
        let ((source, old, _), (target, new, _)) = (nodes.slot(from)?, nodes.slot(to)?);
        nodes.link(target, new, Some(node));
        nodes.link(source, old, None);
        Ok(())
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut nodes = lock(&self.0);
        let node = nodes.find(from)?;
        let (parent, name, None) = nodes.slot(to)? else {
            return errno(libc::EEXIST);
        };
        nodes.link(parent, name, Some(node));
        Ok(())
    }

    /// Caches belong to hosts, which the machine keeps.
    fn revalidate(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let mut nodes = lock(&self.0);
        if nodes.names(nodes.find(path)?).is_ok() {
            return errno(libc::EISDIR);
        }
        let (parent, name, _) = nodes.slot(path)?;
        nodes.link(parent, name, None);
        Ok(())
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        lock(&self.0).add(path, dir(Names::new())).map(drop)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        let mut nodes = lock(&self.0);
        if !nodes.names(nodes.find(path)?)?.is_empty() {
            return errno(libc::ENOTEMPTY);
        }
        let (parent, name, _) = nodes.slot(path)?;
        nodes.link(parent, name, None);
        Ok(())
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let mut nodes = lock(&self.0);
        nodes.find(path).map(|node| nodes.sync(node))
    }

    /// Locks belong to processes, which the machine keeps.
    fn lock(&self, _: &Path) -> io::Result<Lock> {
        Ok(Lock::Unsupported)
    }
}

fn stat(node: &Node) -> Stat {
    match node {
        Node::File { live, .. } => Stat {
            kind: Kind::File,
            len: live.len() as u64,
        },
        Node::Dir { .. } => Stat {
            kind: Kind::Dir,
            len: 0,
        },
    }
}

struct Handle(MemoryDisk, usize);

impl Handle {
    fn overwrite(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.with(|live| {
            io::Write::write_all(&mut &mut Arc::make_mut(live)[offset as usize..], bytes)
        })
    }

    fn with<T>(&self, access: impl FnOnce(&mut Arc<Vec<u8>>) -> io::Result<T>) -> io::Result<T> {
        match &mut lock(&self.0.0).0[self.1] {
            Node::File { live, .. } => access(live),
            Node::Dir { .. } => errno(libc::EISDIR),
        }
    }
}

impl FileWriter for Handle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.with(|live| io::Write::write_all(Arc::make_mut(live), bytes))
    }

    fn sync(&mut self) -> io::Result<()> {
        FileReader::sync(self)
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        Ok(())
    }
}

impl DirectWriter for Handle {
    fn write_blocks(&self, blocks: &[u8], offset: u64) -> io::Result<()> {
        let numbers = [blocks.as_ptr().addr(), blocks.len(), offset as usize];
        assert!(
            numbers.iter().all(|n| n.is_multiple_of(DIRECT_BLOCK)),
            "{numbers:?}"
        );
        self.overwrite(blocks, offset)
    }

    fn finish(self: Box<Self>, tail: &[u8], offset: u64) -> io::Result<Box<dyn FileWriter>> {
        self.overwrite(tail, offset)?;
        Ok(self)
    }
}

impl FileReader for Handle {
    fn len(&self) -> io::Result<u64> {
        self.with(|live| Ok(live.len() as u64))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.with(|live| {
            let mut rest = live.get(offset as usize..).unwrap_or_default();
            io::Read::read_exact(&mut rest, buffer)
        })
    }

    fn sync(&self) -> io::Result<()> {
        lock(&self.0.0).sync(self.1);
        Ok(())
    }
}
