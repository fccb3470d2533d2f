"""One saver's run of one workload, in a process of its own: `python -m peers.trial FOLDER`.

It reads `order.json` in that folder and writes `trial.json`, since some peers print.
"""

import gc
import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

from .contenders import Contender
from .job import Job
from .probes import Io, Memory
from .results import Trial
from .savers import Saver
from .workloads import Workload


def measure(contender: Contender, workload: Workload, folder: Path, times_resume: bool) -> Trial:
    module, _, name = contender.saver.partition(".")
    make = getattr(import_module(f"{__package__}.savers.{module}"), name)
    job = Job(workload, folder)
    root = folder / "root"
    root.mkdir()
    # Or a collection would walk all that was imported, during whichever commit set it off.
    gc.collect()
    gc.freeze()

    memory, io = Memory(), Io()
    began = perf_counter()
    saver: Saver = make(root, job, **contender.options)
    open_s = perf_counter() - began
    blocked_s, durable_s, written_bytes = [], [], []
    written = 0
    for step in range(workload.steps):
        job.advance(step)
        saver.prepare()
        began = perf_counter()
        saver.commit(step)
        blocked_s.append(perf_counter() - began)
        # A blocking loop waits for nothing, so work that it leaves may slow its next commit.
        if contender.background:
            saver.wait()
        durable_s.append(perf_counter() - began)
        written_bytes.append(io.written() - written)
        written += written_bytes[-1]
    began = perf_counter()
    saver.close()
    close_s = perf_counter() - began
    read_bytes, fetched_bytes, extra_memory_bytes = io.read(), io.fetched(), memory.extra()
    uploaded_bytes = saver.uploaded_bytes
    kept_bytes = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())

    # A resume needs room for a state of its own.
    job.state.clear()
    # This also warms the cache.
    first_resume_s = _resume(saver, job)
    timed = times_resume and contender.verifies
    return Trial(
        blocked_s=blocked_s,
        durable_s=durable_s,
        open_and_close_s=open_s + close_s,
        first_resume_s=first_resume_s if timed else None,
        resume_s=median(_resume(saver, job) for _ in range(3)) if timed else None,
        written_bytes=written_bytes,
        reported_bytes=saver.reported_bytes,
        uploaded_bytes=uploaded_bytes,
        read_bytes=read_bytes,
        fetched_bytes=fetched_bytes,
        kept_bytes=kept_bytes,
        extra_memory_bytes=extra_memory_bytes,
    )


def _resume(saver: Saver, job: Job) -> float:
    """The seconds until the loop could go on."""
    began = perf_counter()
    with saver.resume() as resumed:
        seconds = perf_counter() - began
        job.check(*resumed)
    return seconds


def main(folder: Path) -> None:
    order = json.loads((folder / "order.json").read_text())
    contender, workload = Contender(**order["contender"]), Workload(**order["workload"])
    trial = measure(contender, workload, folder, order["times_resume"])
    (folder / "trial.json").write_text(json.dumps(asdict(trial)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
