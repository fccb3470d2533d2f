"""`examples/requeue.sbatch` with stand-in Slurm commands. `clusters/` has the real ones."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import stepkeep

SCRIPT = Path(__file__).parents[2] / "examples" / "requeue.sbatch"

JOB = """
import os, subprocess, sys, stepkeep
_, behaviour, _, root, _, check = sys.argv
assert check == "same-model"
with stepkeep.Run(root, 3, device_check=check, background=False) as run:
    for step in run:
        step.skip()
        if "operator" in behaviour and step.index == 1:
            subprocess.run(["stepkeep", "stop", root], check=True)
        if "crash" in behaviour and step.index == 1:
            os._exit(9)
print("exported")
"""

STAND_INS = {
    # Like torchrun, it hides the job's own code.
    "srun": '"$@" || exit "$FAILURE"',
    "squeue": r"""printf '%s\037' 77 77 N/A RUNNING None "$END" N/A "$(wc -l <requeues)" 1 1 """
    '"$(cat comment)"',
    "scontrol": """case $* in
        "requeue Incomplete 77") echo >>requeues;;
        "update JobId=77 Comment="*) echo "${3#Comment=}" >comment;;
        *) exit 1;;
    esac""",
}


@pytest.fixture
def allocate(tmp_path, root):
    """Runs the script once, and returns its exit code, its output and whether it requeued."""
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "comment").touch()
    (requeues := tmp_path / "requeues").touch()
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(behaviour="plain", seconds=10_000, failure=1, job="77"):
        variables = os.environ | {
            "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_JOB_ID": job,
            "END": str(int(time.time()) + seconds),
            "FAILURE": str(failure),
        }
        command = [SCRIPT, root, sys.executable, "job.py", behaviour]
        before = requeues.read_text()
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr, requeues.read_text() != before

    return run


@pytest.mark.parametrize("failure", [0, 1])
def test_job_is_requeued_at_each_deadline_until_it_has_finished(allocate, root, command, failure):
    for cursor in (1, 2):
        assert allocate(seconds=55, failure=failure)[2] and stepkeep.load(root).cursor == cursor
        assert "squeue -j 77" in command("status", root)["next"]
    assert allocate(seconds=55) == (0, "exported\n", False)


@pytest.mark.parametrize("behaviour", ["operator", "operator, then a crash"])
def test_job_is_never_requeued_after_an_operators_stop(allocate, behaviour):
    code, output, requeued = allocate(behaviour)
    assert (code, requeued) == (75, False) and "it was asked to stop" in output
    assert allocate() == (0, "exported\n", False)


def test_crash_that_a_launcher_hides_is_tried_again_and_then_given_up(allocate, root, command):
    code, output, requeued = allocate("crash", failure=0)
    assert (code, requeued) == (1, False), output
    events = [event["event"] for event in command("log", root)["events"]]
    assert events.count("attempt_ended") == 4 and events[-1] == "supervisor_gave_up"


@pytest.mark.parametrize(("job", "said"), [("", "no Slurm job"), ("78", "does not know job 78")])
def test_job_that_is_not_slurms_is_refused_before_it_starts(allocate, root, job, said):
    code, output, _ = allocate(job=job)
    assert code == 1 and said in output and not root.exists()
