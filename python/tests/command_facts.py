"""What a script can rely on in the command: its flags, exit codes and JSON fields, a fact a line.

`scripts/record_release.py` observes the release, and `test_release.py` today's code. So this uses
only what the release had.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import stepkeep

PROGRAM = [sys.executable, "-m", "stepkeep"]
# Scripts branch on the values of these fields.
WORDS = {"state", "stop_reason", "event", "kind", "type"}
# Whether these hold anything depends on the machine, or on how long a step took.
CHANCE = {"cores_busy", "machine_cores_busy", "memory_limit", "gpus", "gpu_memory"}
JOB = """
import stepkeep
with stepkeep.Run("supervised", 2) as run:
    for step in run:
        step.skip()
        if step.index == 0:
            run.request_stop()
"""


def flags():
    def help_of(*words):
        return subprocess.check_output([*PROGRAM, *words, "--help"], text=True)

    commands = re.findall(r"^  ([a-z]+) ", help_of(), re.MULTILINE)
    for words in [[], *([command] for command in commands if command != "help")]:
        name, text = " ".join(["stepkeep", *words]), help_of(*words)
        usage = re.search("^Usage: (.*)", text, re.MULTILINE)[1]
        # What is required, without the names of its values.
        required = re.findall(r"(?<!\S)(?:-\S*|<)", re.sub(r"\[.*?\]", "", usage))
        yield " ".join([f"{name}: needs", *required]).replace("<", "VALUE")
        for short, long, value in re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)( <)?", text, re.M):
            yield from (f"{name}: takes {f}{' VALUE' * bool(value)}" for f in (short, long) if f)


def fields(value, path=""):
    """Any field may be null, so one that has a type also counts as being there."""
    if path:
        yield path
    if (name := path.rpartition(".")[2]) in CHANCE:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            kind = item.get("event", "") if isinstance(item, dict) else ""
            yield from fields(item, f"{path}[{kind}]")
    elif isinstance(value, str) and name in WORDS:
        yield f"{path} = {value}"
    elif value is not None:
        yield f"{path} is {type(value).__name__}"


def ask(case, *more):
    """`case` is a command line. The roots' names in it say what state they are in."""
    ran = subprocess.run(
        [*PROGRAM, "--json", *case.split(), *more], input="", capture_output=True, text=True
    )
    yield f"{case}: exits with {ran.returncode}"
    yield from (f"{case}: {field}" for field in fields(json.loads(ran.stdout or "null")))


def job(root, bits=4, stop_at=None, **keywords):
    """Yields in each step."""
    keywords |= {"keep_last": 4, "background": False, "rng": False}
    with (
        contextlib.suppress(stepkeep.Stopped),
        stepkeep.Run(root, 4, {"bits": bits}, **keywords) as run,
    ):
        for step in run:
            run.state["hidden"] = [np.full(2, bits), bits]
            run.artifacts[step.name] = {"w": np.full(2, bits + step.index)}
            run.artifacts["note"] = bytes([bits])
            if step.index + 1 == stop_at:
                run.request_stop()
            yield run


def wait_for_a_full_pulse(root):
    """A run's first pulse may come before its plan and its first reading of memory."""
    wanted = {f"status {root}: .last_seen.{f}" for f in ("step_name is str", "memory is int")}
    deadline = time.monotonic() + 30
    while not wanted <= set(ask(f"status {root}")) and time.monotonic() < deadline:
        time.sleep(0.1)


def reports(ranks):
    Path("folder").mkdir()
    with contextlib.suppress(ZeroDivisionError), stepkeep.Run("empty", 1) as run:
        for _ in run:
            raise ZeroDivisionError
    shutil.copytree(ranks, "ranks")
    list(job("finished"))
    list(job("other", bits=8))
    list(job("stopped", stop_at=3, mirror="s3://bucket/stopped"))
    for name in "damaged", "headless", "rewound":
        shutil.copytree("finished", name)
    Path("damaged/objects", stepkeep.load("damaged").artifacts["3"].digest).write_bytes(b"")
    Path("headless/CURRENT").unlink()
    cases = """
        status, status folder, status empty, status stopped, status finished, status ranks
        status headless, log stopped, show finished, show finished --at 3, show finished --at 9
        verify finished, verify damaged, verify ranks, diff finished finished, diff finished other
        export finished --out folder, export other --out folder
        export finished --out folder --overwrite, export finished --out file --safetensors
        export stopped --out part, export stopped --out part --partial
        rewind rewound --to 2, rewind rewound --to 2 --yes, status rewound
        repair headless, repair headless --yes, gc finished, gc finished --dry-run
        stop finished, push finished s3://bucket/pushed, pull pulled s3://bucket/pushed
        pull nothing s3://bucket/nothing, top finished
    """
    for case in re.split(r"[,\n]", cases.strip()):
        yield from ask(case.strip())
    for run in job("running"):
        if run.cursor == 1:
            wait_for_a_full_pulse("running")
            for case in "status running", "gc running", "top running", "stop running":
                yield from ask(case)
    for case in "run supervised --", "run supervised --stall 1h --":
        yield from ask(case, sys.executable, "-c", JOB)
    yield from ask("run failing --max-restarts 0 -- false")


def observe(folder, ranks):
    """`ranks` is the root of a group. The environment must lead to an S3 server with `bucket`."""
    with contextlib.chdir(folder):
        return {*flags(), *reports(ranks)}
