"""Large tensors that are moved in pieces, with no whole copy in between."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import current_thread, main_thread
from typing import Any

from .. import _native
from .._errors import warn
from .._key_path import KeyPath, describe
from . import torch_backend
from .layout import Found, dense_strides, order_of

_LEAST_BYTES = 256 << 10
"""The library stores smaller tensors together, and copies them."""


class Streams:
    """Streams the tensors on accelerators and, with `borrows`, lends those in the host's memory."""

    def __init__(self, native: _native.Streams, borrows: bool) -> None:
        self._native, self._borrows = native, borrows and native.can_borrow
        if borrows and not self._borrows:
            warn(
                'snapshot="borrow" needs the Linux call process_vm_readv, which this system lacks '
                "or forbids, so the state is copied"
            )

    def of_state(self, found: Found, where: KeyPath) -> _native.RawTensor | None:
        """None for a tensor that has to be given whole."""
        view = found.view
        if view.device != "cpu":
            return self._fetched(found, order_of(view.shape, view.strides))
        if not self._borrows or self._native.saw_a_change:
            return None
        if (layout := _layout(found, order_of(view.shape, view.strides))) is None:
            return None
        loan, on_main = Loan(found.array, where), current_thread() is main_thread()
        return self._native.borrowed(layout, view.address, view.dense_bytes(), loan, on_main)

    def of_artifact(self, found: Found) -> _native.RawTensor | None:
        """None for a tensor that has to be given whole."""
        row_major = list(range(len(found.view.shape)))
        return None if found.view.device == "cpu" else self._fetched(found, row_major)

    def _fetched(self, found: Found, order: list[int]) -> _native.RawTensor | None:
        if (layout := _layout(found, order)) is None:
            return None
        flat = _bytes_of(found.array, order)
        return self._native.fetched(layout, found.view.dense_bytes(), partial(_fetch, flat))


def _layout(found: Found, order: list[int]) -> object:
    """As the native module takes it. None unless the array is large, and dense in `order`."""
    view = found.view
    if view.dense_bytes() < _LEAST_BYTES or found.tags is None:
        return None
    strides = zip(view.shape, view.strides, dense_strides(view.shape, order), strict=True)
    if any(n > 1 and stride != dense * view.itemsize for n, stride, dense in strides):
        return None
    return found.tags[0], view.shape, order, found.tags[1]


def _bytes_of(dense: Any, order: Sequence[int]) -> Any:
    return dense.permute(order).view(-1).view(torch_backend.loaded().uint8)


def writer(dense: Any, order: Sequence[int]) -> Callable[[int, bytearray], object]:
    """Stores a piece of an accelerator's tensor, given its offset."""
    torch, flat = torch_backend.loaded(), _bytes_of(dense, order)

    def write(offset: int, piece: bytearray) -> None:
        flat[offset : offset + len(piece)].copy_(torch.frombuffer(piece, dtype=flat.dtype))

    return write


def _fetch(flat: Any, offset: int, size: int) -> tuple[Any, Any]:
    """A piece of an accelerator's tensor in the host's memory, as a buffer and its owner."""
    empty = partial(torch_backend.loaded().empty, size, dtype=flat.dtype, device="cpu")
    try:
        # torch keeps freed pinned memory, so the same few pieces are used again and again.
        piece = empty(pin_memory=flat.is_cuda)
    except RuntimeError:
        piece = empty()
    piece.copy_(flat[offset : offset + size])
    return torch_backend.memory_of(piece), piece


class Loan:
    """Keeps a borrowed array's memory alive, and tells whether torch has changed or moved it.

    The commit's threads call it. NumPy counts no changes, nor does torch in inference mode.
    """

    def __init__(self, array: Any, where: KeyPath) -> None:
        self._where, self._has_moved = where, False
        self._array: Any = None
        self._tensor: Any = None
        if torch_backend.is_tensor(array):
            # It shares the counter of changes, and keeps that when it lets go of the memory.
            self._tensor = array.detach()
            self._place, self._version = self._place_now(), self._version_now()
        else:
            self._array = array

    def name(self) -> str:
        return describe(self._where)

    def release(self) -> None:
        self._array = None
        if self._tensor is not None and self._place is not None:
            self._has_moved, self._place = self._place != self._place_now(), None
            if self._version is None:
                self._tensor = None
            else:
                self._tensor.data = self._tensor.new_empty(0)

    def is_intact(self) -> bool:
        self.release()
        is_unwritten = self._tensor is None or self._version == self._version_now()
        return is_unwritten and not self._has_moved

    def _place_now(self) -> tuple[int, int] | None:
        storage = self._tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def _version_now(self) -> int | None:
        return None if self._tensor.is_inference() else int(self._tensor._version)
