//! A valid root with one file replaced, and all the digests above that file made to fit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::{Value as Json, json};

use super::subject::{DONE, ROOT, STEPS, run_to, start};
use crate::operate::{ForkOptions, ForkPoint, fork_to};
use crate::store::{Magic, ObjectRef, Root, object_name};
use crate::sys::sim::{Locks, Machine};
use crate::{Digest, wire};

/// An object that the valid root holds, for a continuation to name as a part.
pub(super) const PART: &[u8] = b"the part";

#[derive(Clone)]
pub(super) struct Forged(BTreeMap<PathBuf, Vec<u8>>);

fn path(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}

/// The `CURRENT`, or the mirror's `HEAD`, that has this body.
pub(super) fn seal(body: &[u8]) -> Vec<u8> {
    let end = format!(r#","blake3":"{}"}}"#, Digest::of(body));
    [br#"{"stepkeep":"#, body, end.as_bytes()].concat()
}

/// A real part is too large to fuzz with, and the reader takes one of any size.
pub(super) fn continuation_with_part() -> Vec<u8> {
    let mut object = Magic::CONTINUATION.header();
    wire::encode(&vec![ObjectRef::of(PART)], &mut object).unwrap();
    // One node: a byte string that is part 0.
    object.extend([1, 6, 1, 0]);
    object
}

impl Forged {
    pub(super) fn valid() -> Self {
        static VALID: LazyLock<Forged> = LazyLock::new(|| {
            let machine = Machine::new(Locks::Local);
            run_to(start(&machine, None).unwrap(), DONE);
            let mut root = Forged(machine.stored(ROOT));
            root.add(PART);
            root
        });
        VALID.clone()
    }

    pub(super) fn current(&self) -> &[u8] {
        &self.0[&path("CURRENT")]
    }

    pub(super) fn current_body(&self) -> Vec<u8> {
        self.listing().to_string().into()
    }

    pub(super) fn manifest(&self) -> &[u8] {
        self.object(&self.listing()["generations"][0]["manifest"])
    }

    /// The objects that a field of the newest manifest names.
    pub(super) fn named(&self, field: &str) -> Vec<Vec<u8>> {
        let manifest: Json = serde_json::from_slice(self.manifest()).unwrap();
        let all = match &manifest[field] {
            Json::Array(all) => all,
            one => std::slice::from_ref(one),
        };
        all.iter().map(|named| self.object(named).into()).collect()
    }

    pub(super) fn with_current(mut self, file: Vec<u8>) -> Self {
        self.0.insert(path("CURRENT"), file);
        self
    }

    pub(super) fn with_lease(mut self, file: &[u8]) -> Self {
        for (folder, name) in [("work", "LEASE"), ("scratch", "OWNER")] {
            let name = format!("{folder}/sk-{:032}/{name}", 0);
            self.0.insert(path(&name), file.into());
        }
        self
    }

    pub(super) fn with_manifest(mut self, manifest: &[u8]) -> Self {
        let mut listing = self.listing();
        listing["generations"][0]["manifest"] = self.add(manifest);
        self.with_current(seal(listing.to_string().as_bytes()))
    }

    /// Makes a field of the newest manifest name `object`: last, if the field is a list.
    pub(super) fn naming(mut self, field: &str, object: &[u8]) -> Self {
        let mut manifest: Json = serde_json::from_slice(self.manifest()).unwrap();
        match &mut manifest[field] {
            Json::Array(all) => all.push(self.add(object)),
            one => *one = self.add(object),
        }
        // The magic has to come first.
        let magic = manifest.as_object_mut().unwrap().remove("magic").unwrap();
        let text = format!(r#"{{"magic":{magic},{}"#, &manifest.to_string()[1..]);
        self.with_manifest(text.as_bytes())
    }

    /// Whether the newest generation was resumed. A refusal must change nothing, and a root that
    /// resumes must take the remaining commits and open again with its state.
    pub(super) fn resumes(self) -> bool {
        self.attempt(None)
    }

    /// Whether the root resumes for a job whose identity differs, if `allowed` may differ.
    pub(super) fn resumes_with_a_change(self, allowed: &str) -> bool {
        self.attempt(Some(allowed))
    }

    /// Whether the root can be forked at its newest cursor. No fork, at any cursor, may change it.
    pub(super) fn forks(self) -> bool {
        let machine = self.machine();
        let root = |path: &str| Root::new(path.as_ref(), machine.process().env()).unwrap();
        let fork = |at: usize| {
            let (point, options) = (ForkPoint::Cursor(at), ForkOptions::default().replay(true));
            fork_to(&root(ROOT), &root(&format!("/{at}")), &point, &options).is_ok()
        };
        let made: Vec<_> = (0..=STEPS).map(fork).collect();
        assert!(machine.stored(ROOT) == self.0);
        made[DONE]
    }

    fn machine(&self) -> Machine {
        let machine = Machine::new(Locks::Unsupported);
        for (path, bytes) in &self.0 {
            machine.put_file(path, bytes);
        }
        machine
    }

    fn attempt(self, allowed: Option<&str>) -> bool {
        let machine = self.machine();
        let before = machine.stored(ROOT);
        match start(&machine, allowed) {
            Err(error) => {
                assert!(
                    machine.stored(ROOT) == before,
                    "changed, and refused: {error}"
                );
                false
            }
            Ok(started) => {
                let cursor = started.1.cursor();
                let state = run_to(started, STEPS);
                let again = start(&machine, allowed).unwrap();
                assert_eq!(again.1.cursor(), STEPS);
                assert_eq!(run_to(again, STEPS), state);
                cursor == DONE
            }
        }
    }

    fn listing(&self) -> Json {
        serde_json::from_slice::<Json>(self.current()).unwrap()["stepkeep"].take()
    }

    fn object(&self, named: &Json) -> &[u8] {
        let digest = named["digest"].as_str().unwrap().parse().unwrap();
        &self.0[&path(&object_name(digest))]
    }

    fn add(&mut self, bytes: &[u8]) -> Json {
        let object = ObjectRef::of(bytes);
        (self.0).insert(path(&object_name(object.digest)), bytes.into());
        json!(object)
    }
}
