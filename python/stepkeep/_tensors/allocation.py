"""Makes the arrays that the native module reads stored data into."""

import importlib.util
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from . import numpy_backend, streams, torch_backend


def backend_of(device: str) -> ModuleType:
    """The backend that restores a state's tensor with this device tag."""
    # A tensor that Rust wrote belongs to no framework.
    lacks_torch = torch_backend.loaded() is None and importlib.util.find_spec("torch") is None
    return numpy_backend if device == numpy_backend.DEVICE or lacks_torch else torch_backend


def allocate(
    backend: ModuleType | None, dtype: str, shape: Sequence[int], order: Sequence[int], device: str
) -> tuple[Any, Any] | None:
    """A new array and its memory. None leaves any error to `build`, whose caller knows the name."""
    try:
        made: tuple[Any, Any] = (backend or backend_of(device)).empty(dtype, shape, order)
    except Exception:
        return None
    return made


def for_resume(
    dtype: str, shape: Sequence[int], order: Sequence[int], device: str
) -> tuple[Any, Any] | None:
    """Like `allocate`, but a tensor of an accelerator is made there, and is written in pieces."""
    if _is_on_host(device) or backend_of(device) is numpy_backend:
        return allocate(None, dtype, shape, order, device)
    try:
        tensor = torch_backend.empty_on(device, dtype, shape, order)
        return tensor, streams.writer(tensor, order)
    except Exception:
        return None


def _is_on_host(device: str) -> bool:
    return device in ("cpu", numpy_backend.DEVICE)
