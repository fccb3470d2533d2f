//! Trying whether a server honours conditional puts, on which the one-writer rule rests.

use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::mirror::bucket::{Bucket, Condition, Version};
use crate::mirror::remote::Mirror;
use crate::store::rank_name;
use crate::{Error, Result};

/// The key on which conditions are tried. It is never deleted, so probes cannot disturb each other.
const PROBE: &str = "stepkeep-probe";

const PROBES: usize = 10;

/// Whether a run, or a group's first rank, has used this folder as its mirror.
pub(crate) fn is_mirror(folder: &Path) -> bool {
    folder.join(PROBE).exists() || folder.join(rank_name(0)).join(PROBE).exists()
}

fn read_probe(bucket: &dyn Bucket, key: &str) -> io::Result<Option<(Bytes, Version)>> {
    bucket.get(key, 1).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => io::Error::other(format!(
            "{error}; remove {PROBE}, which holds nothing of the job"
        )),
        _ => error,
    })
}

impl Mirror {
    /// Refuses a server on which two writers could both publish.
    pub(crate) fn probe(&self) -> Result<()> {
        let unsafe_server = |fault| {
            Error::invalid(format!(
                "the server of {} {fault} the conditions of a put, so two writers could overwrite \
                 each other; use one that honours If-Match and If-None-Match",
                self.address()
            ))
        };
        let put = |condition: Condition| {
            let bytes = Bytes::from_static(b"stepkeep tries conditional puts on this key.\n");
            let put =
                |bucket: &dyn Bucket, key: &str| bucket.put(key, bytes.clone(), condition.clone());
            match self.store.call("write", PROBE, put) {
                Err(Error::Storage { cause, .. }) if cause.kind() == io::ErrorKind::Unsupported => {
                    Err(unsafe_server("does not implement"))
                }
                put => put.map(|version| version.is_some()),
            }
        };
        loop {
            let stale = Condition::Unchanged(self.store.bucket.unused_version());
            // Only the first put of all may find the key absent.
            if (put(Condition::Absent)? && put(Condition::Absent)?) || put(stale)? {
                return Err(unsafe_server("ignores"));
            }
            // More than once, since another probe may come between the two calls.
            for _ in 0..PROBES {
                let found = self.store.call("read", PROBE, read_probe)?;
                if found.map_or(Ok(false), |(_, version)| put(Condition::Unchanged(version)))? {
                    return Ok(());
                }
            }
            // Ceph takes an ETag only without its quotes. That form has to pass the whole probe.
            if !self.store.bucket.unquote_etags() {
                return Err(self.condition_refused());
            }
        }
    }
}
