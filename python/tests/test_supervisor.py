"""`stepkeep run` over Python jobs: their exceptions, a busy root, and several roots."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import mock_store
import pytest
import stepkeep


@pytest.fixture
def job(tmp_path):
    """The words that run some code, in which `attempt` counts from 1."""

    def words(code):
        prelude = """
            import os, sys, time, stepkeep
            with open("attempts", "a") as file:
                attempt = file.write(".") + os.path.getsize("attempts")
        """
        (tmp_path / "job.py").write_text(textwrap.dedent(prelude) + textwrap.dedent(code))
        return ["--", sys.executable, "job.py"]

    return words


def endings(command, root):
    events = command("log", root)["events"]
    return [event["message"] for event in events if event["event"] == "attempt_ended"]


def test_exception_is_on_record_with_no_supervisor_and_a_stop_is_none(root, command):
    with pytest.raises(stepkeep.Stopped), stepkeep.Run(root, 3) as run:
        for step in run:
            step.skip()
            run.request_stop()
    assert command("status", root)["last_ending"] is None
    with pytest.raises(ValueError), stepkeep.Run(root, 3):
        raise ValueError("a singular Hessian")
    ending = command("status", root)["last_ending"]
    assert ending["cause"] == "error"
    assert [ending["message"]] == ["the job failed: ValueError: a singular Hessian"]
    assert endings(command, root) == [ending["message"]]


def test_exceptions_in_a_step_and_in_the_export_are_each_recorded_once(job, command):
    code = """
        with stepkeep.Run("ckpt", 3, background=False) as run:
            for step in run:
                step.skip()
                assert (attempt, step.index) != (1, 1), "in a step"
        raise OSError("in the export")
    """
    ran = command("run", "ckpt", "--max-restarts=1", *job(code), code=1)
    said = ["the job failed: AssertionError: in a step", "the job failed: OSError: in the export"]
    assert endings(command, "ckpt") == said and ran["failure"].endswith(said[1])
    status = command("status", "ckpt")
    assert (status["last_ending"]["message"], status["gave_up"]) == (said[1], ran["failure"])
    assert "failing" in status["flags"]


@pytest.mark.parametrize("max_wait", ["1h", "0s"])
def test_busy_root_uses_up_no_attempt_but_only_the_wait(max_wait, job, root, start):
    code = """
        if attempt == 1:
            print("loading", flush=True)
            input()
        with stepkeep.Run("ckpt", 1) as run:
            for step in run:
                step.skip()
    """
    words = ["run", "ckpt", "--patience=1", "--max-restarts=0", "--max-wait", max_wait, *job(code)]
    supervisor = start(Path("-mstepkeep"), *words)
    supervisor.stdout.readline()
    with pytest.raises(KeyError), stepkeep.Run(root, 1):
        print(file=supervisor.stdin, flush=True)
        line = next(line for line in supervisor.stderr if "could not begin" in line)
        raise KeyError
    assert "is in use by pid" in line and ("has waited for" in line) == (max_wait == "0s")
    assert supervisor.wait() == (max_wait == "0s")


def test_outage_of_the_mirror_uses_up_no_attempt(job, cloud, command, tmp_path):
    code = """
        with stepkeep.Run("ckpt", 1, mirror="s3://bucket/run", mirror_patience=0) as run:
            for step in run:
                step.skip()
    """
    with mock_store.S3() as s3:
        cloud(AWS_ENDPOINT_URL=s3.endpoint, AWS_ACCESS_KEY_ID="someone", AWS_SECRET_ACCESS_KEY="x")
        away = mock_store.error(503, "ServiceUnavailable")
        s3.fault = lambda _: away if (tmp_path / "attempts").read_text() == "." else None
        assert command("run", "ckpt", "--patience=1", *job(code))["attempts"] == 2


def test_commits_and_stalls_of_a_scripts_later_job_count(job, command):
    code = """
        for root in ("ckpt/generators/process-0", "ckpt", "ckpt/job-2"):
            with stepkeep.Run(root, 3, background=False) as run:
                for step in run:
                    step.skip()
                    if root.endswith("2") and step.index == attempt:
                        os._exit(9) if attempt == 1 else time.sleep(100)
    """
    ran = command("run", "ckpt", "--patience=1", "--stall=3s", *job(code))
    first, second = endings(command, "ckpt/job-2")
    assert "exited with 9" in first and "made no progress" in second
    assert (ran["attempts"], endings(command, "ckpt")) == (3, [])


def test_new_root_behind_a_link_is_known_as_the_same(job, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    words = [
        "run",
        "link/ckpt",
        *job('with stepkeep.Run("link/ckpt", 1) as r: [s.skip() for s in r]'),
    ]
    program = [sys.executable, "-m", "stepkeep", *words]
    ran = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")


def test_job_that_is_started_after_a_hangup_prints_to_a_file(job, tmp_path):
    code = """
        print("attempt", attempt, flush=True)
        while attempt == 1:
            print("to the terminal", flush=True)
            time.sleep(0.05)
    """
    ours, theirs = os.openpty()
    program = ["setsid", "--ctty", sys.executable, "-m", "stepkeep", "run", "ckpt", *job(code)]
    with subprocess.Popen(program, cwd=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs) as ran:
        os.close(theirs)
        os.read(ours, 1)
        os.close(ours)
    assert (ran.returncode, (tmp_path / "stepkeep.out").read_text()) == (0, "attempt 2\n")


def test_warning_of_another_root_names_the_job_and_not_its_generators(job, tmp_path):
    code = """
        for root in ("other/generators/process-0", "other"):
            with stepkeep.Run(root, 1) as run:
                for step in run:
                    step.skip()
    """
    program = [sys.executable, "-m", "stepkeep", "run", "ckpt", *job(code)]
    ran = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert f"the job has opened {tmp_path / 'other'}, and not" in ran.stderr
