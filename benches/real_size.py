"""What resumes and commands need at a real size: `python benches/real_size.py [FOLDER]`.

It needs Linux, 7 GiB of memory and 30 GiB of disk in the folder. Each figure is taken in a fresh
process, with the root dropped from the page cache.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from peers.machine import drop_from_cache

PRELUDE = """
import sys, time, numpy as np, stepkeep
root, MIB = sys.argv[1], 1 << 20
words = np.random.default_rng(0).integers(1 << 62, size=3 * MIB)
def save(steps, tensors, artifacts):
    with stepkeep.Run(root, steps + 1, background=False) as run:
        run.start()
        for step in range(steps):
            run.state["x"] = tensors()
            for i in range(artifacts):
                run.artifacts[f"{step}.{i}"] = {"w": np.resize(words + i + 1000 * step, 16 * MIB)}
            run.boundary(step)
        run.flush()
"""
FIRST_STEP = """
began = time.perf_counter()
with stepkeep.Run(root, {steps} + 1, verify="{verify}") as run:
    run.start()
    print(time.perf_counter() - began)
"""
MANY_FILES = """
with stepkeep.Run(root, 53) as run:
    for step in run:
        for i in range(256):
            run.artifacts[f"{step.index}.{i}"] = {"w": words[: MIB // 8] + i + 1000 * step.index}
"""
LARGE_STATE = "lambda: [words + i for i in range(256)]"


def run(*command: object) -> tuple[str, int]:
    """The output of a command, and the peak of its memory in MiB."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return output, usage.ru_maxrss >> 10


def python(code: str, root: Path) -> tuple[str, int]:
    return run(sys.executable, "-W", "ignore", "-c", PRELUDE + code, root)


def one_tensor(folder: Path) -> None:
    python("save(1, lambda: np.resize(words, 512 * MIB), 0)", folder)
    extra = python(FIRST_STEP.format(steps=1, verify="eager"), folder)[1] - python("", folder)[1]
    print(f"a resume of one tensor of 4,096 MiB takes {extra:,} MiB")


def first_step(folder: Path) -> None:
    roots = {artifacts: folder / str(artifacts) for artifacts in (0, 8)}
    for artifacts, root in roots.items():
        python(f"state = ({LARGE_STATE})(); save(8, lambda: state, {artifacts})", root)
    cases = [(0, "eager"), (8, "lazy"), (8, "eager")]
    times: dict[tuple[int, str], list[float]] = {case: [] for case in cases}
    for artifacts, verify in 3 * cases:
        drop_from_cache(folder)
        seconds, _ = python(FIRST_STEP.format(steps=8, verify=verify), roots[artifacts])
        times[artifacts, verify].append(float(seconds))
    for (artifacts, verify), seconds_each in times.items():
        ratio = median(seconds_each) / median(times[cases[0]])
        print(
            f"the first step, {verify}, with {artifacts} GiB of artifacts: "
            f"{median(seconds_each):.2f} s, {ratio:.2f} times that with none"
        )


def commands(folder: Path) -> None:
    root, mirror = folder / "root", folder / "mirror"
    python(f"state = ({LARGE_STATE})(); save(2, lambda: state, 1)", root)

    def report(*words: object) -> None:
        print(f"{words[0]} takes {run(sys.executable, '-m', 'stepkeep', *words)[1]} MiB")

    print(f"load takes {python('stepkeep.load(root).cursor', root)[1]} MiB")
    report("export", root, "--partial", "--out", folder / "out")
    report("push", root, mirror)
    report("pull", folder / "pulled", mirror)
    report("rewind", root, "--to", 1, "--yes")
    (root / "CURRENT").unlink()
    report("repair", root, "--yes")


def fork(folder: Path) -> None:
    """A fork's time depends on the number of files, and not on their size."""
    root = folder / "root"
    python(MANY_FILES, root)

    def seconds(*command: object) -> float:
        os.sync()
        began = time.perf_counter()
        run(*command)
        return time.perf_counter() - began

    free = shutil.disk_usage(folder).free
    took = seconds(sys.executable, "-m", "stepkeep", "fork", root, folder / "new", "--at", 50)
    space = (free - shutil.disk_usage(folder).free) / 2**20
    floor = seconds("sh", "-c", 'cp -al "$0" "$0-linked" && sync -f "$0"', root)
    print(f"a fork takes {space:.1f} MiB and {took:.2f} s, {took / floor:.1f} times cp -al")


def main() -> None:
    for measure in (one_tensor, first_step, commands, fork):
        folder = Path(tempfile.mkdtemp(dir=sys.argv[1] if len(sys.argv) > 1 else None))
        try:
            measure(folder)
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
