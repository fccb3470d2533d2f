"""One resume from the disk, in a fresh process: `python -m peers.cold_resume FOLDER READER`.

It prints the seconds until the last step's continuation is in memory of its own.
"""

import json
import mmap
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import stepkeep
from safetensors.torch import load_file

from .job import States
from .machine import drop_from_cache
from .workloads import MIB, Workload


def by_stepkeep(root: Path, steps: int) -> Mapping[str, Any]:
    with stepkeep.Run(root, steps, resume="required") as run:
        return dict(run.state["hidden"])


def by_hand(root: Path, steps: int) -> Mapping[str, Any]:
    # `load_file` only maps the file.
    return {name: t.clone() for name, t in load_file(root / f"state-{steps - 1}").items()}


def bare(root: Path, steps: int) -> None:
    """Reads the hand-rolled loop's file with direct I/O, on four threads, into huge pages."""
    path, piece = root / f"state-{steps - 1}", 8 * MIB
    starts = range(0, path.stat().st_size, piece)
    memory = mmap.mmap(-1, len(starts) * piece, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    file, view = os.open(path, os.O_RDONLY | os.O_DIRECT), memoryview(memory)
    with ThreadPoolExecutor(4) as pool:
        read = pool.map(lambda at: os.preadv(file, [view[at : at + piece]], at), starts)
        if sum(read) != path.stat().st_size:
            raise RuntimeError("the bare read was cut short")


READERS = {"stepkeep": by_stepkeep, "hand": by_hand, "bare": bare}


def main(folder: Path, reader: str) -> None:
    workload = Workload(**json.loads((folder / "order.json").read_text())["workload"])
    drop_from_cache(folder / "root")
    # A virtual machine gives free memory back to its host, and takes far longer to touch that.
    np.ones(2 * workload.state_bytes, "u1")
    began = perf_counter()
    state = READERS[reader](folder / "root", workload.steps)
    print(perf_counter() - began)
    if state is not None:
        States(workload, workload.steps - 1).check(state)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
