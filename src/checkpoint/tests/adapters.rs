//! When an adapter hears of a commit, and what its complete captures mean.

use super::*;
use crate::sys::sync;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Habit {
    /// `committed` replaces its map.
    Replaces,
    /// `committed` adds to its map.
    Updates,
    /// It moves new artifacts into the capture, and lists the handles from `committed`.
    Drains,
    /// The same, but they go to `hand_over`.
    HandsOver,
}

struct Mapper {
    habit: Habit,
    listed: BTreeMap<String, Artifact>,
    fresh: BTreeMap<String, Artifact>,
}

impl Mapper {
    fn new(habit: Habit) -> Self {
        let (listed, fresh) = Default::default();
        Self {
            habit,
            listed,
            fresh,
        }
    }

    fn set(&mut self, name: &str, text: String) {
        let map = match self.habit {
            Habit::Replaces | Habit::Updates => &mut self.listed,
            Habit::Drains | Habit::HandsOver => &mut self.fresh,
        };
        map.insert(name.into(), Artifact::bytes(text));
    }
}

impl Adapter for Mapper {
    type State = ();

    fn identity(&self) -> Result<Identity> {
        Ok(Identity::new())
    }

    fn hand_over(&mut self, artifacts: &mut Handover) -> Result<()> {
        if self.habit == Habit::HandsOver {
            std::mem::take(&mut self.fresh)
                .into_iter()
                .for_each(|(name, a)| artifacts.add(name, a));
        }
        Ok(())
    }

    fn capture(&mut self) -> Result<Capture<()>> {
        let capture = Capture::complete(()).with_artifacts(self.listed.clone());
        Ok(capture.with_artifacts(std::mem::take(&mut self.fresh)))
    }

    fn restore(&mut self, (): (), _: Artifacts) -> Result<()> {
        Ok(())
    }

    fn committed(&mut self, artifacts: Artifacts) {
        // As a wrapper would: the default `committed` of another type must not count for this one.
        Deaf(Self::new(self.habit)).committed(artifacts.clone());
        if self.habit != Habit::Updates {
            self.listed.clear();
        }
        (self.listed).extend(
            artifacts
                .iter()
                .map(|(name, stored)| (name.into(), stored.into())),
        );
    }
}

/// Passes all on but `committed`.
struct Deaf(Mapper);

impl Adapter for Deaf {
    type State = ();

    fn identity(&self) -> Result<Identity> {
        self.0.identity()
    }

    fn capture(&mut self) -> Result<Capture<()>> {
        self.0.capture()
    }

    fn restore(&mut self, (): (), _: Artifacts) -> Result<()> {
        Ok(())
    }
}

/// Runs six steps, and returns the artifacts as text. The commit after step `failing` fails.
fn run_six<A: Adapter>(
    config: Config,
    job: &mut A,
    failing: usize,
    work: impl Fn(&mut A, usize),
) -> String {
    let machine = machine();
    let process = machine.process();
    let config = config.on_commit_error(OnCommitError::Continue);
    let outcome = looper(&process, config, 6).unwrap().run(job, |job, step| {
        if step.index() == failing {
            process.fail_once(Fault::Fail(libc::ENOSPC), |call| {
                call.is(Op::SyncDir, "objects")
            });
        }
        work(job, step.index());
        Ok(())
    });
    assert!(outcome.unwrap().is_finished());
    let stored = contents(snapshot(&machine).artifacts());
    let show = |(name, bytes): (_, Vec<u8>)| format!("{name}={} ", bytes.escape_ascii());
    stored.into_iter().map(show).collect()
}

fn settings() -> impl Iterator<Item = Config> {
    let every = |steps| config().interval(Interval::steps(steps).unwrap());
    [
        every(1),
        every(2),
        every(1).background(false),
        every(2).staging_bytes(0),
    ]
    .into_iter()
}

#[test]
fn every_habit_ends_with_each_artifact_at_its_newest_whichever_commit_fails() {
    for habit in [
        Habit::Replaces,
        Habit::Updates,
        Habit::Drains,
        Habit::HandsOver,
    ] {
        for (config, failing) in settings().flat_map(|c| [0, 1, 2, 3, 9].map(|n| (c.clone(), n))) {
            let stored = run_six(config, &mut Mapper::new(habit), failing, |job, step| {
                job.set(&step.to_string(), "x".into());
                job.set("latest", step.to_string());
                if step < 4 {
                    job.set("early", step.to_string());
                }
            });
            let expected = "0=x 1=x 2=x 3=x 4=x 5=x early=3 latest=5 ";
            assert_eq!(stored, expected, "{habit:?}, failing after {failing}");
        }
    }
}

