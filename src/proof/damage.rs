//! Damages each file of a root in each way, and checks what a resume makes of it.

use std::path::Path;
use std::sync::Arc;

use super::audit::{audit, history};
use super::script::{STEPS, Script};
use super::trial::Trial;
use super::{ROOT, report};
use crate::Error;
use crate::store::object_name;
use crate::sys::sim::{Loss, Machine, Op, largest_allocation};
use crate::sys::sync::lock;
use crate::test_support::{assert_says, logged};

/// The journal's own limit, which is the largest file that is read whole.
const ALLOCATION_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Copy)]
enum Harm {
    Flip(usize),
    CutTo(usize),
    GrowBy(usize),
    Delete,
}

impl Harm {
    /// `stride` says how many bytes apart the flips lie.
    fn all(len: usize, stride: usize) -> Vec<Self> {
        let flips = (0..len).step_by(stride.max(len / 16 * usize::from(len > 1024)));
        let cuts = [0, 1, 7, 12, len / 2, len.saturating_sub(2)];
        let cuts = cuts.into_iter().filter(|cut| *cut < len).map(Self::CutTo);
        let others = [
            Self::GrowBy(1),
            Self::GrowBy(2 * ALLOCATION_BYTES),
            Self::Delete,
        ];
        flips.map(Self::Flip).chain(cuts).chain(others).collect()
    }

    fn apply(self, machine: &Machine, path: &Path) {
        let mut bytes = machine.read(path).unwrap();
        match self {
            Self::Flip(at) => bytes[at] ^= 1 << (at % 8),
            Self::CutTo(len) => bytes.truncate(len),
            Self::GrowBy(more) => bytes.extend(vec![0; more]),
            Self::Delete => return machine.remove_file(path),
        }
        machine.put_file(path, &bytes);
    }
}

/// The newest cursor that does not need the file, or `None` if all do.
fn survivor(machine: &Machine, file: &str) -> Option<usize> {
    let history = history(machine).unwrap();
    let needs = |cursor: &u64| {
        let generation = history.outline(*cursor).unwrap();
        file == "CURRENT" || generation.reach().any(|o| object_name(o.digest) == file)
    };
    let spared = history.cursors().into_iter().rfind(|cursor| !needs(cursor));
    spared.map(|cursor| cursor as usize)
}

/// Resumes a damaged root, which has to end as `expected` says, and name the file if that is
/// not at the `newest` cursor.
fn resume(trial: &Trial, file: &str, expected: Option<usize>, newest: usize) {
    let (process, before) = (trial.machine.process(), trial.machine.stored(ROOT));
    let calls = process.record();
    let ((started, events), allocated) = largest_allocation(|| logged(|| trial.start(&process)));
    // Large buffers are mapped, not allocated, but each is the target of a read.
    let reads = lock(&calls)
        .clone()
        .into_iter()
        .filter(|c| c.op == Op::Read);
    let largest = reads.fold(allocated, |largest, read| largest.max(read.len));
    assert!(largest <= ALLOCATION_BYTES, "{largest} bytes at once");

    let attempt = match (started, expected) {
        (Ok(attempt), _) => attempt,
        (Err(Error::Corrupt { damage, .. }), None) => {
            assert!(damage.iter().any(|damage| damage.file() == file));
            return assert!(trial.machine.stored(ROOT) == before);
        }
        (Err(error), _) => panic!("{error}"),
    };
    assert_eq!(Some(attempt.run.cursor()), expected);
    let fallback = events.iter().find(|e| e.name == "checkpoint_fallback");
    assert_eq!(fallback.is_some(), expected != Some(newest));
    fallback.inspect(|event| assert_says(&event.message, &[file]));
    attempt.finish().unwrap();
    assert_eq!(
        audit(&trial.script, &trial.machine).unwrap().cursor(),
        STEPS
    );
}

/// Names the case in which an assertion failed.
struct Case<'a>(&'a str, Harm);

impl Drop for Case<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("after {:?} of {}", self.1, self.0);
        }
    }
}

#[test]
fn any_damage_to_any_file_gives_a_fallback_or_an_error_that_names_it() {
    let (mut fallbacks, mut refusals, mut harmless) = (0, 0, 0);
    for (script, stride) in [(Script::new(3), 1), (Script::with_large_data(4), 97)] {
        let (script, newest) = (Arc::new(script), STEPS - 1);
        let whole = Trial::fresh(&script);
        // Still open, so that the root has a lease too.
        let mut attempt = whole.start(&whole.machine.process()).unwrap();
        attempt.run_to(newest).unwrap();
        for (path, bytes) in whole.machine.files(ROOT) {
            let file = path.strip_prefix(ROOT).unwrap().to_str().unwrap();
            let expected = survivor(&whole.machine, file);
            for harm in Harm::all(bytes.len(), stride) {
                let _case = Case(file, harm);
                let machine = whole.machine.after_power_cut(Loss::Nothing);
                harm.apply(&machine, &path);
                let trial = Trial::new(&script, machine, whole.promise());
                resume(&trial, file, expected, newest);
                match expected {
                    None => refusals += 1,
                    Some(cursor) if cursor < newest => fallbacks += 1,
                    Some(_) => harmless += 1,
                }
            }
        }
    }
    report(format_args!(
        "damaged roots: {fallbacks} fell back, {refusals} were refused, {harmless} lost nothing \
         that the newest generation needs"
    ));
    assert!(fallbacks > 100 && refusals > 100 && harmless > 100);
}
