//! Tells crash states apart by what recovery depends on, and by nothing else.
//!
//! Two disks are the same state if they have the same `CURRENT`, the same objects, each whole or
//! not, and leases in the same condition. Tokens, the journal's lines, temporary files and the way that a
//! file is torn are left out: each would make nearly every cut look new.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::in_root;
use crate::Digest;
use crate::store::Current;
use crate::store::parsers::Record;
use crate::sys::sim::Machine;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Signature {
    /// Of `CURRENT` and the objects.
    pub(super) stored: u64,
    leases: u64,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Makes signatures, and reads the bytes that many machines share only once.
#[derive(Default)]
pub(super) struct Signer {
    /// By address. The weak handle keeps that address from being used again.
    objects: HashMap<usize, (Weak<Vec<u8>>, Marked)>,
}

/// An object's name, and what stands for it in a signature.
type Marked = (Digest, u64);

impl Signer {
    pub(super) fn sign(&mut self, machine: &Machine) -> Signature {
        Signature {
            stored: self.stored(machine),
            leases: leases(machine),
        }
    }

    fn stored(&mut self, machine: &Machine) -> u64 {
        let files = machine.contents(&in_root("objects"));
        let marked = |(name, bytes): &(OsString, Arc<Vec<u8>>)| {
            let known = self.objects.entry(Arc::as_ptr(bytes).addr());
            // Empty files share their bytes, whatever their names.
            match bytes.is_empty() {
                true => mark(name, bytes),
                false => {
                    known
                        .or_insert_with(|| (Arc::downgrade(bytes), mark(name, bytes)))
                        .1
                }
            }
        };
        let mut objects: Vec<_> = files.iter().flatten().map(marked).collect();
        objects.sort_unstable_by_key(|(_, mark)| *mark);

        let mark_of = |digest| objects.iter().find(|o| o.0 == digest).map(|o| o.1);
        let current = machine.read(in_root("CURRENT")).map(|bytes| {
            let listed = Current::decode(&bytes).ok()?.generations.into_iter();
            Some(Vec::from_iter(
                listed.map(|l| (l.cursor, mark_of(l.manifest.digest))),
            ))
        });
        // Without a `CURRENT`, a journal is what tells a damaged root from a new one.
        let stray_journal = current.is_none() && machine.read(in_root("journal.jsonl")).is_some();
        let marks: Vec<_> = objects.iter().map(|(_, mark)| mark).collect();
        hash((current, stray_journal, files.is_some(), marks))
    }
}

fn mark(name: &OsStr, bytes: &[u8]) -> Marked {
    let digest = name.to_str().unwrap().parse().unwrap();
    let whole = Digest::of(bytes) == digest;
    match around_token(bytes).filter(|_| whole) {
        Some(manifest) => (digest, hash(manifest)),
        None => (digest, hash((digest, whole))),
    }
}

/// A manifest without the token of its writer. The simulated wall clock stands still.
fn around_token(object: &[u8]) -> Option<(&str, &str)> {
    let text = str::from_utf8(object.strip_prefix(br#"{"magic""#)?).ok()?;
    let (before, token_and_rest) = text.split_once(r#""attempt":""#)?;
    Some((before, token_and_rest.split_once('"')?.1))
}

fn leases(machine: &Machine) -> u64 {
    let work = in_root("work");
    let condition = |token: String| {
        let [lease, released] = ["LEASE", "RELEASED"].map(|name| work.join(&token).join(name));
        let lease = machine.read(lease).map(|l| Record::decode(&l).is_some());
        (lease, lease.is_none() && machine.read(released).is_some())
    };
    let tokens = machine.names(&work).into_iter().flatten();
    let mut conditions: Vec<_> = tokens.map(condition).collect();
    conditions.sort_unstable();
    hash(conditions)
}

#[test]
fn tokens_and_the_journal_make_no_new_state_and_an_object_does() {
    let script = Arc::new(super::script::Script::new(1));
    let [one, other] = [1, 3].map(|opens| {
        let trial = super::trial::Trial::fresh(&script);
        for _ in 0..opens {
            trial.start(&trial.machine.process()).unwrap();
        }
        let mut attempt = trial.start(&trial.machine.process()).unwrap();
        attempt.run_to(3).unwrap();
        trial.machine
    });
    let mut signer = Signer::default();
    assert_ne!(one.stored(super::ROOT), other.stored(super::ROOT));
    assert_eq!(signer.sign(&one), signer.sign(&other));
    other.put_file(in_root("objects").join(Digest::of(b"x").to_string()), b"x");
    assert_ne!(signer.sign(&one), signer.sign(&other));
}
