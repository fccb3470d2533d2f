//! The option that says how alike two topologies must be.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::{Error, Result};

/// How alike the stored devices and this run's must be. It parses from and displays as `strict`,
/// `same-model` or `any`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceCheck {
    /// The pools must be unchanged, with the same physical GPU at each index.
    #[default]
    Strict,
    /// As `Strict`, but UUIDs and serial numbers may differ. Results may then not be bit-exact.
    SameModel,
    /// Any devices will do, and the state is [moved](crate::Config::device_map) to them. Results
    /// may then not be bit-exact.
    Any,
}

impl FromStr for DeviceCheck {
    type Err = Error;

    /// Ignores case, white space, `-` and `_`.
    fn from_str(text: &str) -> Result<Self> {
        let letters = text.replace(|c: char| c.is_whitespace() || c == '-' || c == '_', "");
        match letters.to_ascii_lowercase().as_str() {
            "strict" => Ok(Self::Strict),
            "samemodel" => Ok(Self::SameModel),
            "any" => Ok(Self::Any),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a device check; use `strict`, `same-model` or `any`"
            ))),
        }
    }
}

impl Display for DeviceCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Strict => "strict",
            Self::SameModel => "same-model",
            Self::Any => "any",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loose_spellings_parse() {
        for text in ["same-model", " Same_Model\n", "same model", "SameModel"] {
            assert_eq!(
                text.parse::<DeviceCheck>().unwrap().to_string(),
                "same-model"
            );
        }
        assert_eq!(
            "STRICT".parse::<DeviceCheck>().unwrap().to_string(),
            "strict"
        );
    }

    #[test]
    fn an_unknown_check_lists_the_known_ones() {
        assert_eq!(
            "off".parse::<DeviceCheck>().unwrap_err().to_string(),
            "\"off\" is not a device check; use `strict`, `same-model` or `any`"
        );
    }
}
