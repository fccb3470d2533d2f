//! JSON with a version and a checksum: the form of every file that is replaced in place.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::digest::Digest;
use super::version::{Unreadable, Versioned, check_version};
use crate::{Error, Result};

/// How every such file begins.
pub(super) const OPENING: &[u8] = br#"{"stepkeep":"#;

/// Its form never changes with the version, so that a flipped bit in the version is damage and not news.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope<'a> {
    #[serde(borrow)]
    stepkeep: &'a RawValue,
    blake3: &'a str,
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value)
        .map_err(|error| Error::internal(format!("cannot write JSON: {error}")))
}

/// `fields` must have a `version`.
pub(crate) fn seal(fields: &impl Serialize) -> Result<Vec<u8>> {
    let body = to_json(fields)?;
    let tail = format!(",\"blake3\":\"{}\"}}\n", Digest::of(&body));
    Ok([OPENING, &body, tail.as_bytes()].concat())
}

pub(crate) fn open<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Unreadable> {
    if bytes.is_empty() {
        return Err("is empty".into());
    }
    let malformed = |error| format!("is malformed ({error})");
    let envelope: Envelope = serde_json::from_slice(bytes).map_err(malformed)?;
    let body = envelope.stepkeep.get();
    if Digest::from_name(envelope.blake3) != Some(Digest::of(body.as_bytes())) {
        return Err("does not match its checksum".into());
    }
    let Versioned { version } = serde_json::from_str(body).map_err(malformed)?;
    check_version(version)?;
    Ok(serde_json::from_str(body).map_err(malformed)?)
}

/// Whether bytes that do not open are a damaged envelope, and not another tool's file. It is a
/// guess, and only picks a message.
pub(crate) fn seems_ours(bytes: &[u8]) -> bool {
    bytes.starts_with(OPENING)
        || OPENING.starts_with(bytes)
        || bytes.windows(8).any(|window| window == br#""blake3""#)
}
