"""torch tensors to raw ones and back. torch is imported only to restore one."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from .._arguments import wrong
from .._errors import DeviceError, Error
from .._key_path import KeyPath, refuse, type_name
from .._native import RawTensor
from . import numpy_backend
from .layout import Found, View, dense_strides, order_of, span

DeviceFor: TypeAlias = Callable[[str], str]
"""Gives the device to which a resume moves what the checkpoint had on another."""

_DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "complex128": "C128",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float4_e2m1fn_x2": "F4",
}
_NAMES = {stored: name for name, stored in _DTYPES.items()}
_GONE = 'if that device is gone, resume with device_check="any"'


def loaded() -> Any:
    """torch if the program has imported it, and otherwise None: then no value can be a tensor."""
    return sys.modules.get("torch")


def require() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise Error(f"the checkpoint holds torch data, which needs torch: {error}") from error


def uses_cuda() -> bool:
    """Whether torch has initialised NVIDIA's driver. `torch.cuda` also serves AMD's."""
    torch = loaded()
    return bool(torch and torch.cuda.is_initialized() and not torch.version.hip)


def device_count(kind: str) -> int | None:
    """How many devices of this kind torch has. None if the tag names no hardware of torch's."""
    if kind in ("meta", numpy_backend.DEVICE):
        return None
    if (backend := getattr(require(), kind, None)) is None:
        return 0
    return backend.device_count() if hasattr(backend, "device_count") else None


def check_device(device: object) -> None:
    """Refuses what names no device. Whether this machine has it shows when a tensor moves."""
    if (torch := loaded()) is None or device is None:
        return
    # `Tensor.to` takes these too.
    if type(device) not in (int, type) and not isinstance(device, torch.dtype | torch.Tensor):
        try:
            torch.device(device)
        except (RuntimeError, TypeError, ValueError):
            raise wrong("device", 'like "cpu" or "cuda:0"', device) from None


def accelerators() -> list[str]:
    """The kinds of device that this process has initialised, by their names in `torch`."""
    if (torch := loaded()) is None:
        return []
    known = [kind for kind in ("cuda", "xpu") if hasattr(torch, kind)]
    kinds = [kind for kind in known if getattr(torch, kind).is_initialized()]
    # MPS does not say whether it is in use, but its memory does.
    has_mps = torch.backends.mps.is_available() and not torch.mps._is_in_bad_fork()
    return [*kinds, "mps"] if has_mps and torch.mps.driver_allocated_memory() else kinds


def synchronize() -> None:
    """Waits for every stream of every device that this process has used.

    A copy to the host waits only for the current stream, and host memory may itself be the target
    of a `non_blocking` copy. Waiting on an unused GPU would create a context there.
    """
    torch = loaded()
    for kind in accelerators():
        if kind == "mps":
            torch.mps.synchronize()
            continue
        backend = getattr(torch, kind)
        is_used = torch._C._cuda_hasPrimaryContext if kind == "cuda" else backend.memory_reserved
        for index in filter(is_used, range(backend.device_count())):
            backend.synchronize(index)


def is_tensor(value: object) -> bool:
    torch = loaded()
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def signature(tensor: Any) -> tuple[str, list[int]]:
    """The dtype and the shape as they are stored."""
    name, shape = dtype_name(tensor.dtype), list(tensor.shape)
    if _DTYPES.get(name) == "F4" and shape:
        # torch counts pairs.
        shape[-1] *= 2
    return _DTYPES.get(name, name), shape


def order(tensor: Any) -> list[int]:
    return order_of(tensor.shape, tensor.stride())


def plain(tensor: Any) -> RawTensor | None:
    """Converts a contiguous CPU tensor at a tenth of the cost of `find`. None for any other."""
    torch = loaded()
    if torch is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    dtype, address = _plain_dtype(tensor.dtype), tensor.data_ptr()
    if dtype is None or not address or not tensor.nbytes:
        return None
    if is_truncated(tensor, tensor.nbytes):
        return None
    return RawTensor.at(dtype, tensor.shape, address, tensor.nbytes, tensor.detach())


def is_truncated(tensor: Any, size: int) -> bool:
    """Whether its storage was released or shrunk, as offloaders do, so that reading would crash."""
    end = tensor.storage_offset() * tensor.itemsize + size
    return bool(end > tensor.untyped_storage().nbytes())


