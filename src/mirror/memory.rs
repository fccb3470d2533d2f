//! A bucket in memory, whose calls a test can fail, hold up or deliver late.

// Only tests and fuzz targets are built with it, and they fail by panicking.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;

use super::bucket::{Bucket, Condition, Part, Tuning, Version};
use crate::Digest;
use crate::error::Outage;
use crate::sys::sync::lock;

pub(crate) type Keys = BTreeMap<String, Bytes>;
type Late = Box<dyn FnOnce(&mut State) + Send>;

#[derive(Clone, Default)]
pub(crate) struct Server(Arc<Mutex<State>>);

#[derive(Default)]
pub(crate) struct State {
    pub(crate) keys: Keys,
    /// The keys as they were after each change.
    pub(crate) history: Vec<Keys>,
    /// Every key that was written, in order.
    pub(crate) written: Vec<String>,
    pub(crate) parts: BTreeMap<(String, usize), Bytes>,
    pub(crate) ignores_conditions: bool,
    pub(crate) never_matches: bool,
    pub(crate) reserved_for: Option<Duration>,
    late: Vec<Late>,
}

impl State {
    fn write(&mut self, key: String, bytes: Bytes) -> Version {
        let version = version(&bytes);
        self.written.push(key.clone());
        self.keys.insert(key, bytes);
        self.history.push(self.keys.clone());
        version
    }
}

fn version(bytes: &Bytes) -> Version {
    Digest::of(bytes).to_string()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Get,
    Put,
    List,
    Delete,
}

/// What becomes of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Done,
    Refused,
    /// It fails in a way that waiting may mend.
    Unavailable,
    /// It takes effect, and reports a failure.
    AnswerLost,
    /// It takes effect twice, and reports the second time.
    Repeated,
    /// It reports a failure, and takes effect at [`Server::deliver_late`].
    Late,
    /// It waits until its fate is another.
    Blocked,
}

impl Server {
    pub(crate) fn holding(keys: Keys) -> Self {
        Self(Arc::new(Mutex::new(State {
            keys,
            ..State::default()
        })))
    }

    pub(crate) fn state(&self) -> std::sync::MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// A client whose calls meet the fate that `fate` gives them.
    pub(crate) fn client(
        &self,
        fate: impl FnMut(Verb, &str) -> Fate + Send + 'static,
    ) -> Arc<dyn Bucket> {
        Arc::new(Client {
            server: self.clone(),
            fate: Mutex::new(Box::new(fate)),
            hung_up: AtomicBool::new(false),
            in_last_calls: AtomicBool::new(false),
        })
    }

    /// Returns how many calls that was.
    pub(crate) fn deliver_late(&self) -> usize {
        let state = &mut *self.state();
        let late = std::mem::take(&mut state.late);
        late.into_iter().map(|call| call(state)).count()
    }
}

type Decide = Box<dyn FnMut(Verb, &str) -> Fate + Send>;

struct Client {
    server: Server,
    fate: Mutex<Decide>,
    hung_up: AtomicBool,
    in_last_calls: AtomicBool,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Client")
    }
}

impl Client {
    fn call<T>(
        &self,
        verb: Verb,
        key: &str,
        act: impl Fn(&mut State, &str) -> T + Send + 'static,
    ) -> io::Result<T> {
        let mut is_allowed = self.in_last_calls.load(Ordering::Relaxed);
        while std::mem::take(&mut is_allowed) || !self.hung_up.load(Ordering::Relaxed) {
            let fate = lock(&self.fate)(verb, key);
            if fate == Fate::Blocked {
                std::thread::sleep(Duration::from_millis(1));
                continue;
            }
            let (state, key) = (&mut *self.server.state(), key.to_owned());
            match fate {
                Fate::Done => return Ok(act(state, &key)),
                Fate::Repeated => return Ok((act(state, &key), act(state, &key)).1),
                Fate::AnswerLost => drop(act(state, &key)),
                Fate::Late => state
                    .late
                    .push(Box::new(move |state| drop(act(state, &key)))),
                Fate::Unavailable => return Err(Outage::error(io::ErrorKind::Other, "503")),
                Fate::Refused | Fate::Blocked => {}
            }
            return Err(io::Error::other("the server is away"));
        }
        Err(crate::error::interruption())
    }
}

