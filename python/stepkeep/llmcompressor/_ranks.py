"""What a job's ranks tell one another, and how another number of them takes their batches over."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import stepkeep

from .._plugin import data_digest
from ._carried import carries

_RESUME_TIMEOUT = timedelta(hours=3)
"""Ranks wait for one another while they verify and fetch a checkpoint."""


class Ranks:
    """A job with no process group is one rank, and needs no keywords."""

    def __init__(self, host: SimpleNamespace) -> None:
        self._host, self._group = host, None
        if host.distributed.is_initialized():
            self._group = host.distributed.new_group(backend="gloo", timeout=_RESUME_TIMEOUT)
        self._counts: list[int] = []
        """How many batches each rank's loader gives."""

    @property
    def is_distributed(self) -> bool:
        return self._group is not None

    def run_keywords(self) -> dict[str, Any]:
        if self._group is None:
            return {}
        # Only rank 0 has the weights in its identity, and a new rank may take after that one.
        per_rank = ["batches", "data", *(["weights"] if self._group.rank() else [])]
        return {"group": self._group, "reshard": self._reshard, "per_rank": per_rank}

    def identity_of(self, batches: Sequence[str | None]) -> dict[str, Any]:
        """Takes the digests of this rank's batches. All ranks' together may never change."""
        identity = {"batches": data_digest(batches)}
        if self._group is not None:
            each = self.gather(batches)
            self._counts = [len(own) for own in each]
            identity["all_batches"] = data_digest(sorted(str(d) for own in each for d in own))
        return identity

    def gather(self, own: Any) -> list[Any]:
        if self._group is None:
            return [own]
        each = [None] * self._group.size()
        self._host.distributed.all_gather_object(each, own, group=self._group)
        return each

    def wait(self) -> None:
        """Offloaded weights are shared, so no rank may write while another reads them."""
        if self._group is not None:
            self._host.distributed.barrier()

    def _reshard(
        self, old: Sequence[stepkeep.Snapshot], rank: int, size: int
    ) -> tuple[Any, Mapping[str, stepkeep.Artifact]]:
        if any(carries(each.cursor - 1) in each.artifacts for each in old):
            raise stepkeep.Invalid(
                "the checkpoint holds AutoRoundModifier's inputs or an observer's statistics, "
                "which cannot be divided among another number of ranks; resume with the number of "
                f"ranks that the job had, {len(old)}"
            )
        shared = ("observers", "quantized_inputs")
        split = stepkeep.split_batches("activations", shared=shared, counts=self._counts)
        state, artifacts = split(old, rank, size)
        self._onload_here(state.get("activations"))
        return state, artifacts

    def _onload_here(self, value: Any) -> None:
        """Each cached tensor names the GPU of the rank that made it."""
        if isinstance(value, self._host.IntermediateValue) and value.device is not None:
            value.device = self._host.get_main_device()
        elif is_dataclass(value):
            self._onload_here([getattr(value, field.name) for field in fields(value)])
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._onload_here(item)
