//! `stepkeep run`, over jobs that crash, hang and stop.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use stepkeep::{Checkpoint, Config, Looper, Plan};

use crate::Ran;
use crate::common::{Chain, eventually, verified_cursor};
use crate::roots::{Place, await_pulse};

pub const STEPS: usize = 8;

/// The job. `SCRIPT` has a word for each attempt, such as `kill@2`, which says what happens in
/// which step. Each attempt and each helper that it starts adds its pid to a file.
#[test]
#[ignore = "other tests run it, in a process of its own"]
#[allow(clippy::zombie_processes)]
fn job() {
    let note = |file, pid: u32| {
        fs::write(
            file,
            fs::read_to_string(file).unwrap_or_default() + &format!("{pid}\n"),
        )
        .unwrap()
    };
    note("attempts", std::process::id());
    let (script, attempt) = (
        std::env::var("SCRIPT").unwrap(),
        fs::read_to_string("attempts").unwrap().lines().count(),
    );
    let fate = script.split(' ').nth(attempt - 1).unwrap_or("");
    let rest = || {
        std::thread::sleep(Duration::from_millis(if fate == "leisurely" {
            2500
        } else {
            0
        }))
    };

    let checkpoint = Checkpoint::open(Config::new("root").background(false)).unwrap();
    match fate {
        "kill-opened" => kill_process(rustix::process::getpid(), Signal::KILL).unwrap(),
        "fail-opened" => panic!("the model does not load"),
        "nested" => drop(Checkpoint::open(Config::new("root")).unwrap()),
        _ => {}
    }
    let (handle, mut job) = (checkpoint.handle(), Chain::new());
    let looper = Looper::new(Plan::numbered("link", STEPS).unwrap()).with(checkpoint);
    let looper = looper
        .stop_on_signals([
            stepkeep::Signal::Term,
            stepkeep::Signal::Int,
            stepkeep::Signal::Usr1,
            stepkeep::Signal::Usr2,
        ])
        .unwrap();
    let stop = looper.stop_handle();
    let mut run = looper.start(&mut job).unwrap();
    rest();
    while let Some(step) = run.next_step() {
        let now = fate.strip_suffix(&format!("@{}", step.index()));
        if now.is_some() {
            handle.tick_in("doomed");
            await_pulse("root".as_ref(), "doomed");
            // In a session of its own, and with no parent left.
            let helper = Command::new("sh")
                .args(["-c", "setsid sleep 100 >/dev/null 2>&1 & echo $!"])
                .output()
                .unwrap();
            note(
                "helpers",
                String::from_utf8(helper.stdout)
                    .unwrap()
                    .trim()
                    .parse()
                    .unwrap(),
            );
        }
        match now {
            Some("kill") => kill_process(rustix::process::getpid(), Signal::KILL).unwrap(),
            Some("pause") => kill_process(rustix::process::getpid(), Signal::STOP).unwrap(),
            Some("hang") => std::thread::sleep(Duration::from_secs(100)),
            Some("stop") => stop.request(stepkeep::StopReason::Caller),
            Some("fail") => panic!("the step failed"),
            Some("await-operator") => drop(eventually(|| {
                let mut writers = fs::read_dir("root/work").unwrap().flatten();
                writers.find(|writer| writer.path().join("STOP").exists())
            })),
            Some("wait") => drop(eventually(|| stop.requested())),
            _ => {}
        }
        for _ in 0..if fate == "leisurely" && step.index() == 7 {
            50
        } else {
            0
        } {
            // Seldom in the middle of a job when the supervisor looks.
            let worker = handle.board().register();
            worker.start_job(0);
            worker.clear();
            std::thread::sleep(Duration::from_millis(50));
        }
        job.step(&step).unwrap();
        run.boundary(&mut job, &step).unwrap();
    }
    let outcome = run.finish(&mut job).unwrap();
    rest();
    std::process::exit(outcome.exit_code().into());
}

/// `stepkeep run`. When dropped, it ends every process that its jobs noted.
pub struct Supervisor<'a>(Option<Child>, &'a Place);

impl Place {
    pub fn supervise(&self, flags: &str, wrapper: &[&str], script: &str) -> Supervisor<'_> {
        let mut command = crate::command(self.folder(), format!("run root {flags}").trim());
        command
            .arg("--")
            .args(wrapper)
            .arg(std::env::current_exe().unwrap());
        command
            .args(["--exact", "--include-ignored", "running::job"])
            .env("SCRIPT", script);
        let log = fs::File::create(self.path("stderr")).unwrap();
        Supervisor(
            Some(command.stdout(Stdio::null()).stderr(log).spawn().unwrap()),
            self,
        )
    }

    pub fn noted(&self, file: &str) -> Vec<i32> {
        let text = fs::read_to_string(self.path(file)).unwrap_or_default();
        text.lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The noted processes that are running, and still in our folder.
    fn survivors(&self) -> Vec<i32> {
        let here = self.folder().canonicalize().unwrap();
        let is_ours =
            |pid: &i32| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd == here);
        ["attempts", "helpers"]
            .iter()
            .flat_map(|file| self.noted(file))
            .filter(is_ours)
            .collect()
    }
}

