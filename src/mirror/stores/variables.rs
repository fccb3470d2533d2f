//! The environment, from which each cloud's client takes its settings.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

use super::failure::Secrets;

/// Lets a client ask the cloud's metadata address for the machine's own credentials.
const OPT_IN: &str = "STEPKEEP_CLOUD_METADATA";

/// A variable that is empty counts as not set. No error shows a value.
pub(super) struct Variables(BTreeMap<String, String>);

impl Variables {
    pub(super) fn new(variables: impl Iterator<Item = (OsString, OsString)>) -> Self {
        // A value that was read from a file often ends in a line break.
        let text = |text: OsString| text.to_string_lossy().trim().to_owned();
        let pairs = variables.map(|(name, value)| (text(name), text(value)));
        Self(pairs.filter(|(_, value)| !value.is_empty()).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        let value = self.get(name).unwrap_or_default();
        ["1", "true", "yes"].contains(&&*value.to_lowercase())
    }

    pub(super) fn allows_metadata(&self) -> bool {
        self.is_on(OPT_IN)
    }

    pub(super) fn in_home(&self, path: &str) -> Option<PathBuf> {
        self.get("HOME").map(|home| PathBuf::from(home).join(path))
    }

    /// Those with this prefix that `object_store` knows, each with its key and its value.
    pub(super) fn known<K: FromStr>(&self, prefix: &str) -> Vec<(&str, K, &str)> {
        let ours = self.0.iter().filter(|(name, _)| name.starts_with(prefix));
        ours.filter_map(|(name, value)| {
            Some((&**name, name.to_lowercase().parse().ok()?, &**value))
        })
        .collect()
    }
}

pub(super) fn no_credentials(advice: &str) -> String {
    format!(
        "there are no credentials; {advice}, or set {OPT_IN}=1 to ask the cloud for this machine's own"
    )
}

pub(super) fn secrets(values: impl IntoIterator<Item = Option<String>>) -> Secrets {
    // Cutting a shorter one out would only garble the message.
    Secrets(Vec::from_iter(
        values
            .into_iter()
            .flatten()
            .filter(|value| value.len() >= 6),
    ))
}

/// Refuses a value on which the client would panic, since it goes into a header.
pub(super) fn check_printable(name: &str, value: &str) -> Result<(), String> {
    match value.chars().all(|c| c.is_ascii_graphic()) {
        true => Ok(()),
        false => Err(format!(
            "{name} has a space, or a character that is not printable ASCII"
        )),
    }
}

pub(super) fn check_endpoint(name: &str, value: &str) -> Result<(), String> {
    let is_server = |url: reqwest::Url| {
        let is_bare =
            url.username().is_empty() && url.password().is_none() && url.query().is_none();
        is_bare && matches!(url.scheme(), "http" | "https")
    };
    match check_printable(name, value).is_ok() && value.parse().is_ok_and(is_server) {
        true => Ok(()),
        false => Err(format!(
            "{name} must be like https://host:port, with no credentials in it"
        )),
    }
}

pub(super) fn is_plain_http(endpoint: &str) -> bool {
    endpoint.to_lowercase().starts_with("http:")
}

#[cfg(test)]
mod tests {
    use super::Variables;

    impl Variables {
        /// From `NAME=value,NAME=value`.
        pub(in crate::mirror::stores) fn of(text: &str) -> Self {
            let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
            Self::new(pairs.map(|(name, value)| (name.into(), value.into())))
        }
    }
}
