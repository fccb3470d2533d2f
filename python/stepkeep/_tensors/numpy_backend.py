"""NumPy arrays to raw tensors and back. NumPy is imported only to restore one."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from .._errors import Error, Invalid
from .._key_path import KeyPath, refuse, type_name
from .._native import RawTensor
from .layout import Found, View, inverse, order_of

DEVICE = "numpy"
"""The device tag that tells an array from a torch tensor."""

_DTYPES = {
    "|b1": "BOOL",
    "|u1": "U8",
    "|i1": "I8",
    "<u2": "U16",
    "<i2": "I16",
    "<u4": "U32",
    "<i4": "I32",
    "<u8": "U64",
    "<i8": "I64",
    "<f2": "F16",
    "<f4": "F32",
    "<f8": "F64",
    "<c8": "C64",
    "<c16": "C128",
}
_CODES = {stored: code for code, stored in _DTYPES.items()}


def loaded() -> Any:
    """NumPy if the program has imported it, and otherwise None."""
    return sys.modules.get("numpy")


def require() -> Any:
    try:
        return importlib.import_module("numpy")
    except ImportError as error:
        raise Error(f"the checkpoint holds NumPy data, which needs NumPy: {error}") from error


def is_array(value: object) -> bool:
    numpy = loaded()
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_plain(array: Any) -> bool:
    """Whether the format has this array's dtype."""
    return array.dtype.str in _DTYPES and array.dtype.kind != "V"


def describe_dtype(dtype: Any, where: KeyPath) -> object:
    """A description of a dtype that the format lacks: text, dates, records, big-endian."""
    formats = loaded().lib.format
    if not dtype.hasobject and dtype.kind != "T":
        description = formats.dtype_to_descr(dtype)
        if formats.descr_to_dtype(description) == dtype:
            return description
    raise refuse(where, f"is an array of {dtype}, which cannot be stored; convert it with tolist()")


def find(array: Any, where: KeyPath) -> Found:
    """Checks an array. If the format lacks its dtype, it becomes bytes in one more dimension."""
    numpy = loaded()
    if type(array) is not numpy.ndarray:
        raise refuse(where, f"is a {type_name(array)}; give its data as a plain array")
    address = array.__array_interface__["data"][0]
    view = View("cpu", address, str(array.dtype), array.shape, array.strides, array.itemsize)
    view.check_size(where)

    def raw() -> RawTensor:
        dtype, shape = _DTYPES.get(array.dtype.str, ""), list(array.shape)
        order = order_of(shape, array.strides)
        dense = numpy.ascontiguousarray(array.transpose(order))
        if not is_plain(array):
            dtype, shape, order = "U8", [*shape, array.itemsize], [*order, array.ndim]
        return RawTensor(dtype, shape, order, DEVICE, _memory(dense), array)

    return Found(view, raw, array, (_DTYPES[array.dtype.str], DEVICE) if is_plain(array) else None)


def empty(dtype: Any, shape: Sequence[int], order: Sequence[int]) -> tuple[Any, Any]:
    """A new array and its memory. `dtype` is a stored one's name, or NumPy's own."""
    numpy = require()
    if isinstance(dtype, str):
        if dtype not in _CODES:
            raise Invalid(f"NumPy has no dtype for {dtype}; read it with torch")
        dtype = _CODES[dtype]
    # `empty_like` copies the layout of an array that is never written, and so costs no memory.
    pattern = numpy.empty([shape[d] for d in order], dtype).transpose(inverse(order))
    array = numpy.empty_like(pattern)
    return array, _memory(array.transpose(order))


def build(raw: RawTensor, description: object = None) -> Any:
    """A writable array with memory of its own."""
    if description is not None:
        dtype = require().lib.format.descr_to_dtype(description)
        raw.move_into(*empty(dtype, raw.shape[:-1], raw.order[:-1]))
    elif raw.array is None:
        raw.move_into(*empty(raw.dtype, raw.shape, raw.order))
    array = raw.array
    raw.release()
    return array


def _memory(dense: Any) -> Any:
    return dense.reshape(-1).view("u1") if dense.nbytes else bytearray()
