"""Runs the trials: a fresh process for each, the contenders in turns, on a settled disk."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import seaweed

from . import machine
from .contenders import Contender
from .results import Results, Trial, blocked
from .sections import Section
from .workloads import MIB

HOME = Path(__file__).resolve().parents[2] / "target" / "compare"
"""Where `benches/compare` puts what it builds."""
_TRIAL_LIMIT_S = 1800


def run(results: Results, rounds: int, folder: Path, json_path: Path) -> None:
    """Saves after every trial, so that an interrupted run can still be reported."""
    turns = [
        (section, number, contender)
        for section in results.sections.values()
        for number in range(1 if section.once else rounds)
        # Every other round goes backwards, so that a steady drift favours nobody.
        for contender in section.contenders[:: -1 if number % 2 else 1]
    ]
    began = time.monotonic()
    for done, (section, number, contender) in enumerate(turns):
        turn = f"{section.name}, round {number + 1}, {contender.name}"
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        _say(f"[{done + 1}/{len(turns)} {minutes}:{seconds:02}] {turn}: ", end="")
        machine.settle(folder, quiet_s=min(1.0, 10 * results.scale))
        try:
            with tempfile.TemporaryDirectory(prefix="trial-", dir=folder) as scratch:
                measure = _floor if contender.floor else _saver
                trial = measure(section, contender, Path(scratch))
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            _say(f"FAILED: {error}\n{(error.stderr or b'').decode(errors='replace')}")
            results.failures.append(turn)
        else:
            _say(f"blocked {blocked(trial):.3f} s")
            results.add(section.name, contender.name, trial)
        results.save(json_path)


def _floor(section: Section, contender: Contender, folder: Path) -> Trial:
    workload = section.workload
    sizes = workload.steps, workload.state_bytes, workload.artifacts * workload.artifact_bytes
    output = _process(HOME / "floors", contender.floor, folder, *sizes)
    return Trial(blocked_s=json.loads(output)["blocked_s"])


def _saver(section: Section, contender: Contender, folder: Path) -> Trial:
    order = {
        "contender": asdict(contender),
        "workload": asdict(section.workload),
        "times_resume": section.times_resume,
    }
    (folder / "order.json").write_text(json.dumps(order))

    def measure(**variables: str) -> Trial:
        if section.workload.replaces_state:
            # Or the heap grows by half the state, whoever saves it.
            variables["MALLOC_MMAP_THRESHOLD_"] = str(MIB)
        _process(sys.executable, "-m", f"{__package__}.trial", folder, **variables)
        trial = Trial(**json.loads((folder / "trial.json").read_text()))
        for reader in contender.cold_readers if section.times_cold_resume else ():
            command = sys.executable, "-m", f"{__package__}.cold_resume", folder, reader
            trial.cold_resume_s[reader] = float(_process(*command, **variables))
        return trial

    if not contender.server:
        return measure()
    # In memory, since a real server does not share the root's disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as data, seaweed.Server(Path(data)) as server:
        trial = measure(**server.variables)
        return replace(
            trial, received_bytes=sum(v.stat().st_size for v in Path(data).glob("*.dat"))
        )


def _process(*command: object, **variables: str) -> bytes:
    return subprocess.run(
        [str(word) for word in command],
        env=seaweed.without_clouds() | variables | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        check=True,
        timeout=_TRIAL_LIMIT_S,
    ).stdout


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
