//! The names of objects.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

/// The BLAKE3 hash of some bytes. As text it is 64 hex digits, the same that `b3sum` prints.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest([u8; 32]);

impl Digest {
    /// Hashes `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The 32 bytes of the hash.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn finish(hasher: &blake3::Hasher) -> Self {
        Self(hasher.finalize().into())
    }

    pub(crate) fn from_hash(hash: impl Into<[u8; 32]>) -> Self {
        Self(hash.into())
    }

    /// The digest that a file name spells exactly as stepkeep would have written it.
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        is_hex(name, 64).then(|| name.parse().ok())?
    }
}

/// Whether `name` is exactly `digits` lower-case hex digits.
pub(super) fn is_hex(name: &str, digits: usize) -> bool {
    name.len() == digits && name.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        blake3::Hash::from_hex(text)
            .map(|hash| Self(hash.into()))
            .map_err(|_| Error::invalid(format!("{text:?} is not a digest of 64 hex digits")))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let text = String::deserialize(deserializer)?;
            text.parse().map_err(serde::de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}

/// Names an object. It carries the length, so that a reader knows what to expect before it
/// allocates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ObjectRef {
    pub(crate) digest: Digest,
    pub(crate) len: u64,
}

impl ObjectRef {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let (digest, len) = (Digest::of(bytes), bytes.len() as u64);
        Self { digest, len }
    }
}

/// Where some content lies: a whole object, or a range of a pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Location {
    pub(crate) content: ObjectRef,
    pub(crate) object: ObjectRef,
    pub(crate) offset: u64,
}

impl Location {
    pub(crate) fn whole(object: ObjectRef) -> Self {
        Self {
            content: object,
            object,
            offset: 0,
        }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.content == self.object
    }
}
