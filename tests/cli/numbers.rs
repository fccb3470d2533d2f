//! The numbers that steps log, in `log`, `top` and `diff`.

use std::fs;
use std::path::Path;

use serde_json::json;
use stepkeep::{Adapter, Artifact, Artifacts, Capture, Checkpoint, Config, Identity, Interval};
use stepkeep::{Looper, Plan, Result, Step};

use crate::roots::Place;

/// The state is a long list and a flag, both made of `seed`.
struct Job {
    seed: u8,
    unsaved: Vec<(String, Artifact)>,
}

impl Adapter for Job {
    type State = (Vec<u8>, u8);

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn capture(&mut self) -> Result<Capture<Self::State>> {
        let state = (vec![self.seed; 100], self.seed);
        Ok(Capture::new(state).with_artifacts(self.unsaved.drain(..)))
    }

    fn restore(&mut self, _: Self::State, _: Artifacts) -> Result<()> {
        Ok(())
    }
}

fn run(root: &Path, steps: usize, seed: u8, numbers: impl Fn(usize) -> Vec<(String, f64)>) {
    let interval: Interval = format!("step:{}", steps.div_ceil(5)).parse().unwrap();
    let checkpoint = Checkpoint::open(Config::new(root).interval(interval).watch(false)).unwrap();
    let (handle, unsaved) = (checkpoint.handle(), Vec::new());
    let plan = Plan::new((0..steps).map(|i| Step::new("layer", i, &format!("layers.{i}"))));
    let looper = Looper::new(plan.unwrap()).with(checkpoint);
    let outcome = looper.run(&mut Job { seed, unsaved }, |job, step| -> Result<()> {
        job.unsaved
            .push((step.name().into(), Artifact::bytes("done")));
        (numbers(step.index()).iter()).try_for_each(|(name, value)| handle.log(name, *value))
    });
    let _ = outcome.unwrap();
}

/// A loss of 0.25 in all steps but one.
fn loss(bad: usize, value: f64) -> impl Fn(usize) -> Vec<(String, f64)> {
    move |step| vec![("loss".into(), if step == bad { value } else { 0.25 })]
}

#[test]
fn log_has_them_as_text_csv_and_json() {
    let place = Place::empty();
    run(&place.path("root"), 3, 0, |step| {
        let odd = (step == 1).then(|| ("a,\"b".into(), f64::NEG_INFINITY));
        loss(2, 1.23456e-7)(step).into_iter().chain(odd).collect()
    });
    let table = "step name loss a,\"b 0 layers.0 0.25 - 1 layers.1 0.25 -inf 2 layers.2 1.235e-7 -";
    let oddest = "loss 1.235e-7 at layers.2 (step 2), median 0.25";
    place.run("log root").says(0, &[table, oddest]);
    assert_eq!(
        place.run("log root --csv").out,
        "step,step_name,rank,name,value\n0,layers.0,,loss,0.25\n1,layers.1,,loss,0.25\n\
         1,layers.1,,\"a,\"\"b\",-inf\n2,layers.2,,loss,1.23456e-7\n"
    );
    assert_eq!(
        place.json("log root")["numbers"][2],
        json!({"step": 1, "step_name": "layers.1", "name": "a,\"b", "value": "-inf"})
    );
}

#[test]
fn root_with_none_shows_none() {
    let place = Place::empty();
    run(&place.path("root"), 1, 0, |_| Vec::new());
    for words in ["log root", "top root", "diff root root"] {
        assert!(!place.run(words).out.contains("numbers"));
    }
    assert_eq!(place.run("log root --csv").out.lines().count(), 1);
}

#[test]
fn bad_step_stays_plain_among_many_steps_and_names() {
    let place = Place::empty();
    run(&place.path("root"), 1000, 0, |step| {
        [loss(41, 8.0)(step), vec![(format!("own{step}"), 1.0)]].concat()
    });
    let (log, oddest) = (
        place.run("log root"),
        "8 at layers.41 (step 41), median 0.25",
    );
    let parts = [
        "800 rows before",
        "layers.999 loss=0.25; own999=1",
        "991 more names",
    ];
    log.says(0, &[&parts[..], &[oddest]].concat());
    let top = place.run("top root");
    top.says(0, &["of 1001 names", oddest, "│▁▁▁▁█▁▁▁▁▁"]);
}

#[test]
fn ranks_have_a_column_and_top_takes_the_worst() {
    let place = Place::empty();
    run(&place.path("root/rank-0"), 2, 0, loss(0, 0.5));
    run(&place.path("root/rank-1"), 2, 0, loss(1, f64::NAN));
    let table = "rank loss 0 layers.0 0 0.5 0 layers.0 1 0.25 1 layers.1 0 0.25 1 layers.1 1 NaN";
    place.run("log root").says(0, &[table]);
    place
        .run("log root --csv")
        .says(0, &["1,layers.1,1,loss,NaN"]);
    place
        .run("top root")
        .says(0, &["NaN at layers.1 (step 1, rank 1)", "███ !!!"]);
}

#[test]
fn diff_sets_them_side_by_side_and_does_not_count_them() {
    let place = Place::empty();
    run(&place.path("a"), 4, 0, loss(2, 8.0));
    run(&place.path("b"), 4, 0, loss(2, 2.0));
    let parts = [
        "the same after 4",
        "1 of 4 differ",
        "2 layers.2 loss 8 2 -75%",
    ];
    place.run("diff a b").says(0, &parts);
    assert_eq!(
        place.json("diff a b")["numbers"][2]["values"],
        json!([8.0, 2.0])
    );
}

#[test]
fn long_list_does_not_crowd_out_the_rest_of_a_diff() {
    let place = Place::empty();
    run(&place.path("a"), 1, 1, |_| Vec::new());
    run(&place.path("b"), 1, 2, |_| Vec::new());
    let end = "state[0][2] A: 1 B: 2 state[1] A: 1 B: 2 and 97 more";
    place.run("diff a b").says(1, &[end]);
}

#[test]
fn fork_that_has_yet_to_replay_counts_its_finished_steps() {
    let place = Place::empty();
    run(&place.path("root"), 5, 0, loss(1, 8.0));
    place.run("fork root new --at 2").says(0, &[]);
    place.run("log new").says(0, &["1 layers.1 8 farthest"]);
    let parts = [
        "A has 5 steps and B has 2",
        "the state after 0",
        "2 layers.2 loss 0.25 -",
    ];
    place.run("diff root new").says(1, &parts);
    place.run("export new --out o").says(1, &["only 2 of 5"]);
    let wrote = ["2 artifacts", "after 2 steps"];
    place.run("export new --out o --partial").says(0, &wrote);
}

#[test]
fn damaged_numbers_are_a_warning() {
    let place = Place::empty();
    run(&place.path("root"), 1, 0, |_| {
        vec![("to be damaged".into(), 1.0)]
    });
    for file in fs::read_dir(place.path("root/objects")).unwrap().flatten() {
        if String::from_utf8_lossy(&fs::read(file.path()).unwrap()).contains("to be damaged") {
            fs::remove_file(file.path()).unwrap();
        }
    }
    for words in ["log root", "diff root root"] {
        place.run(words).says(0, &["logged numbers may be missing"]);
    }
}
