//! Helpers that the unit tests of several modules, and the fuzz targets, share.

// Only tests and fuzz targets are built with it, and they fail by panicking.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Level, Metadata, Subscriber};

use crate::store::parsers::{CURRENT, OBJECTS};
use crate::sys::sim::Machine;
use crate::sys::sync::lock;

impl Machine {
    /// A root's objects and `CURRENT`: what a refusal must leave alone.
    pub(crate) fn stored(&self, root: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
        let files = [OBJECTS, CURRENT].map(|name| self.files(root.as_ref().join(name)));
        files.into_iter().flatten().collect()
    }
}

/// Bytes that differ for each seed.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new()
        .update(&seed.to_le_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    bytes
}

/// Memory that its owner changes behind a `Bytes`, as a Python thread can.
#[derive(Clone)]
pub(crate) struct SharedMemory(Arc<[AtomicU8]>);

impl SharedMemory {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(AtomicU8::new).collect())
    }

    /// Replaces the first bytes.
    pub(crate) fn overwrite(&self, bytes: &[u8]) {
        for (cell, byte) in self.0.iter().zip(bytes) {
            cell.store(*byte, Ordering::SeqCst);
        }
    }
}

impl AsRef<[u8]> for SharedMemory {
    #[allow(unsafe_code)]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: atomics are plain bytes, and the simulation runs one thread at a time.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }
}

/// One event, as a subscriber sees it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Logged {
    pub(crate) warning: bool,
    pub(crate) name: String,
    pub(crate) cursor: u64,
    pub(crate) message: String,
    pub(crate) detail: serde_json::Value,
}

/// Runs `work`, and returns what it logged.
pub(crate) fn logged<T>(work: impl FnOnce() -> T) -> (T, Vec<Logged>) {
    // With a single subscriber, `tracing` lets whichever thread reaches an event first decide
    // for good that no one listens. A second one makes it ask each time.
    let _second = tracing::Dispatch::new(Collector::default());
    let collector = Collector::default();
    let result = tracing::subscriber::with_default(collector.clone(), work);
    let events = lock(&collector.0).clone();
    (result, events)
}

/// Runs `work`, and returns the messages of its warnings.
pub(crate) fn warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let (result, events) = logged(work);
    (
        result,
        events
            .into_iter()
            .filter(|e| e.warning)
            .map(|e| e.message)
            .collect(),
    )
}

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Logged>>>);

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "stepkeep"
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let warning = *event.metadata().level() == Level::WARN;
        let mut logged = Logged {
            warning,
            ..Logged::default()
        };
        event.record(&mut logged);
        lock(&self.0).push(logged);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

impl Visit for Logged {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        let text = format!("{value:?}");
        match field.name() {
            "event" => self.name = text.trim_matches('"').into(),
            "cursor" => self.cursor = text.parse().unwrap(),
            "detail" => self.detail = serde_json::from_str(&text).unwrap(),
            _ => self.message = text,
        }
    }
}

/// Asserts that a message holds each of the parts.
#[track_caller]
pub(crate) fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// A folder that stands in for `/`, with these files.
pub(crate) fn system_of(files: &[(&str, &str)]) -> tempfile::TempDir {
    let system = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = system.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    system
}
