//! What must not change between attempts.

pub(super) mod compatibility;
pub(crate) mod differences;
pub(super) mod fingerprint;
pub(crate) mod job;
pub(crate) mod provenance;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::state::{self, Key, Map, Value};
use crate::{Error, Result, limits};

/// All that must be the same for a resume to be valid: settings, [fingerprints](crate::fingerprint)
/// of the inputs, versions.
///
/// It is a JSON-like map in canonical form, so the order of keys never matters. The order in a
/// list does: give a set as a `BTreeSet`.
///
/// ```
/// let identity = stepkeep::Identity::new()
///     .with("quantization.bits", &4)?
///     .with("calibration", &stepkeep::Digest::of(b"some tokens"))?;
/// assert_eq!(identity.get("quantization.bits"), Some(&4.into()));
/// # Ok::<(), stepkeep::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Identity(Value);

impl Identity {
    /// An empty identity.
    pub fn new() -> Self {
        Self(Value::Map(Map::new()))
    }

    /// The identity that is this struct or map.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is no struct or map, or holds a tensor or bytes.
    pub fn of<T: Serialize + ?Sized>(settings: &T) -> Result<Self> {
        Self::from_value(state::to_value_named("identity", settings)?)
    }

    /// Adds a value at a dotted path that is not set yet.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the path is malformed or set already, or the value holds a tensor or
    /// bytes.
    pub fn with<T: Serialize + ?Sized>(mut self, path: &str, value: &T) -> Result<Self> {
        let segments: Vec<_> = path.split('.').collect();
        if segments.contains(&"") || segments.len() > limits::NESTING {
            return Err(Error::invalid(format!(
                "{path:?} is not a path like `quantization.bits`"
            )));
        }
        let value = canonical(state::to_value_named(path, value)?, path)?;
        self.0 = insert(Some(self.0), &segments, value)
            .ok_or_else(|| Error::invalid(format!("the identity already has a value at {path}")))?;
        Ok(self)
    }

    /// The value at a dotted path.
    pub fn get(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(&self.0, |value, key| match value {
            Value::Map(map) => map.get(key),
            _ => None,
        })
    }

    /// The whole identity, as a map with sorted keys.
    pub fn as_value(&self) -> &Value {
        &self.0
    }

    pub(crate) fn from_value(value: Value) -> Result<Self> {
        match canonical(value, "identity")? {
            map @ Value::Map(_) => Ok(Self(map)),
            _ => Err(Error::invalid("an identity must be a struct or a map")),
        }
    }
}

impl Default for Identity {
    fn default() -> Self {
        Self::new()
    }
}

/// Returns `tree` with `value` at `path`, or `None` if something is in the way.
fn insert(tree: Option<Value>, path: &[&str], value: Value) -> Option<Value> {
    let Some((&key, below)) = path.split_first() else {
        return tree.is_none().then_some(value);
    };
    let mut entries: BTreeMap<_, _> = match tree {
        None => BTreeMap::new(),
        Some(Value::Map(map)) => map.into_iter().map(|(k, v)| (key_text(&k), v)).collect(),
        Some(_) => return None,
    };
    let child = insert(entries.remove(key), below, value)?;
    entries.insert(key.to_owned(), child);
    Some(sorted_map(entries))
}

/// Reduces a value to null, bools, numbers, strings, lists, and maps with sorted string keys.
fn canonical(value: Value, path: &str) -> Result<Value> {
    Ok(match value {
        Value::List(items) | Value::Tuple(items) => {
            let item = |(i, item)| canonical(item, &format!("{path}.{i}"));
            Value::List(
                items
                    .into_iter()
                    .enumerate()
                    .map(item)
                    .collect::<Result<_>>()?,
            )
        }
        Value::Map(map) => {
            let mut entries = BTreeMap::new();
            for (key, value) in map {
                let key = key_text(&key);
                let path = format!("{path}.{key}");
                if entries.insert(key, canonical(value, &path)?).is_some() {
                    return Err(Error::invalid(format!(
                        "two keys both read as {path}, since an identity's keys are compared as \
                         text; rename one"
                    )));
                }
            }
            sorted_map(entries)
        }
        Value::Device(device) => Value::Str(device.to_string()),
        Value::Record(record) => canonical(record.into_value(), path)?,
        Value::Tensor(_) | Value::Bytes(_) => {
            return Err(Error::invalid(format!(
                "{path} is a tensor or bytes; put its fingerprint in the identity instead"
            )));
        }
        plain => plain,
    })
}

fn sorted_map(entries: BTreeMap<String, Value>) -> Value {
    Value::Map(
        entries
            .into_iter()
            .map(|(key, value)| (Key::Str(key), value))
            .collect(),
    )
}

pub(super) fn key_text(key: &Key) -> String {
    match key {
        Key::Str(text) => text.clone(),
        other => other.to_string(),
    }
}
