//! An object store, as the mirror sees it.

use std::ops::Range;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;

/// Changes whenever a key's bytes do.
pub(crate) type Version = String;

/// When a put may take effect.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Condition {
    Always,
    Absent,
    Unchanged(Version),
}

/// Where a part belongs in its key.
#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(feature = "mirror"), allow(dead_code))]
pub(crate) struct Part {
    /// From 0.
    pub(super) number: usize,
    pub(super) offset: u64,
}

/// The sizes and times that suit a bucket.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tuning {
    /// The size of the pieces in which an object moves. S3 takes no part below 5 MiB.
    pub(super) piece_bytes: u64,
    /// The pause after a failure doubles from the first of these to the second.
    pub(super) first_pause: Duration,
    pub(super) longest_pause: Duration,
    /// How long a writer yields, to however many reservations. Their runs may have been killed.
    pub(super) reserved_for: Duration,
}

impl Tuning {
    pub(super) const DEFAULT: Self = Self {
        piece_bytes: 8 << 20,
        first_pause: Duration::from_millis(250),
        longest_pause: Duration::from_secs(5),
        reserved_for: Duration::from_secs(900),
    };
}

/// The calls block, and may come from several threads at once. One that fails may still take
/// effect, also later, and is an [`Outage`](crate::error::Outage) if waiting may mend it. No error
/// holds a credential.
///
/// A key is either put under conditions and read with `get`, or put once and read with `get_range`.
pub(crate) trait Bucket: Send + Sync + fmt::Debug {
    /// A key's bytes, or at least the first `limit` of them.
    fn get(&self, key: &str, limit: usize) -> io::Result<Option<(Bytes, Version)>>;
    /// As much of a range as the key has. The range is not empty.
    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Bytes>;
    /// Returns once the bytes are durable. `None` if the condition did not hold, which may be
    /// because an earlier try of this very call succeeded.
    fn put(&self, key: &str, bytes: Bytes, condition: Condition) -> io::Result<Option<Version>>;
    /// All keys below a prefix, with their lengths. It fails if there is no such bucket.
    fn list(&self, prefix: &str) -> io::Result<Vec<(String, u64)>>;
    /// A key that is absent is no error.
    fn delete(&self, keys: &[String]) -> io::Result<()>;

    /// Starts a put in parts, and returns its id.
    fn begin_parts(&self, key: &str) -> io::Result<String>;
    /// Returns a receipt.
    fn put_part(&self, key: &str, id: &str, part: Part, bytes: Bytes) -> io::Result<String>;
    /// Makes the key appear, given the receipts in order.
    fn join_parts(&self, key: &str, id: &str, receipts: &[String]) -> io::Result<()>;
    /// Frees the parts, if that can be done quickly. It also works after [`Bucket::hang_up`].
    fn drop_parts(&self, key: &str, id: &str);

    /// Makes the calls that are under way, and all later ones, fail soon.
    fn hang_up(&self);
    /// Lets calls work for a moment more, in spite of a hang-up or an abort.
    fn allow_last_calls(&self);

    fn tuning(&self) -> Tuning {
        Tuning::DEFAULT
    }
    /// The server, if there is one.
    fn endpoint(&self) -> Option<&str> {
        None
    }
    /// A well-formed version that no key has.
    fn unused_version(&self) -> Version {
        "unused".into()
    }
    /// Leaves the quotes off the ETags of later conditions. Returns whether that changes anything.
    fn unquote_etags(&self) -> bool {
        false
    }
}