@cache
def _plain_dtype(dtype: object) -> str | None:
    stored = _DTYPES.get(dtype_name(dtype))
    return None if stored == "F4" else stored


def find(tensor: Any, where: KeyPath) -> Found:
    """Checks that a tensor can be stored, without reading it."""
    torch = loaded()
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise refuse(where, f"is a {type_name(tensor)}; give its data as a plain tensor")
    if tensor.is_meta:
        raise refuse(where, "is a meta tensor, which has no data; load it first, or leave it out")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise refuse(where, "is a sparse or nested tensor; give its parts as dense ones")
    dtype, shape = signature(tensor)
    if dtype not in _NAMES or (dtype == "F4" and not (shape and tensor.is_contiguous())):
        parts = "its int_repr() and its scales" if tensor.is_quantized else "it viewed as uint8"
        raise refuse(where, f"is a {tensor.dtype} tensor, which cannot be stored; give {parts}")
    if tensor.numel() and is_truncated(
        tensor, span(tensor.shape, tensor.stride()) * tensor.itemsize
    ):
        why = "is a tensor whose storage was released or shrunk, as offloading does"
        raise refuse(where, f"{why}; load it first, or leave it out")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    size, device = tensor.element_size(), str(tensor.device)
    strides = tuple(stride * size for stride in tensor.stride())
    view = View(device, tensor.data_ptr(), dtype, tuple(tensor.shape), strides, size)
    view.check_size(where)

    def raw() -> RawTensor:
        # With one dimension, there is no order in memory to keep.
        if tensor.dim() < 2 and (found := plain(tensor)) is not None:
            return found
        dimensions = list(range(tensor.dim())) if dtype == "F4" else order(tensor)
        # As bytes, for the reason that `empty_on` gives.
        dense = tensor.view(torch.uint8) if dtype == "F4" else tensor.permute(dimensions)
        if device == "cpu":
            dense = dense.contiguous()
        else:
            # Not pinned: torch would never give that memory back.
            dense = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
        # Both are kept alive, so that no later tensor can have the same view.
        return RawTensor(dtype, shape, dimensions, device, memory_of(dense), (dense, tensor))

    return Found(view, raw, tensor, None if dtype == "F4" else (dtype, device))


def empty(dtype: str, shape: Sequence[int], order: Sequence[int]) -> tuple[Any, Any]:
    """A new tensor on the CPU, and its memory."""
    tensor = empty_on("cpu", dtype, shape, order)
    return tensor, memory_of(tensor)


def empty_on(device: str, dtype: str, shape: Sequence[int], order: Sequence[int]) -> Any:
    torch, sizes = require(), list(shape)
    if (kind := getattr(torch, _NAMES.get(dtype, ""), None)) is None:
        raise Error(f"torch {torch.__version__} has no dtype for {dtype}; upgrade torch")
    if dtype == "F4":
        # Under deterministic algorithms torch fills each new tensor, which it cannot do for FP4.
        kind, sizes[-1] = torch.uint8, sizes[-1] // 2
    # Out of inference mode, so that it can be changed in place wherever the loop goes on.
    with torch.inference_mode(False):
        return torch.empty_strided(sizes, dense_strides(sizes, order), dtype=kind, device=device)


def build(raw: RawTensor, device: object = None) -> Any:
    """A tensor with memory of its own, on `device` or else where it was."""
    if raw.array is None:
        raw.move_into(*empty(raw.dtype, raw.shape, raw.order))
    torch, target = loaded(), raw.device if device is None else device
    with torch.inference_mode(False):
        try:
            tensor = raw.array.to(target)
            if raw.dtype == "F4":
                tensor = tensor.view(getattr(torch, _NAMES["F4"]))
        # The class depends on the kind of device, and on how torch was built.
        except Exception as error:
            advice = _GONE if device is None else 'pass another, such as device="cpu"'
            raise cannot_restore("a tensor", target, error, advice) from error
    raw.release()
    return tensor


def cannot_restore(what: str, device: object, error: Exception, advice: str = _GONE) -> Error:
    return DeviceError(f"cannot restore {what} to {device}: {error}; {advice}")


def memory_of(dense: Any) -> Any:
    """The bytes of a dense CPU tensor. `.numpy()` would need NumPy, and forbids later resizing."""
    size = dense.numel() * dense.element_size()
    if size == 0:
        return bytearray()
    return memoryview((ctypes.c_ubyte * size).from_address(dense.data_ptr())).cast("B")
