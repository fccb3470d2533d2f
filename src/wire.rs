//! The only user of `bincode`. `docs/internals/format.md` spells the encoding out.
//!
//! `bincode` has no depth guard, so stored types are flat. It also allocates an owned string or
//! byte string at its claimed length before reading it, so stored types borrow those (`&str`,
//! `&[u8]`); sequences grow as their elements arrive. Decoding then takes memory in proportion
//! to the input, whatever its length fields say.

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The largest table: above the largest index and plan that the limits allow.
const TABLE_BYTES: usize = 32 << 30;

const CONFIG: Configuration<LittleEndian, Varint, Limit<TABLE_BYTES>> =
    bincode::config::standard().with_limit();

/// Appends the encoding of `table` to `out`.
pub(crate) fn encode(table: &impl Serialize, out: &mut Vec<u8>) -> Result<()> {
    match bincode::serde::encode_into_std_write(table, out, CONFIG) {
        Ok(len) if len <= TABLE_BYTES => Ok(()),
        Ok(len) => Err(Error::invalid(format!(
            "a table of {len} bytes is too large to store"
        ))),
        Err(error) => Err(Error::internal(format!("cannot encode a table: {error}"))),
    }
}

/// Decodes one table from the start of `bytes`, and returns it with the bytes that follow it.
/// The error says what is wrong, for a [`crate::Damage`].
pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), String> {
    match bincode::serde::borrow_decode_from_slice(bytes, CONFIG) {
        Ok((table, used)) => Ok((table, &bytes[used..])),
        Err(error) => Err(format!("has a malformed table ({error})")),
    }
}
