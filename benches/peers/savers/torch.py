"""`torch.save` and torch's distributed checkpoint. Both write everything at every step."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from ..job import Job, Tensors
from ..workloads import KEEP_LAST
from . import Resumed, Saver, fsync, write_atomically

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class Everything(Saver):
    def __init__(self, root: Path, job: Job) -> None:
        super().__init__(root, job)
        # Loading never checks them, so they only cost time. It holds for this thread alone.
        torch.serialization.set_crc32_options(False)
        self.artifacts: dict[str, Tensors] = {}
        self.tree = {"state": job.state, "artifacts": self.artifacts}

    def prepare(self) -> None:
        for name, tensors in self.job.new.items():
            self.artifacts[name] = {key: tensor.clone() for key, tensor in tensors.items()}

    def path(self, step: int) -> Path:
        return self.root / f"step-{step}"


class TorchSave(Everything):
    def commit(self, step: int) -> None:
        write_atomically(self.path(step), lambda path: torch.save(self.tree, path))
        fsync(self.root)
        if step >= KEEP_LAST:
            self.path(step - KEEP_LAST).unlink()

    @contextmanager
    def resume(self) -> Iterator[Resumed]:
        tree = torch.load(self.path(self.job.workload.steps - 1), mmap=True)
        yield tree["state"], set(tree["artifacts"])


class Distributed(Everything):
    def commit(self, step: int) -> None:
        dcp.save(self.tree, storage_writer=self.writer(step), no_dist=True)
        self.retire(step)

    def writer(self, step: int) -> Any:
        threads = min(8, len(os.sched_getaffinity(0)))
        return dcp.FileSystemWriter(self.path(step), sync_files=True, thread_count=threads)

    def retire(self, step: int) -> None:
        if step >= KEEP_LAST:
            shutil.rmtree(self.path(step - KEEP_LAST))

    @contextmanager
    def resume(self) -> Iterator[Resumed]:
        reader = dcp.FileSystemReader(self.path(self.job.workload.steps - 1))
        states = self.job.states
        tree = {"state": {name: states.make(name).zero_() for name in states.names}}
        dcp.load(tree, storage_reader=reader, no_dist=True)
        keys = [key.split(".") for key in reader.read_metadata().state_dict_metadata]
        yield tree["state"], {key[1] for key in keys if key[0] == "artifacts"}


class DistributedAsync(Distributed):
    """By default every save stages into fresh memory. A stager that is kept reuses its copies."""

    def __init__(self, root: Path, job: Job, *, keep_stager: bool = False) -> None:
        super().__init__(root, job)
        on_the_cpu = StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
        self._stager = DefaultStager(on_the_cpu) if keep_stager else None

    def commit(self, step: int) -> None:
        self._step = step
        self._written = dcp.async_save(
            self.tree, storage_writer=self.writer(step), async_stager=self._stager, no_dist=True
        )

    def wait(self) -> None:
        self._written.result()
        self.retire(self._step)

    def close(self) -> None:
        if self._stager is not None:
            self._stager.close()
