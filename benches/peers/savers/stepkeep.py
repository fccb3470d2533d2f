"""stepkeep's plain loop, with its defaults."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import seaweed
import stepkeep

from ..job import Job
from ..workloads import KEEP_LAST
from . import Resumed, Saver


class Stepkeep(Saver):
    """The keywords go to `stepkeep.Run`."""

    def __init__(self, root: Path, job: Job, **keywords: Any) -> None:
        super().__init__(root, job)
        self._keywords: dict[str, Any] = keywords | {
            "steps": job.workload.steps,
            "keep_last": KEEP_LAST,
            "staging_bytes": job.workload.staging_bytes,
        }
        self._run = stepkeep.Run(root, on_event=self._count, **self._keywords)
        self._loop = self._steps()
        next(self._loop)

    def _steps(self) -> Iterator[None]:
        """It yields where a user's loop does its work, so all else in it is on the clock."""
        with self._run as run:
            for step in run:
                yield
                run.state["hidden"] = self.job.state
                run.artifacts.update(self.job.new)
                if self.job.file and step.index == 0:
                    run.artifacts[self.job.file.name] = self.job.file

    def _count(self, event: stepkeep.Event) -> None:
        if event.name == "checkpoint_committed":
            self.reported_bytes = (self.reported_bytes or 0) + event.detail["bytes_written"]
        if event.name == "checkpoint_mirrored":
            self.uploaded_bytes = (self.uploaded_bytes or 0) + event.detail["bytes_uploaded"]

    def commit(self, step: int) -> None:
        # The last one always blocks, and closes the run.
        next(self._loop, None)

    def wait(self) -> None:
        self._run.flush()

    @contextmanager
    def resume(self) -> Iterator[Resumed]:
        with stepkeep.Run(self.root, resume="required", **self._keywords) as run:
            yield run.state["hidden"], set(run.artifacts)
            # Off the clock.
            for name, saved in self.job.new.items():
                stored = run.artifacts[name].tensors()
                if not all(tensor.equal(stored[key]) for key, tensor in saved.items()):
                    raise RuntimeError(f"the artifact {name} differs from the saved one")


class Pausing(Stepkeep):
    """Each step lasts a second, and longer if the mirror needs it to take every generation."""

    def __init__(self, root: Path, job: Job, mirrors: bool, **keywords: Any) -> None:
        self._mirror = f"s3://{seaweed.BUCKET}/dense" if mirrors else None
        super().__init__(root, job, mirror=self._mirror, **keywords)

    def prepare(self) -> None:
        time.sleep(1)
        while self._mirror and self._run.mirrored < self._run.cursor:
            time.sleep(0.05)
