"""Changes that workers make to the modules of later steps.

If an earlier step saved them, a resume would load them, and the later step would do its work twice.
"""

import threading
from collections import deque
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from .detection.scan import Scan
from .diagnostics import Diagnostics
from .model import tree
from .records.record import StepRecord

_NO_WORKERS = (
    "IPython.",
    "debugpy.",
    "huggingface_hub.",
    "ipykernel.",
    "logbar.",
    "multiprocessing.queues.",
    "stepkeep.",
    "threading.",
    "torch.",
    "tqdm.",
    "transformers.",
    "wandb.",
)
"""The threads that these modules start for themselves change no model."""


class WorkAhead:
    def __init__(self, is_declared: bool | None, diagnostics: Diagnostics) -> None:
        """`is_declared` is `works_ahead`. With None, it is assumed, with a warning, if other
        threads have run."""
        self._is_declared, self._diagnostics = is_declared, diagnostics
        self._notes = deque([_worker_threads()], maxlen=3)

    def note_threads(self) -> list[str]:
        """Returns the names of the worker threads that may have run since the last scan."""
        self._notes.append(now := _worker_threads())
        seen = (thread for note in self._notes for thread in note)
        return sorted({t.name for t in seen if t not in now or now[t] != self._notes[0].get(t)})

    def exclude_later_steps(
        self, record: StepRecord, later: Container[str], scans: list[Scan]
    ) -> list[Scan]:
        """The scans of a step, with the `later` modules as the first one has them."""
        first, last, threads = scans[0], scans[-1], self.note_threads()

        def is_later(path: str) -> bool:
            paths = last.ties.get(path, (path,))
            return all(tree.lies_in(p, later) and not tree.is_within(p, record.path) for p in paths)

        if self._is_declared is None and threads:
            changed = filter(is_later, last.changed_since(first) + last.changed_values(first))
            if not (paths := [path for path in changed if tree.leaf(path) != "training"]):
                return scans
            self._diagnostics.worked_ahead(record.name, paths, threads)
        elif not self._is_declared:
            return scans
        return [first, *(scan.with_parts_of(first, is_later) for scan in scans[1:])]


def _worker_threads() -> dict[threading.Thread, object]:
    return {
        thread: _run_time(thread)
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not _defining_module(getattr(thread, "_target", None) or thread).startswith(_NO_WORKERS)
    }


def _run_time(thread: threading.Thread) -> object:
    """The thread's scheduler counts. Two are equal only if it slept in between."""
    with suppress(OSError):
        counts = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()
        if counts != ["0", "0", "0"]:
            return counts
    return object()


def _defining_module(code: object) -> str:
    return f"{getattr(code, '__module__', '')}."
