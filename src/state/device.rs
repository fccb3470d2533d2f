//! The tag that says where a tensor lives.

use std::borrow::Cow;
use std::fmt::{self, Debug, Display};
use std::str::FromStr;

use crate::{Error, Result};

const KIND_BYTES: usize = 64;

/// The name of a device, such as `cpu`, `cuda:0` or `mps`: a kind and an optional index.
///
/// It is only a tag; making one touches no hardware. Through [`to_value`](super::to_value) it
/// becomes a [`Value::Device`](super::Value::Device), and in other serde formats a string.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    kind: Cow<'static, str>,
    index: Option<u32>,
}

impl Device {
    /// `cpu`.
    pub const fn cpu() -> Self {
        Self {
            kind: Cow::Borrowed("cpu"),
            index: None,
        }
    }

    /// `cuda:index`, counted as CUDA counts the GPUs that this process can see.
    pub const fn cuda(index: u32) -> Self {
        Self {
            kind: Cow::Borrowed("cuda"),
            index: Some(index),
        }
    }

    /// The part before the colon.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The number after the colon.
    pub fn index(&self) -> Option<u32> {
        self.index
    }

    pub(crate) fn with_index(&self, index: u32) -> Self {
        Self {
            kind: self.kind.clone(),
            index: Some(index),
        }
    }

    fn parse(tag: &str) -> Option<Self> {
        let (kind, index) = match tag.split_once(':') {
            // One spelling for each device: not `+1` or `01`.
            Some((kind, digits)) => {
                let index = digits.parse::<u32>().ok();
                (kind, Some(index.filter(|n| n.to_string() == digits)?))
            }
            None => (tag, None),
        };
        let allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_';
        let valid = kind.len() <= KIND_BYTES
            && kind.starts_with(|c: char| c.is_ascii_lowercase())
            && kind.bytes().all(allowed);
        valid.then(|| Self {
            kind: Cow::Owned(kind.to_owned()),
            index,
        })
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::cpu()
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(tag: &str) -> Result<Self> {
        Self::parse(tag).ok_or_else(|| {
            let start: String = tag.chars().take(2 * KIND_BYTES).collect();
            Error::invalid(format!(
                "{start:?} is not a device; write a kind in lower case and an optional index, \
                 such as `cpu` or `cuda:0`"
            ))
        })
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => f.pad(&format!("{}:{index}", self.kind)),
            None => f.pad(&self.kind),
        }
    }
}

impl Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_parse_and_print_alike() {
        for tag in ["cpu", "cpu:0", "cuda", "mps", "my_npu2:4294967295"] {
            assert_eq!(tag.parse::<Device>().unwrap().to_string(), tag);
        }
        assert_eq!("cuda:3".parse::<Device>().unwrap(), Device::cuda(3));
    }

    #[test]
    fn malformed_tags_are_refused() {
        let long = "a".repeat(KIND_BYTES + 1);
        let kinds = ["", ":0", "0", "CUDA", "a b", &long];
        let indexes = ["a:", "a:-1", "a:+1", "a:01", "a:0:1", "a:4294967296"];
        for tag in kinds.into_iter().chain(indexes) {
            assert!(tag.parse::<Device>().is_err(), "{tag}");
        }
    }
}