impl Supervisor<'_> {
    /// Once the job has reached its fate.
    pub fn signal(&self, signal: Signal) {
        eventually(|| self.1.noted("helpers").pop());
        kill_process(Pid::from_child(self.0.as_ref().unwrap()), signal).unwrap();
    }

    pub(crate) fn end(&mut self) -> Ran {
        let status = eventually(|| self.0.as_mut().unwrap().try_wait().unwrap());
        self.0 = None;
        let err = fs::read_to_string(self.1.path("stderr")).unwrap();
        Ran {
            code: status.code().unwrap_or(-1),
            out: String::new(),
            err,
        }
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        let _ = self
            .0
            .as_mut()
            .map(|child| child.kill().and_then(|()| child.wait()));
        for pid in self.1.survivors().into_iter().filter_map(Pid::from_raw) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

#[test]
fn job_that_is_killed_three_times_and_hangs_once_finishes_unattended() {
    let place = Place::empty();
    let mut supervisor = place.supervise("--stall 2s", &[], "kill@1 kill@3 hang@4 kill@6");
    let said = [
        "was killed (SIGKILL",
        "last seen: step 3, doomed, using",
        "made no progress for 2s",
        "starting it again in 1 s",
    ];
    supervisor.end().says(0, &said);
    assert_eq!(
        (place.noted("attempts").len(), place.survivors()),
        (5, vec![])
    );
    assert_eq!(verified_cursor(&place.path("root")), STEPS);
}

#[test]
fn paused_job_is_a_stall_and_loading_ticking_and_exporting_are_not() {
    let place = Place::empty();
    place
        .supervise("--stall 2s", &[], "pause@2 leisurely")
        .end()
        .says(0, &["made no progress"]);
    assert_eq!(place.noted("attempts").len(), 2);
}

#[test]
fn three_attempts_with_no_new_commit_end_it() {
    let place = Place::empty();
    let mut supervisor = place.supervise("", &[], "kill@2 kill@2 kill@2 fail@2 never");
    let said = [
        "again in 2 s",
        "again in 4 s",
        "3 attempts in a row made no new commit: the job exited with 101 (last seen: step 2, doomed, using",
        "MiB of memory",
    ];
    supervisor.end().says(1, &said);
    assert_eq!(
        (place.noted("attempts").len(), place.survivors()),
        (4, vec![])
    );
}

#[test]
fn restarts_can_be_limited() {
    let place = Place::empty();
    place
        .supervise("--max-restarts 1", &[], "kill@1 kill@2")
        .end()
        .says(1, &["the limit of 1 restarts"]);
    assert_eq!(verified_cursor(&place.path("root")), 2);
}

#[test]
fn signals_are_passed_on_also_through_a_shell_and_the_exit_code_is_the_jobs() {
    let shell = ["sh", "-c", r#""$@"; exit $?"#, "sh"];
    for wrapper in [&[][..], &shell] {
        for signal in [Signal::TERM, Signal::INT, Signal::USR1, Signal::USR2] {
            let place = Place::empty();
            let mut supervisor = place.supervise("", wrapper, "wait@2");
            supervisor.signal(signal);
            supervisor.end().says(75, &[]);
            assert_eq!(
                (
                    place.noted("attempts").len(),
                    verified_cursor(&place.path("root"))
                ),
                (1, 3)
            );
        }
    }
    let place = Place::empty();
    let mut supervisor =
        place.supervise("", &["sh", "-c", "echo $$ > helpers; exec sleep 100"], "");
    supervisor.signal(Signal::TERM);
    supervisor.end().says(128 + 15, &[]);
}

#[test]
fn job_that_an_operator_asked_to_stop_is_not_started_again() {
    let place = Place::empty();
    let mut supervisor = place.supervise("", &[], "hang@2");
    eventually(|| place.noted("helpers").pop());
    place.run("stop root").says(0, &[]);
    kill_process(
        Pid::from_raw(place.noted("attempts")[0]).unwrap(),
        Signal::KILL,
    )
    .unwrap();
    supervisor.end().says(75, &["it was asked to stop"]);
    place
        .supervise("", &[], "hang@2 kill@3")
        .end()
        .says(0, &["starting it again"]);

    let place = Place::empty();
    let mut supervisor = place.supervise("", &["sh", "-c", r#""$@" || exit 1"#, "sh"], "stop@2");
    supervisor
        .end()
        .says(75, &["exited with 1; it was asked to stop"]);
}

#[test]
fn orphans_of_its_own_are_ended_and_a_live_run_is_refused() {
    let place = Place::empty();
    let mut first = place.supervise("", &[], "hang@2");
    eventually(|| place.noted("helpers").pop());
    place.run("run root -- true").says(1, &["is in use by pid"]);
    first.signal(Signal::KILL);
    first.end();
    place.run("run other -- true").says(0, &[]);
    assert_eq!(place.survivors().len(), 2);

    let mut second = place.supervise("", &[], "hang@2");
    second.end().says(0, &["left running (2 processes)"]);
    assert_eq!(
        (place.survivors(), verified_cursor(&place.path("root"))),
        (vec![], STEPS)
    );
}

#[test]
fn bad_command_lines_are_refused_at_once() {
    let place = Place::empty();
    place.run("run root").says(2, &["COMMAND"]);
    place
        .run("run root --stall soon -- true")
        .says(2, &["is not a duration"]);
    place
        .run("run root --stall 0s -- true")
        .says(2, &["leave the flag out"]);
    place
        .run("run root -- ./absent")
        .says(1, &["cannot start ./absent"]);
    assert_eq!(place.json("run root --json -- true")["attempts"], 1);
    assert!(!place.path("root").exists());
}

#[test]
fn what_a_stopped_job_left_running_outlives_the_next_run() {
    let place = Place::empty();
    let mut first = place.supervise("", &[], "stop@2");
    first.end().says(75, &[]);
    let mut second = place.supervise("", &[], "");
    second.end().says(0, &[]);
    assert_eq!(place.survivors(), place.noted("helpers"));
}
