//! Why a command failed, as `--json` prints it.

use std::cell::Cell;
use std::fmt::Display;

use serde::Serialize;

use crate::Error;

#[derive(Serialize)]
pub(super) struct Failure {
    kind: &'static str,
    pub(super) message: String,
    /// What to do about it.
    pub(super) next: Option<String>,
}

thread_local! {
    /// The last failure that went to standard error. A command may show one from inside a
    /// callback, far from its output, and then go on to its report.
    static SHOWN: Cell<Option<Failure>> = const { Cell::new(None) };
}

impl Failure {
    pub(super) fn new(kind: &'static str, message: &impl Display, next: Option<String>) -> Self {
        let message = message.to_string();
        Self {
            kind,
            message,
            next,
        }
    }

    pub(super) fn of(error: &Error, next: Option<String>) -> Self {
        let kind = match error {
            _ if error.is_outage() => "outage",
            Error::Busy { .. } => "busy",
            Error::Fenced { .. } => "fenced",
            Error::Mismatch { .. } => "mismatch",
            Error::Corrupt { .. } => "corrupt",
            Error::NotFound { .. } => "not_found",
            Error::Exists { .. } => "exists",
            Error::Foreign { .. } => "foreign",
            Error::NewerFormat { .. } => "newer_format",
            Error::Storage { .. } => "storage",
            Error::Invalid { .. } => "invalid",
            Error::Internal { .. } => "internal",
            _ => "failed",
        };
        Self::new(kind, error, next)
    }

    pub(super) fn note_shown(self) {
        SHOWN.set(Some(self));
    }

    pub(super) fn take_shown() -> Option<Self> {
        SHOWN.take()
    }
}
