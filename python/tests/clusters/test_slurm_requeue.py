"""`stepkeep run --requeue` and the deadline, under a real Slurm.

Slurm's shortest limit is a minute. So every scenario starts at once, each on a thread of its own,
and each test waits for its scenario.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from slurm_cluster import PROGRAM, Cluster

pytestmark = pytest.mark.cluster

EXAMPLE = Path(__file__).parents[3] / "examples" / "requeue.sbatch"
JOB = f"{sys.executable} {PROGRAM}"
RUN = """stepkeep run --requeue --on-give-up 'echo "$STEPKEEP_REASON" >>gave-up' ckpt"""
PREEMPTABLE = ("--partition=cheap", "--cpus-per-task=100")
ONE_STEP_EACH = "--deadline 0s"
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def straight(job, steps):
    (folder := job.folder / "straight").mkdir()
    subprocess.run([sys.executable, PROGRAM, f"--steps={steps}"], cwd=folder, check=True)
    return (folder / "result").read_text()


def allocations(job):
    return len({allocation for allocation, _ in job.steps()})


@scenario
def three_allocations_and_a_preemption_end_with_the_straight_runs_bytes(slurm):
    # A minute less the margin holds at most 7 of the 20 steps.
    job = [sys.executable, PROGRAM, "--steps=20", "--seconds=5"]
    job = slurm.main.submit("long", "--time=1", *PREEMPTABLE, EXAMPLE, "ckpt", *job)
    job.wait(lambda: len(job.steps()) >= 2)
    slurm.main.preempt()
    state, requeues = job.end()
    assert state == "COMPLETED" and requeues >= 3
    assert slurm.main.home.joinpath("Slurmctld.log").read_text().count("preempted JobId") == 1
    stops = [event["reason"] for event in job.events("checkpoint_stopped")]
    assert stops.count("deadline") == requeues - 1
    assert job.read("result") == straight(job, 20)


@scenario
def job_that_preemption_cancels_is_requeued(slurm):
    script = f"--wrap=exec {RUN} -- {JOB} --hang 1"
    job = slurm.cancelling.submit("cancelled", *PREEMPTABLE, script)
    job.wait(lambda: job.read("hung"))
    slurm.cancelling.preempt()
    assert job.end() == ("COMPLETED", 1)
    assert job.read("result") == straight(job, 3)


@scenario
def job_that_stops_in_a_preemptions_grace_time_is_requeued(slurm):
    script = f"--wrap=exec {RUN} -- srun {JOB} --steps 6 --seconds 3"
    job = slurm.graceful.submit("grace", *PREEMPTABLE, script)
    job.wait(job.steps)
    slurm.graceful.preempt()
    assert job.end() == ("COMPLETED", 1)
    assert [step for _, step in job.steps()] == list(range(6))


@scenario
def each_task_of_an_array_is_requeued_alone(slurm):
    # The last task has the array's own number. The first runs until that one has finished.
    script = f"""--wrap=mkdir -p $SLURM_ARRAY_TASK_ID; cd $SLURM_ARRAY_TASK_ID
        case $SLURM_ARRAY_TASK_ID in
        0) until [ -e ../2/result ]; do sleep 1; done; exec {RUN} -- {JOB};;
        1) exec {RUN} -- {JOB} --steps 2 {ONE_STEP_EACH};;
        2) exec {RUN} -- {JOB} {ONE_STEP_EACH};;
        esac"""
    array = slurm.main.submit("array", "--array=0-2", script)
    tasks = [array.task(number) for number in range(3)]
    assert [task.end() for task in tasks] == [("COMPLETED", count) for count in range(3)]
    assert tasks[2].field("JobID") == array.name
    assert tasks[2].read("result") == tasks[0].read("result") != ""


@scenario
def raised_limit_is_used(slurm):
    job = slurm.main.submit("raised", "--time=1", f"--wrap={RUN} -- {JOB} --steps 40 --seconds 2")
    job.wait(job.steps)
    slurm.main.call("scontrol", "update", f"JobId={job.name}", "TimeLimit=10")
    assert job.end() == ("COMPLETED", 0)


@scenario
def run_with_no_supervisor_stops_for_a_lowered_limit(slurm):
    # A user's settings for squeue must not hide the job, or change its times.
    settings = "SQUEUE_PARTITION=urgent SLURM_TIME_FORMAT=relative TZ=Asia/Tokyo"
    script = f"--wrap={settings} {JOB} --steps 200 --seconds 2"
    job = slurm.main.submit("lowered", "--time=30", script)
    job.wait(job.steps)
    slurm.main.call("scontrol", "update", f"JobId={job.name}", "TimeLimit=2")
    assert job.end() == ("FAILED", 0)
    status = job.stepkeep("status", "ckpt")
    assert status["stop_reason"] == "deadline" and status["cursor"] > 20


@scenario
def scancel_ends_a_job_for_good(slurm):
    job = slurm.main.submit("scancel", f"--wrap=exec {RUN} -- {JOB} --steps 99 --seconds 1")
    job.wait(lambda: len(job.steps()) >= 3)
    slurm.main.call("scancel", job.name)
    assert job.end() == ("CANCELLED", 0)
    assert job.stepkeep("status", "ckpt")["stop_reason"] == "signal" and not job.read("gave-up")


def warned(slurm, name, command, signal="TERM"):
    job = slurm.main.submit(name, f"--wrap=exec {RUN} -- {command} --steps 8 --seconds 3")
    job.wait(job.steps)
    slurm.main.call("scancel", "--batch", f"--signal={signal}", job.name)
    assert job.end() == ("COMPLETED", 1)
    assert [event["reason"] for event in job.events("checkpoint_stopped")] == ["signal"]


@scenario
def warning_signal_stops_and_requeues(slurm):
    warned(slurm, "signal", JOB)


@scenario
def warning_signal_may_be_int(slurm):
    warned(slurm, "signal-int", JOB, "INT")


@scenario
def warning_signal_may_be_usr2(slurm):
    warned(slurm, "signal-usr2", JOB, "USR2")


@scenario
def warning_signal_reaches_the_task_of_srun(slurm):
    warned(slurm, "signal-srun", f"srun {JOB}")


@scenario
def warning_signal_reaches_the_task_of_srun_in_a_shell(slurm):
    warned(slurm, "signal-shell", f"""sh -c 'srun "$@"; exit $?' sh {JOB}""")


@scenario
def step_that_overruns_is_requeued_also_under_a_shell_with_no_trap(slurm):
    script = f"--wrap={RUN} -- srun {JOB} --hang 1; exit $?"
    job = slurm.main.submit("overrun", "--time=1", "--comment=my project", script)
    assert job.end() == ("COMPLETED", 1)
    [ended] = job.events("attempt_ended")
    assert "killed at the end of its allocation" in ended["message"]
    assert (job.read("result"), job.field("Comment")) == (straight(job, 3), "my project")


@scenario
def job_that_slurm_has_timed_out_is_requeued(slurm):
    job = slurm.main.submit(
        "timeout", "--time=1", f"--wrap=echo $$ >pid; exec {RUN} -- {JOB} --hang 1"
    )
    job.wait(lambda: job.read("hung"))
    # The supervisor misses its moment. Slurm wakes it along with its SIGTERM.
    slurm.main.call("sh", "-c", f"kill -STOP {job.read('pid')}")
    assert job.end() == ("COMPLETED", 1)
    log = slurm.main.home.joinpath("Slurmctld.log").read_text()
    assert f"Time limit exhausted for JobId={job.name}\n" in log
    assert "not noted" not in job.read("output")


@scenario
def unfinished_export_is_requeued(slurm):
    job = slurm.main.submit("export", "--time=1", f"--wrap=exec {RUN} -- {JOB} --hang export")
    assert job.end() == ("COMPLETED", 1)
    assert (allocations(job), job.read("result")) == (1, straight(job, 3))


@scenario
def step_that_never_fits_is_given_up(slurm):
    job = slurm.main.submit("stuck", "--time=1", f"--wrap=exec {RUN} -- {JOB} --hang 1 --always")
    assert job.end() == ("FAILED", 1)
    [event] = job.events("supervisor_gave_up")
    assert "got no further" in event["message"] and job.read("gave-up") == event["message"] + "\n"


@scenario
def root_that_each_allocation_loses_is_given_up(slurm):
    job = slurm.main.submit("local", f"--wrap=rm -rf ckpt; exec {RUN} -- {JOB} {ONE_STEP_EACH}")
    assert job.end() == ("FAILED", 1)
    assert job.steps() == [(0, 0), (1, 0)] and "got no further" in job.read("gave-up")


@scenario
def finished_stage_leaves_the_next_stages_note_alone(slurm):
    first = f"stepkeep run --requeue first -- {JOB} --root first --steps 1"
    script = f"--wrap=rm -rf ckpt; {first} && exec {RUN} -- {JOB} {ONE_STEP_EACH}"
    job = slurm.main.submit("stages", script)
    assert job.end() == ("FAILED", 1) and "got no further" in job.read("gave-up")


@scenario
def root_with_a_new_path_in_each_allocation_is_given_up(slurm):
    script = f"--wrap=exec {RUN}$$ -- {JOB} --root ckpt$$ {ONE_STEP_EACH}"
    assert slurm.main.submit("moving", script).end() == ("FAILED", 1)


@scenario
def failure_before_the_loop_is_not_taken_for_the_last_allocations_stop(slurm):
    script = (
        f"--wrap=[ -e ckpt ] && touch raise-open; exec {RUN} -- {JOB} --steps 2 {ONE_STEP_EACH}"
    )
    job = slurm.main.submit("late", script)
    assert job.end() == ("COMPLETED", 1) and len(job.events("attempt_ended")) == 1


def hidden(slurm, fault, command):
    script = f"""--wrap=touch {fault}; exec {RUN} -- sh -c "{command} | cat" """
    job = slurm.main.submit(fault, script)
    assert job.end() == ("COMPLETED", 0)
    assert job.read("result") == straight(job, 3)


@scenario
def pipe_does_not_hide_a_kill_on_another_node(slurm):
    hidden(slurm, "kill-2", f"unshare --uts sh -c 'hostname far && exec {JOB}'")


@scenario
def pipe_does_not_hide_a_crash_before_the_first_commit(slurm):
    hidden(slurm, "raise-0", JOB)


@scenario
def pipe_does_not_hide_a_crash_before_the_root_is_opened(slurm):
    hidden(slurm, "raise-load", JOB)


def held(slurm, name, restarts=1):
    """A job that waits in the queue, with a step durable for each restart."""
    hold = f'[ "${{SLURM_RESTART_COUNT:-0}}" = {restarts} ] && until [ -e go ]; do sleep 1; done'
    job = slurm.main.submit(name, f"--wrap={hold}; exec {RUN} -- {JOB} {ONE_STEP_EACH}")
    job.wait(lambda: (job.field("RestartCnt"), job.field("State")) == (str(restarts), "RUNNING"))
    return job


@scenario
def rewind_between_two_allocations_is_no_lack_of_progress(slurm):
    job = held(slurm, "rewound", 2)
    job.stepkeep("rewind", "ckpt", "--to=1", "--yes")
    (job.folder / "go").touch()
    assert job.end() == ("COMPLETED", 3)


@scenario
def later_attempt_ends_the_advice_to_wait_for_the_queue(slurm):
    job = held(slurm, "forgotten")
    assert "it was requeued" in job.stepkeep("status", "ckpt")["next"]
    slurm.main.call("scancel", job.name)
    (job.folder / "raise-1").touch()
    subprocess.run([sys.executable, PROGRAM], cwd=job.folder, check=False)
    assert "fix the cause" in job.stepkeep("status", "ckpt")["next"]


@scenario
def root_that_each_allocation_loses_goes_on_from_its_mirror(slurm):
    # A later deadline leaves the upload its time.
    script = f"--wrap=rm -rf ckpt; exec {RUN} -- {JOB} --deadline 20s --mirror $PWD/mirror"
    job = slurm.main.submit("mirrored", script)
    assert job.end() == ("COMPLETED", 2)
    assert job.read("result") == straight(job, 3)


@scenario
def steps_that_were_only_fetched_from_a_mirror_are_no_progress(slurm):
    script = f"--wrap=rm -rf ckpt; exec {RUN} -- {JOB} --hang 1 --always --mirror $PWD/mirror"
    job = slurm.main.submit("fetched", "--time=1", script)
    assert job.end() == ("FAILED", 1)
    assert job.steps() == [(0, 0), (0, 1), (1, 1)]


@scenario
def stop_reaches_a_job_that_waits_in_the_queue(slurm):
    job = slurm.main.submit("queued", f"--wrap=exec {RUN} -- {JOB} {ONE_STEP_EACH}")
    job.wait(lambda: job.steps() and job.field("State") == "PENDING")
    slurm.main.call("scontrol", "hold", job.name)
    status = job.stepkeep("stop", "ckpt", "--timeout=1m")
    assert status["stop_reason"] == "operator" and "run the job again" in status["next"]
    slurm.main.call("scontrol", "release", job.name)
    assert job.end() == ("FAILED", 1)
    assert job.steps() == [(0, 0)] and job.stepkeep("status", "ckpt")["stop_reason"] == "operator"

    again = slurm.main.submit("again", f"--wrap=cd {job.folder}; exec {RUN} -- {JOB}")
    assert again.end() == ("COMPLETED", 0)
    assert not list(job.folder.rglob(".stepkeep*"))


@scenario
def stalled_task_of_srun_is_ended(slurm):
    # Without the variable, only Slurm can find the task, as on another node.
    task = f"srun env -u STEPKEEP_SUPERVISOR {JOB} --hang 1"
    job = slurm.main.submit("stall", f"--wrap=exec {RUN} --stall 10s -- {task}")
    assert job.end() == ("COMPLETED", 0)
    assert [event["cause"] for event in job.events("attempt_ended")] == ["stall"]


@scenario
def job_that_cannot_be_requeued_is_refused_at_once(slurm):
    job = slurm.main.submit("refused", "--no-requeue", f"--wrap=exec {RUN} -- {JOB}")
    assert job.end() == ("FAILED", 0)
    assert "sbatch --requeue" in job.read("gave-up") and not job.steps()


@pytest.fixture(scope="module")
def outcomes(request, isolated, tmp_path_factory):
    modes = {
        "main": "PreemptMode=REQUEUE",
        "cancelling": "PreemptMode=CANCEL",
        "graceful": "PreemptMode=REQUEUE GraceTime=120",
    }
    slurm = SimpleNamespace()
    for number, (name, mode) in enumerate(modes.items()):
        setattr(slurm, name, Cluster(tmp_path_factory.mktemp(name), 7100 + 10 * number, mode))
    tests = [item for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(len(tests)) as threads:
        chosen = [test.callspec.params["scenario"] for test in tests]
        yield {scenario: threads.submit(scenario, slurm) for scenario in chosen}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test(outcomes, scenario):
    outcomes[scenario].result()
