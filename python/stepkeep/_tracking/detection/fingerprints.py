"""Fingerprints of tensors, cheap enough to take for a whole model at every boundary."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from ... import _native
from ..._tensors import torch_backend
from ..model import serialization, tensors

Fingerprint: TypeAlias = tuple[int, int, int]
"""Digests of a window in the middle, of scattered elements, and of all. 0 means not taken.

Elements count in row-major order, so neither strides nor the device nor an offloader matter."""

WHOLE_BYTES = 64 << 20
"""How much of a model, from its smallest tensors up, is hashed whole."""

_GATHER_BYTES = 16 << 20
_NOT_TAKEN = (0, 0, 0, 0)


def differ(a: Sequence[int], b: Sequence[int]) -> bool:
    return a != b and any(x and y and x != y for x, y in zip(a, b, strict=True))


def are_equal(a: Fingerprint, b: Fingerprint) -> bool:
    """Whether every byte is known to be the same."""
    return a[2] == b[2] != 0


def combine(parts: Sequence[Fingerprint]) -> Fingerprint:
    def column(position: int) -> int:
        digests = [part[position] for part in parts]
        return sum(d * (2 * i + 1) for i, d in enumerate(digests)) % 2**64 if all(digests) else 0

    return column(0), column(1), column(2)


def of_value(value: Any, *, is_extra: bool = False) -> Fingerprint:
    if is_extra:
        return (serialization.digest(value, "the extra state"),) * 3
    batch = Batch()
    for part in tensors.parts(value):
        if part.numel():
            batch.add(part, whole=part.nbytes <= WHOLE_BYTES >> 6)
    return combine(batch.finish())


class Batch:
    """Takes many fingerprints with few native calls, and few waits for a device."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int, int, int]] = []
        """Three for each tensor, as `_native.digests` takes them."""
        self._alive: list[Any] = []
        """What the runs point into."""
        self._digests: list[int] = []
        self._gathered: dict[Any, list[tuple[int, Any]]] = {}
        """By device: bytes that are still to come to the host, each with its run's position."""
        self._gathered_bytes = 0

    def add(self, tensor: Any, *, whole: bool) -> None:
        """Adds a plain tensor that is not empty."""
        # Unlike the tensor, this keeps the memory if another thread assigns to `.data`.
        tensor = tensor.detach()
        is_dense = tensor.is_cpu and tensor.is_contiguous() and tensor.itemsize <= 8
        if is_dense and not (tensor.is_conj() or tensor.is_neg()):
            self._alive.append(tensor)
            address, size = tensor.data_ptr(), tensor.itemsize
            for first, step, count in _native.samples(tensor.numel(), whole):
                self._runs.append((address + first * size, size, count, step))
        else:
            self.add_copy(tensor, whole=whole)

    def add_copy(
        self, tensor: Any, *, whole: bool, scattered: bool = True, dtype: Any = None
    ) -> None:
        """Like `add`, but copies the samples, cast to `dtype`, and does not hold the tensor."""
        torch = torch_backend.loaded()
        tensor = tensor.detach().resolve_conj().resolve_neg()
        source = tensors.bits(tensor)

        def take(start: int, step: int, length: int) -> Any:
            if step > 1:
                taken = source.take(_positions(step, source.device))
            elif source.is_contiguous():
                taken = source.view(-1)[start : start + length]
                taken = taken.clone(memory_format=torch.contiguous_format)
            else:
                taken = source.take(torch.arange(start, start + length, device=source.device))
            return taken.view(tensor.dtype).to(dtype or tensor.dtype).view(torch.uint8)

        window, spread, every = _native.samples(tensor.numel(), whole)
        for elements in (window, spread, every):
            if elements[2] and (scattered or elements is not spread):
                taken = take(*elements)
                self._gathered.setdefault(taken.device, []).append((len(self._runs), taken))
                self._gathered_bytes += taken.nbytes
            self._runs.append(_NOT_TAKEN)
        if self._gathered_bytes > _GATHER_BYTES:
            self._hash()

    def finish(self) -> list[Fingerprint]:
        """Returns one fingerprint for each tensor, in order."""
        self._hash()
        digests = iter(self._digests)
        triples = zip(digests, digests, digests, strict=True)
        return [triple if triple[0] else (triple[2],) * 3 for triple in triples]

    def _hash(self) -> None:
        hosts = []
        for pieces in self._gathered.values():
            hosts.append(torch_backend.loaded().cat([piece for _, piece in pieces]).cpu())
            address = hosts[-1].data_ptr()
            for position, piece in pieces:
                self._runs[position] = (address, 1, piece.nbytes, 1)
                address += piece.nbytes
        self._digests += _native.digests(self._runs)
        self._runs, self._alive, self._gathered, self._gathered_bytes = [], [], {}, 0


@lru_cache(maxsize=256)
def _positions(step: int, device: Any) -> Any:
    return torch_backend.loaded().tensor(_native.positions(step), device=device)
