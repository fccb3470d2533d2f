//! The mirror, over a bucket in memory.

mod claims;
mod copies;
#[cfg(feature = "mirror")]
mod folders;
mod formats;
mod outages;
mod resuming;
mod uploading;
mod writers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::*;
pub(super) use crate::mirror::memory::{Fate, Keys, Server, Verb};
use crate::mirror::{Mirror, Store};
use crate::store::{History, Root};

pub(super) const URL: &str = "s3://bucket/run";
const HEAD: &str = "run/HEAD";

pub(super) fn mirrored_with(
    server: &Server,
    fate: impl FnMut(Verb, &str) -> Fate + Send + 'static,
) -> Config {
    let mut config = config().mirror(URL);
    let bucket = server.client(fate);
    config.connector.0 = Arc::new(move |address, _| Ok(Store::new(address, bucket.clone())));
    config
}

pub(super) fn mirrored(server: &Server) -> Config {
    mirrored_with(server, |_, _| Fate::Done)
}

/// Settings whose calls that `picks` is true of meet `fate` while the switch is on.
fn switched(server: &Server, fate: Fate, picks: fn(Verb, &str) -> bool) -> (Config, Switch) {
    let switch = Switch::default();
    let Switch { on, hit } = switch.clone();
    let decide = move |verb, key: &str| match on.load(Ordering::SeqCst) && picks(verb, key) {
        true => {
            hit.store(true, Ordering::SeqCst);
            fate
        }
        false => Fate::Done,
    };
    (mirrored_with(server, decide), switch)
}

#[derive(Clone, Default)]
struct Switch {
    on: Arc<AtomicBool>,
    hit: Arc<AtomicBool>,
}

impl Switch {
    fn set(&self, on: bool) {
        self.on.store(on, Ordering::SeqCst);
    }

    fn wait_for_a_call(&self) {
        until(|| self.hit.load(Ordering::SeqCst));
    }
}

#[track_caller]
pub(super) fn until(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed().as_secs() < 60, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Attempt {
    /// Does steps, and waits after each until the mirror has it.
    fn mirrored_steps(mut self, count: usize) -> Self {
        for _ in 0..count {
            self.step().unwrap();
            until(|| self.handle.stats().mirrored() == self.run.cursor());
        }
        self
    }
}

/// A machine and a server that both hold `cursor` of `steps` steps.
fn both_at(cursor: usize, steps: usize) -> (Machine, Server) {
    let (machine, server) = (machine(), Server::default());
    drop(Attempt::start(&machine.process(), mirrored(&server), steps).mirrored_steps(cursor));
    (machine, server)
}

fn refusal(machine: &Machine, config: Config, toy: &mut Toy, steps: usize) -> Error {
    looper(&machine.process(), config, steps)
        .and_then(|l| l.start(toy))
        .unwrap_err()
}

pub(super) fn store_of(server: &Server) -> Store {
    Store::new(URL.parse().unwrap(), server.client(|_, _| Fate::Done))
}

pub(super) fn root_on(machine: &Machine) -> Root {
    Root::new(ROOT.as_ref(), machine.process().env()).unwrap()
}

fn journal(machine: &Machine) -> String {
    String::from_utf8(machine.read(format!("{ROOT}/journal.jsonl")).unwrap()).unwrap()
}

fn cursors_on(machine: &Machine) -> Vec<u64> {
    History::open(root_on(machine)).unwrap().cursors()
}

/// Asserts that all the mirror lists is whole and right, and returns those cursors, oldest first.
#[track_caller]
fn held_by(server: &Server) -> Vec<u64> {
    let mirror = Mirror::open(store_of(server)).unwrap();
    let listed: Vec<_> = mirror
        .generations()
        .iter()
        .rev()
        .map(|g| g.listed.cursor)
        .collect();
    if let Some(&cursor) = listed.last() {
        let elsewhere = machine();
        operate::pull::pull_from(&root_on(&elsewhere), &store_of(server), Default::default())
            .unwrap()
            .unwrap();
        assert_eq!(cursors_on(&elsewhere), listed);
        assert_durable(&elsewhere, cursor as usize);
    }
    listed
}

/// The keys of objects and tables.
fn object_keys(server: &Server) -> Vec<String> {
    let keys = server.state().keys.clone().into_keys();
    keys.filter(|key| key.matches('/').count() == 2).collect()
}

fn key_of(server: &Server, digest: Digest) -> String {
    object_keys(server)
        .into_iter()
        .find(|key| key.ends_with(&digest.to_string()))
        .unwrap()
}

/// Asserts that the mirror has a key for each object of this root, its table, and no other.
#[track_caller]
fn assert_no_leftovers(server: &Server) {
    let elsewhere = machine();
    operate::pull::pull_from(&root_on(&elsewhere), &store_of(server), Default::default()).unwrap();
    let objects = elsewhere.names(Path::new(ROOT).join("objects")).unwrap();
    assert_eq!(
        object_keys(server).len(),
        objects.len() + 1,
        "{:#?}",
        object_keys(server)
    );
}

/// The digest of the large tensor in the newest state.
fn hidden_digest(machine: &Machine) -> Digest {
    let state: State = state::from_value(snapshot(machine).into_state()).unwrap();
    Digest::of(state.hidden.bytes())
}

fn rewind(machine: &Machine, to: u64) {
    let leased = store::LeasedRoot::open(ROOT.as_ref(), machine.process().env()).unwrap();
    let head = store::NewHead::by_rewind(&leased, to).unwrap();
    head.publish(&leased).unwrap();
}
