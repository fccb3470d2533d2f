"""Large tensors of a state that a commit reads in pieces, with no whole copy in between."""

from functools import partial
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

    def raw(self, found: Found, where: KeyPath) -> _native.RawTensor | None:
        """None for a tensor that has to be given whole."""
        view, size = found.view, found.view.dense_bytes()
        lends = self._borrows and not self._native.saw_a_change
        if size < _LEAST_BYTES or found.tags is None or (view.device == "cpu" and not lends):
            return None
        order = order_of(view.shape, view.strides)
        strides = zip(view.shape, view.strides, dense_strides(view.shape, order), strict=True)
        if any(n > 1 and stride != dense * view.itemsize for n, stride, dense in strides):
            return None
        layout = found.tags[0], view.shape, order, found.tags[1]
        if view.device == "cpu":
            return self._native.borrowed(layout, view.address, size, Loan(found.array, where))
        flat = found.array.permute(order).reshape(-1).view(torch_backend.loaded().uint8)
        return self._native.fetched(layout, size, partial(_fetch, flat))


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
        return not self._has_moved and (self._tensor is None or self._version == self._version_now())

    def _place_now(self) -> tuple[int, int] | None:
        storage = self._tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def _version_now(self) -> int | None:
        return None if self._tensor.is_inference() else int(self._tensor._version)
