"""How a strided array lies in memory, for NumPy and torch alike."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._key_path import KeyPath, refuse
from .._native import RawTensor


class View(NamedTuple):
    """The memory that an array covers. Arrays with equal views are stored as one."""

    device: str
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int

    def extent(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        spans = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
        return self.address + below, self.address + above + self.itemsize

    def dense_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def check_size(self, where: KeyPath) -> None:
        """Refuses an expanded view whose dense copy could never be made."""
        size = self.dense_bytes()
        if 0 in self.strides and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            why = f"is expanded to {size} bytes, more than this machine's memory"
            raise refuse(where, f"{why}; give it as it was before it was expanded")


class Found(NamedTuple):
    """An array that can be stored."""

    view: View
    raw: Callable[[], RawTensor]
    """Makes the raw tensor. That may copy, so it is called once for each view."""
    array: Any
    """What `view` describes."""
    tags: tuple[str, str] | None
    """Its stored dtype and device tag. None if it is stored in another shape than its own."""


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, outermost in memory first."""
    if 0 in shape or 0 in strides:
        return list(range(len(shape)))
    # A dimension of length 1 shares its stride with the one just outside it.
    return sorted(range(len(shape)), key=lambda d: (-abs(strides[d]), shape[d] == 1))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """The strides, in elements, of a dense array whose dimensions lie in this order."""
    strides, stride = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = stride
        stride *= max(shape[dimension], 1)
    return strides
