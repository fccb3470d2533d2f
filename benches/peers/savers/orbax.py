"""Orbax's `CheckpointManager` on local paths. It writes everything at every step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import torch

from ..job import Job
from ..workloads import KEEP_LAST
from . import Resumed, Saver


class Orbax(Saver):
    """It gets NumPy arrays, which it saves with less overhead than JAX's.

    By default it copies every array first. With `copies=False` it copies none, and in the
    background the loop then copies the continuation, the only part that will change, into
    memory that it reuses.
    """

    def __init__(self, root: Path, job: Job, *, background: bool, copies: bool) -> None:
        super().__init__(root, job)
        self._background, self._copies = background, copies
        self._manager = self._open()
        self._artifacts: dict[str, Any] = {}
        self._staged: dict[str, Any] = {}

    def _open(self) -> Any:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=KEEP_LAST,
            enable_async_checkpointing=self._background,
            enable_background_delete=True,
        )
        arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=self._copies)
        registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, arrays))
        # Compressing is slower than writing.
        handler = ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry)
        return ocp.CheckpointManager(self.root, options=options, item_handlers=handler)

    def prepare(self) -> None:
        for name, tensors in self.job.new.items():
            self._artifacts[name] = {key: tensor.numpy().copy() for key, tensor in tensors.items()}

    def commit(self, step: int) -> None:
        state = {
            name: tensor.view(torch.int16).numpy().view(jnp.bfloat16)
            for name, tensor in self.job.state.items()
        }
        if self._background and not self._copies:
            self._staged = self._staged or {k: np.empty_like(a) for k, a in state.items()}
            for name, array in state.items():
                np.copyto(self._staged[name], array)
            state = self._staged
        tree = {"state": state, "artifacts": self._artifacts}
        self._manager.save(step, args=ocp.args.PyTreeSave(tree))

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def close(self) -> None:
        self._manager.close()
        self._staged = {}

    @contextmanager
    def resume(self) -> Iterator[Resumed]:
        with self._open() as manager:
            tree = manager.restore(manager.latest_step(), args=ocp.args.PyTreeRestore())
        bits = {name: np.array(array).view(np.int16) for name, array in tree["state"].items()}
        state = {name: torch.from_numpy(array).view(torch.bfloat16) for name, array in bits.items()}
        yield state, set(tree["artifacts"])