#[test]
fn artifact_that_is_left_out_stays_out_whichever_commit_fails() {
    let work = |job: &mut Mapper, step: usize| {
        job.listed.remove(&step.wrapping_sub(1).to_string());
        job.set(&step.to_string(), "x".into());
    };
    for (config, failing) in settings().flat_map(|c| [0, 1, 2, 3].map(|n| (c.clone(), n))) {
        let mut listening = Mapper::new(Habit::Replaces);
        assert_eq!(
            run_six(config.clone(), &mut listening, failing, work),
            "5=x "
        );
        let mut deaf = Deaf(Mapper::new(Habit::Replaces));
        assert_eq!(
            run_six(config, &mut deaf, failing, |job, n| work(&mut job.0, n)),
            "5=x "
        );
    }
}

#[test]
fn artifact_that_outlives_a_capture_without_it_is_named() {
    let work = |job: &mut Mapper, step: usize| job.set(&format!("layer.{step}"), "x".into());
    let (_, warned) = warnings(|| run_six(config(), &mut Mapper::new(Habit::Drains), 2, work));
    assert_says(
        warned.join("\n"),
        &["did not list its artifacts again", "\"layer.2\""],
    );
}

#[test]
fn only_an_adapter_without_committed_gets_background_commits_unasked() {
    fn background_commits<A: Adapter>(mut job: A) -> usize {
        let process = machine().process().with_threads();
        let count = std::sync::Arc::new(std::sync::Mutex::new(0));
        let counted = count.clone();
        process.on_any_thread(move |call| {
            let behind = std::thread::current().name() == Some("stepkeep-commit");
            *sync::lock(&counted) += usize::from(behind && call.is(Op::SyncDir, "objects"));
            Fault::None
        });
        let outcome = looper(&process, config(), 5)
            .unwrap()
            .run(&mut job, |_, _| Ok(()));
        assert!(outcome.unwrap().is_finished());
        *sync::lock(&count)
    }
    let mapper = || Mapper::new(Habit::Replaces);
    assert_eq!(background_commits(Deaf(mapper())), 3);
    assert_eq!(background_commits(mapper()), 0);
}

fn rarely() -> Config {
    config().interval(Interval::steps(50).unwrap())
}

#[test]
fn trial_capture_commits_nothing_and_keeps_what_the_job_gave_away() {
    let machine = machine();
    let mut attempt = Attempt::start(&machine.process(), rarely(), 4);
    attempt.toy.trial = true;
    let attempt = attempt.steps(3);
    assert_eq!(attempt.handle.stats().commits(), 0);
    assert_eq!(attempt.steps(1).toy.called("capture "), ["1", "1", "4"]);
    assert_durable(&machine, 4);
}

#[test]
fn state_that_cannot_be_restored_fails_at_the_first_boundary() {
    #[derive(Serialize, Deserialize)]
    struct Lopsided {
        #[serde(rename(serialize = "written"))]
        read: u8,
    }
    impl Adapter for Lopsided {
        type State = Self;

        fn identity(&self) -> Result<Identity> {
            Ok(Identity::new())
        }

        fn capture(&mut self) -> Result<Capture<Self>> {
            Ok(Capture::new(Self { read: 0 }))
        }

        fn restore(&mut self, _: Self, _: Artifacts) -> Result<()> {
            Ok(())
        }
    }
    let mut job = Lopsided { read: 0 };
    let outcome = looper(&machine().process(), rarely(), 99)
        .unwrap()
        .run(&mut job, |job, _| {
            job.read += 1;
            Ok(())
        });
    assert_says(outcome.unwrap_err(), &["not restored"]);
    assert_eq!(job.read, 1);
}

#[test]
fn artifact_that_can_never_be_stored_fails_at_the_boundary_that_got_it() {
    let foreign = snapshot(&machine_at(1, 1))
        .artifacts()
        .require("layer.0")
        .unwrap();
    let tensor = Tensor::from_vec([1], vec![1_u8]).unwrap();
    let cases = [
        ("n".repeat(5000), Artifact::bytes(""), "above the limit"),
        (
            "a".into(),
            Artifact::tensors([("__metadata__", tensor)]),
            "reserves",
        ),
        ("a".into(), foreign.into(), "another root"),
    ];
    for (name, artifact, message) in cases {
        let mut attempt = Attempt::start(&machine().process(), rarely(), 99).steps(1);
        attempt.toy.at_once.push((name, artifact));
        assert_says(attempt.step().unwrap_err(), &[message]);
    }
    let mut attempt = Attempt::start(&machine().process(), rarely(), 99);
    attempt
        .toy
        .at_once
        .push(("a".into(), Artifact::frozen_file("/tmp/mistyped")));
    assert_says(
        &warnings(|| attempt.steps(1)).1[0],
        &["/tmp/mistyped", "will fail"],
    );
}
