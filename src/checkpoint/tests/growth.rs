//! Work that must not grow faster than the job.

use super::*;
use crate::store::{History, Root, audit, leftovers};

/// The bytes that a resume, a check of all generations and a search for leftovers each read.
fn reads_with_every_step_kept(steps: usize) -> [usize; 3] {
    let (machine, config) = (machine(), || config().keep_every(1));
    let mut attempt = Attempt::start(&machine.process(), config(), 1000);
    for _ in 0..steps {
        // With no large tensor, the indexes are most of what there is to read.
        let step = attempt.run.next_step().unwrap();
        attempt.toy.state.hidden = Tensor::from_vec([1], vec![0_u8]).unwrap();
        for number in 0..20 {
            let name = format!("{}.{number}", step.index());
            attempt.toy.add(&name, Artifact::bytes("x"));
        }
        attempt.run.boundary(&mut attempt.toy, &step).unwrap();
    }
    drop(attempt);
    let history = |process: &SimProcess| {
        History::open(Root::new(ROOT.as_ref(), process.env()).unwrap()).unwrap()
    };
    let work: [&dyn Fn(&SimProcess); 3] = [
        &|process| assert_eq!(Attempt::start(process, config(), 1000).run.cursor(), steps),
        &|process| {
            assert_eq!(
                audit(&history(process), &|_, _| ())
                    .unwrap()
                    .generations
                    .len(),
                steps
            )
        },
        &|process| {
            assert_eq!(
                leftovers(&history(process)).unwrap().objects.unwrap().files,
                0
            )
        },
    ];
    work.map(|work| {
        let process = machine.process();
        let calls = process.record();
        work(&process);
        bytes_read(&calls)
    })
}

#[test]
fn reads_of_all_generations_do_not_grow_with_the_square_of_their_number() {
    let [few, many] = [32, 128].map(reads_with_every_step_kept);
    for (few, many) in few.into_iter().zip(many) {
        assert!(many < 6 * few, "{few} and then {many}");
    }
}

#[test]
fn copies_in_a_commit_count_against_the_budget_of_the_next() {
    use crate::checkpoint::commit::staging::Staging;
    use crate::store::{Changes, Source};
    let root = Root::new(ROOT.as_ref(), machine().process().env()).unwrap();
    let mut staging = Staging::new(config().staging_bytes(250).staging);
    let mut keep = || {
        let mut changes = Changes::default();
        changes.put("a", Source::Borrowed(noise(0, 100).into()), 0);
        staging.keep(&mut changes, &root);
        let is_copied = !changes.puts["a"].source.is_borrowed();
        is_copied.then_some(changes)
    };
    let (first, second) = (keep().unwrap(), keep().unwrap());
    assert!(keep().is_none());
    drop(first);
    assert!(keep().is_some());
    drop(second);
}