impl Bucket for Client {
    fn get(&self, key: &str, _: usize) -> io::Result<Option<(Bytes, Version)>> {
        self.call(Verb::Get, key, |state, key| {
            state
                .keys
                .get(key)
                .map(|bytes| (bytes.clone(), version(bytes)))
        })
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Bytes> {
        self.call(Verb::Get, key, move |state, key| {
            let bytes = state.keys.get(key).cloned().unwrap_or_default();
            let [start, end] = [range.start, range.end].map(|at| bytes.len().min(at as usize));
            bytes.slice(start..end)
        })
    }

    fn put(&self, key: &str, bytes: Bytes, condition: Condition) -> io::Result<Option<Version>> {
        self.call(Verb::Put, key, move |state, key| {
            let other = |bytes| {
                if state.never_matches {
                    "other".into()
                } else {
                    version(bytes)
                }
            };
            let found = state.keys.get(key).map(other);
            let holds = condition == Condition::Always
                || condition == found.map_or(Condition::Absent, Condition::Unchanged);
            (holds || state.ignores_conditions).then(|| state.write(key.into(), bytes.clone()))
        })
    }

    fn list(&self, prefix: &str) -> io::Result<Vec<(String, u64)>> {
        self.call(Verb::List, prefix, |state, prefix| {
            let below = state.keys.iter().filter(|(key, _)| key.starts_with(prefix));
            below
                .map(|(key, bytes)| (key.clone(), bytes.len() as u64))
                .collect()
        })
    }

    fn delete(&self, keys: &[String]) -> io::Result<()> {
        let keys = keys.to_vec();
        self.call(Verb::Delete, "", move |state, _| {
            state.keys.retain(|key, _| !keys.contains(key));
            state.history.push(state.keys.clone());
        })
    }

    fn begin_parts(&self, key: &str) -> io::Result<String> {
        self.call(Verb::Put, key, |_, key| key.to_owned())
    }

    fn put_part(&self, key: &str, id: &str, part: Part, bytes: Bytes) -> io::Result<String> {
        let (id, part) = (id.to_owned(), part.number);
        self.call(Verb::Put, key, move |state, _| {
            state.parts.insert((id.clone(), part), bytes.clone());
            part.to_string()
        })
    }

    fn join_parts(&self, key: &str, id: &str, receipts: &[String]) -> io::Result<()> {
        let (id, receipts) = (id.to_owned(), receipts.to_vec());
        self.call(Verb::Put, key, move |state, key| {
            let part =
                |receipt: &String| state.parts.remove(&(id.clone(), receipt.parse().unwrap()));
            if let Some(parts) = receipts.iter().map(part).collect::<Option<Vec<_>>>() {
                state.write(key.into(), parts.concat().into());
            }
        })
    }

    fn drop_parts(&self, _: &str, id: &str) {
        self.server.state().parts.retain(|(of, _), _| of != id);
    }

    fn allow_last_calls(&self) {
        self.in_last_calls.store(true, Ordering::Relaxed);
    }

    fn tuning(&self) -> Tuning {
        let reserved_for = self.server.state().reserved_for;
        Tuning {
            piece_bytes: 100 << 10,
            first_pause: Duration::from_millis(1),
            longest_pause: Duration::from_millis(20),
            reserved_for: reserved_for.unwrap_or(Tuning::DEFAULT.reserved_for),
        }
    }

    fn hang_up(&self) {
        self.hung_up.store(true, Ordering::Relaxed);
    }
}
