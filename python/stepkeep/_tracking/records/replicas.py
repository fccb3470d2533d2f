"""Artifacts that only the first of several ranks stores, and that all of them read together."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._artifacts import Stored
from ..._tensors import torch_backend


class Broadcast(Mapping[str, Any]):
    """Stands for rank 0's artifacts. Every rank must read the same things in the same order."""

    def __init__(self, artifacts: Mapping[str, Stored], group: Any) -> None:
        self._artifacts, self._group = artifacts, group

    def __getitem__(self, name: str) -> "_Artifact":
        return _Artifact(self._artifacts[name] if self._group.rank() == 0 else None, self._group)

    def __iter__(self) -> Iterator[str]:
        return iter(self._artifacts)

    def __len__(self) -> int:
        return len(self._artifacts)

    def __contains__(self, name: object) -> bool:
        return name in self._artifacts


class _Artifact:
    """What a record needs of a `Stored`. The other ranks hold one tensor at a time."""

    def __init__(self, stored: Stored | None, group: Any) -> None:
        self._stored, self._group = stored, group
        self._tensors: dict[str, Any] = {}

    def read(self) -> Any:
        return self._share(self._stored and self._stored.read())

    def tensors(self) -> "_Artifact":
        if self._stored is not None:
            self._tensors = self._stored.tensors()
        return self

    def __getitem__(self, key: str) -> Any:
        torch, tensor = torch_backend.require(), self._tensors.get(key)
        dtype, shape = self._share(None if tensor is None else (tensor.dtype, tensor.shape))
        if tensor is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            # As bytes, since gloo lacks some dtypes.
            data = tensor.view(-1).view(torch.uint8)
            torch.distributed.broadcast(data, group=self._group, group_src=0)
        return tensor

    def _share(self, value: object) -> Any:
        box = [value]
        broadcast = torch_backend.require().distributed.broadcast_object_list
        broadcast(box, group=self._group, group_src=0, device="cpu")
        return box[0]
