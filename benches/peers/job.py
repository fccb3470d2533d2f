"""The data of a workload. All of it is made off the clock."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from .workloads import MIB, Workload

Tensors: TypeAlias = dict[str, Any]


class States:
    """The continuation after any step: bf16 tensors of random words, no two of them equal."""

    def __init__(self, workload: Workload, step: int = 0) -> None:
        self.step = step
        self.names = {f"hidden_{i}": i for i in range(workload.state_tensors)}
        elements = workload.state_bytes // workload.state_tensors // 2
        self._words = np.random.default_rng(0).integers(1 << 16, size=elements, dtype="u2")

    def make(self, name: str, into: Any = None) -> Any:
        tensor = torch.empty(len(self._words), dtype=torch.bfloat16) if into is None else into
        number = self.step * len(self.names) + self.names[name]
        # Through NumPy: torch's threads would go on spinning into the commit.
        np.add(self._words, number, out=tensor.view(torch.uint16).numpy())
        return tensor

    def check(self, state: Mapping[str, Any]) -> None:
        if state.keys() != self.names.keys() or not all(
            tensor.dtype == torch.bfloat16
            and torch.equal(tensor.view(torch.int16), self.make(name).view(torch.int16))
            for name, tensor in state.items()
        ):
            raise RuntimeError("the resumed continuation differs from the saved one")


class Job:
    """It keeps no old data, so that the process grows only by what a saver takes."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        torch.manual_seed(0)
        self.states = States(workload)
        self.state: Tensors = {name: self.states.make(name) for name in self.states.names}
        self.new: dict[str, Tensors] = {}
        """The artifacts of the latest step, which the next step overwrites."""
        self.file = _make_file(folder / "file", workload.file_bytes)
        words = workload.artifact_bytes // workload.artifact_tensors // 4
        self._buffers = [
            {
                f"packed_{i}": torch.empty(words, dtype=torch.int32)
                for i in range(workload.artifact_tensors)
            }
            for _ in range(workload.artifacts)
        ]
        # So that the pages, and the code that fills them, are in the baseline of memory.
        self._make_artifacts(0)

    def advance(self, step: int) -> None:
        self.states.step = step if self.workload.state_changes else 0
        for name in self.state:
            reused = None if self.workload.replaces_state else self.state[name]
            self.state[name] = self.states.make(name, reused)
        self._make_artifacts(step)

    def _make_artifacts(self, step: int) -> None:
        for tensors in self._buffers:
            for tensor in tensors.values():
                tensor.random_(-(2**31), 2**31)
        self.new = dict(zip(self._names(step), self._buffers, strict=True))

    def check(self, state: Mapping[str, Any], artifacts: set[str]) -> None:
        """Raises unless a resume gave this continuation, bit for bit, and every artifact's name."""
        self.states.check(state)
        expected = {name for step in range(self.workload.steps) for name in self._names(step)}
        if artifacts != expected | ({self.file.name} if self.file else set()):
            raise RuntimeError("the resumed artifacts are not those that were saved")

    def _names(self, step: int) -> list[str]:
        return [f"layer_{step}_{i}" for i in range(self.workload.artifacts)]


def _make_file(path: Path, size: int) -> Path | None:
    if not size:
        return None
    block = os.urandom(MIB)
    with path.open("wb") as file:
        for offset in range(0, size, MIB):
            file.write((offset.to_bytes(8) + block[8:])[: size - offset])
        file.flush()
        os.fsync(file.fileno())
    return path
