//! The way to a mirror: calls on the keys below its address, which are tried again in an outage.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::address::Address;
use super::bucket::{Bucket, Version};
use super::head::{HEAD, Head};
use super::patience::Patience;
use crate::store::envelope;
use crate::{Error, Result};

/// Room for every step of the longest plan to be retained.
const HEAD_BYTES: usize = 256 << 20;

/// An address, and the way there.
#[derive(Clone)]
pub(crate) struct Store {
    pub(crate) address: Address,
    pub(super) bucket: Arc<dyn Bucket>,
    /// Hears the length of each piece of an object that has moved.
    pub(crate) progress: Arc<dyn Fn(u64) + Send + Sync>,
    pub(crate) patience: Patience,
}

impl Store {
    #[cfg(any(test, fuzzing, feature = "mirror"))]
    pub(crate) fn new(address: Address, bucket: Arc<dyn Bucket>) -> Self {
        let progress = Arc::new(|_| ());
        Self {
            address,
            bucket,
            progress,
            patience: Patience::default(),
        }
    }

    /// It sends nothing yet. Calls fail once `abort` is set.
    #[cfg(feature = "mirror")]
    pub(crate) fn connect(address: Address, abort: Option<Arc<AtomicBool>>) -> Result<Self> {
        let bucket = super::stores::connect(&address, abort)?;
        Ok(Self::new(address, bucket))
    }

    #[cfg(not(feature = "mirror"))]
    pub(crate) fn connect(address: Address, _: Option<Arc<AtomicBool>>) -> Result<Self> {
        Err(Error::invalid(format!(
            "cannot use the mirror {address}: stepkeep was built without its feature `mirror`, also called `s3`"
        )))
    }

    pub(crate) fn of_rank(&self, rank: usize) -> Self {
        Self {
            address: self.address.of_rank(rank),
            ..self.clone()
        }
    }

    /// Makes a call on the key of this name, and again while an outage and the patience last.
    /// `verb` completes "cannot … URL".
    pub(super) fn call<T>(
        &self,
        verb: &str,
        name: &str,
        call: impl Fn(&dyn Bucket, &str) -> io::Result<T>,
    ) -> Result<T> {
        let action = || {
            let server = self.bucket.endpoint().map(|server| format!(" at {server}"));
            format!(
                "{verb} {}/{name}{}",
                self.address,
                server.unwrap_or_default()
            )
        };
        let key = self.address.key(name);
        let outcome =
            (self.patience).wait_for(self.bucket.tuning(), action, || call(&*self.bucket, &key));
        outcome.map_err(|cause| Error::system(action(), cause))
    }

    /// The names below the prefix, with their lengths.
    pub(super) fn list(&self) -> Result<Vec<(String, u64)>> {
        let keys = self.call("list", "", |bucket, prefix| bucket.list(prefix))?;
        let name =
            |(key, len): (String, _)| Some((key.strip_prefix(&self.address.prefix)?.into(), len));
        Ok(keys.into_iter().filter_map(name).collect())
    }

    pub(super) fn read_head(&self) -> Result<Option<(Head, Version)>> {
        let found = self.call("read", HEAD, |bucket, key| bucket.get(key, HEAD_BYTES))?;
        let Some((bytes, version)) = found else {
            return Ok(None);
        };
        let root = self.address.as_path();
        match Head::decode(&bytes) {
            Ok(head) => Ok(Some((head, version))),
            Err(why) if envelope::seems_ours(&bytes) => Err(why.at(&root, HEAD)),
            Err(_) => {
                let reason = format!("its {HEAD} was written by another tool");
                Err(Error::Foreign { root, reason })
            }
        }
    }
}
