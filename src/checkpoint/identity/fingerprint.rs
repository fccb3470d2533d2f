//! Digests of a job's inputs, for its identity.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::error::IoContext;
use crate::paths::UserPath;
use crate::store::{Digest, hashing};
use crate::sys::env::Env;
use crate::sys::pool::Pool;
use crate::{Error, Result};

/// Keeps a folder's digest from ever equalling that of a file.
const FOLDER_CONTEXT: &str = "stepkeep folder fingerprint, version 1";

/// The digest of a file's contents, or of the names and contents of all in a folder. For bytes in
/// memory, use [`Digest::of`].
///
/// Symbolic links are followed, so a model in the Hugging Face cache has the fingerprint of a
/// plain copy. Times, modes and the path itself do not count. Nor do entries whose names begin
/// with a dot, such as `.git` and `.cache`, which tools change on their own. Every byte is read
/// at each call.
///
/// # Errors
///
/// [`Error::Storage`] if something cannot be read, and [`Error::Invalid`] for a special file or a
/// circle of links.
pub fn fingerprint(path: impl AsRef<Path>) -> Result<Digest> {
    let env = Env::real();
    let mut walk = Walk {
        hashers: hashing::pool(env.host.cores())?,
        env,
        above: Vec::new(),
    };
    walk.digest(UserPath::file(path.as_ref()).warn())
}

struct Walk {
    env: Env,
    hashers: Pool,
    /// The device and inode of each folder on the way here.
    above: Vec<(u64, u64)>,
}

impl Walk {
    fn digest(&mut self, path: &Path) -> Result<Digest> {
        let refuse = |why| Error::invalid(format!("cannot fingerprint {}: {why}", path.display()));
        let meta = fs::metadata(path).at("fingerprint", path)?;
        if meta.is_file() {
            let file = self.env.disk.open(path).at("fingerprint", path)?;
            return Ok(hashing::hash_file(&self.hashers, &*file, path)?.digest);
        }
        if !meta.is_dir() {
            return Err(refuse("it is neither a file nor a folder"));
        }
        let folder = (meta.dev(), meta.ino());
        if self.above.contains(&folder) {
            return Err(refuse("it links to a folder that holds it"));
        }
        let mut entries = self.env.disk.list(path).at("fingerprint", path)?;
        entries.retain(|(name, _)| !name.as_bytes().starts_with(b"."));
        entries.sort_by(|a, b| a.0.cmp(&b.0));

        self.above.push(folder);
        let mut hasher = blake3::Hasher::new_derive_key(FOLDER_CONTEXT);
        for (name, _) in entries {
            let digest = self.digest(&path.join(&name))?;
            // No name holds a zero byte, so this cannot be read in two ways.
            hasher
                .update(name.as_bytes())
                .update(&[0])
                .update(digest.as_bytes());
        }
        self.above.pop();
        Ok(Digest::finish(&hasher))
    }
}
