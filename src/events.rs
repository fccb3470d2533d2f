//! What a run reports, through `tracing` under the target `stepkeep`.
//!
//! An event has the fields `event` (its name), `cursor` and `detail` (a JSON object), and a
//! message. No event carries the contents of a state or an artifact.

use std::fmt::Display;

use serde::Serialize;
use serde_json::{Map, Value};

pub(crate) const ATTEMPT_ENDED: &str = "attempt_ended";

/// Why an attempt ended badly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// An error or an exception, whose text is known.
    Error,
    /// A bad exit code, and nothing more is known.
    Exit,
    Signal,
    OutOfMemory,
    Stall,
}

pub(crate) struct Event {
    pub(crate) name: &'static str,
    pub(crate) cursor: u64,
    pub(crate) message: String,
    pub(crate) fields: Map<String, Value>,
    warning: bool,
}

impl Event {
    pub(crate) fn new(name: &'static str, cursor: u64, message: impl Into<String>) -> Self {
        Self {
            name,
            cursor,
            message: message.into(),
            fields: Map::new(),
            warning: false,
        }
    }

    /// An event for an error that also reaches the caller. It is no warning, so that a program
    /// which shows warnings does not show the error twice.
    pub(crate) fn failure(name: &'static str, cursor: u64, reason: &impl Display) -> Self {
        let reason = reason.to_string();
        Self::new(name, cursor, &reason).with("reason", reason)
    }

    /// The event for an attempt that ended badly.
    pub(crate) fn attempt_ended(cursor: u64, cause: Cause, message: impl Into<String>) -> Self {
        Self::new(ATTEMPT_ENDED, cursor, message).with("cause", cause)
    }

    pub(crate) fn with(mut self, key: &str, value: impl Serialize) -> Self {
        let value = serde_json::to_value(value).unwrap_or(Value::Null);
        self.fields.insert(key.to_owned(), value);
        self
    }

    /// Marks an event that a person should see although the run goes on.
    pub(crate) fn warn_if(mut self, warning: bool) -> Self {
        self.warning = warning;
        self
    }

    pub(crate) fn trace(&self) {
        let Self {
            name: event,
            cursor,
            message,
            ..
        } = self;
        let detail = || Value::Object(self.fields.clone());
        if self.warning {
            tracing::warn!(target: "stepkeep", event, cursor, detail = %detail(), "{message}");
        } else {
            tracing::info!(target: "stepkeep", event, cursor, detail = %detail(), "{message}");
        }
    }
}

/// Reports something that went wrong without failing the call.
pub(crate) fn warn(message: &str) {
    tracing::warn!(target: "stepkeep", "{message}");
}

/// The start of a text that may have any length, such as an exception's.
pub(crate) fn shortened(text: &str) -> String {
    const CHARS: usize = 2000;
    match text.char_indices().nth(CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// The first few items, on one line.
pub(crate) fn list(items: &[impl Display]) -> String {
    const SHOWN: usize = 5;
    let mut shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more", items.len() - SHOWN));
    }
    shown.join("; ")
}
