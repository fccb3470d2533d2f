"""What a scan notes of one slot or one module."""

import enum
import inspect
from functools import cache
from typing import Any, NamedTuple

from ..._tensors import torch_backend
from ..._tensors.layout import span
from ..model import tensors, tree
from ..model.hooks import Hooks, hooks_of
from ..model.offloaders import file_stamp
from ..model.slot import Kind, Slot
from .fingerprints import differ, of_value

_SCALARS = frozenset({type(None), bool, int, float, str})


class SlotInfo(NamedTuple):
    """What a scan notes of a slot, apart from its fingerprint."""

    kind: Kind
    dtype: Any
    shape: Any
    note: str
    """What else belongs to its layout: a subclass, a sharding, or that it has no data."""
    strides: tuple[int, ...] | None
    """None unless it is a plain tensor in memory."""
    place: Any
    """Its device, or one of `OFFLOADED`."""
    address: int
    identity: int
    stamp: object
    """It changes with the tensor's version counter, or with its file."""
    size: int = 0
    """The bytes of its elements."""
    extent: int = 0
    """From `address` to the end of its last element, in bytes."""
    requires_grad: bool = False

    def layout(self) -> str:
        if self.dtype is None or self.note == tensors.NO_DATA:
            return self.note
        return "{} {} {}".format(*torch_backend.signature(self), self.note).rstrip()


class ModuleInfo(NamedTuple):
    cls: str
    identity: int
    hooks: Hooks
    attributes: dict[str, Any]
    """Each attribute that is no tensor, as a scalar, a `Simple` or an `Opaque`."""
    hidden: dict[str, tuple[int, int]]
    """The address and the length of each private object, and of each container."""
    slots: int
    """How many slots the module itself has in the scan."""
    signature: tuple[int, int] | None
    """The signature of its subtree, as `_native.Signatures` gives it."""


class Simple(NamedTuple):
    """An attribute that can be saved although it is no scalar."""

    text: str


class Opaque:
    """An attribute that cannot be saved. It is held, so that no other object gets its address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Opaque and other.value is self.value

    def __repr__(self) -> str:
        is_enum = isinstance(self.value, enum.Enum)
        return repr(self.value) if is_enum else f"a {type(self.value).__name__}"


def slot_info(slot: Slot) -> SlotInfo:
    outer, offloaded_to = slot.tensor, slot.offloaded_to()
    tensor = tensors.local(outer)
    if torch_backend.loaded().nn.parameter.is_lazy(tensor):
        return SlotInfo(slot.kind, None, None, tensors.NO_DATA, None, "meta", 0, id(outer), None)
    notes, strides, address, identity = [], None, 0, id(outer)
    stamp: object = None
    if offloaded_to is not None and tensor.is_meta:
        if (file := slot.file()) is not None:
            stamp = file_stamp(file)
        # Such a meta tensor may be made anew at any time, unless it is the key to a file.
        identity = identity if hasattr(slot._container(), "index") else 0
    elif not tensors.has_data(tensor):
        notes = [tensors.NO_DATA]
    elif tensors.is_plain(tensor):
        strides, address = tensor.stride(), tensors.address(tensor)
        stamp = tensors.version(tensor), tensors.version(outer)
    else:
        is_subclass = type(tensor).__module__ not in ("torch", "torch.nn.parameter")
        notes = [tree.class_name(type(tensor)) if is_subclass else str(tensor.layout)]
        inner = () if tensor.is_quantized else tensors.parts(tensor)
        stamp = [(part.data_ptr(), tensors.version(part)) for part in inner]
    if tensors.is_sharded(outer) and notes != [tensors.NO_DATA]:
        notes.append(f"of {list(outer.shape)} {list(map(str, outer.placements))}")
    shape = None if tensor.is_nested else tensor.shape
    dtype, place = None if shape is None else tensor.dtype, offloaded_to or str(tensor.device)
    size = 0 if notes[:1] == [tensors.NO_DATA] else tensor.numel() * tensor.itemsize
    extent = span(tensor.shape, strides) * tensor.itemsize if strides is not None else 0
    fields = " ".join(notes), strides, place, address, identity, stamp, size, extent
    return SlotInfo(slot.kind, dtype, shape, *fields, slot.registered().requires_grad)


def is_simple(value: Any) -> bool:
    """Whether an attribute with this value is saved."""
    torch, kind = torch_backend.loaded(), type(value)
    if kind in (tuple, list, torch.Size):
        return len(value) <= 4096 and all(map(is_simple, value))
    return kind in _SCALARS or kind is torch.dtype


def module_info(
    module: Any, attributes: dict[str, Any], slots: int, signature: tuple[int, int] | None
) -> ModuleInfo:
    for name, value in attributes.items():
        if type(value) not in _SCALARS:
            attributes[name] = Simple(repr(value)) if is_simple(value) else Opaque(value)
    own = vars(module)
    hidden = {
        name: (id(value), len(value) if isinstance(value, dict | list | set) else 0)
        for name in own.keys() - _not_hidden()
        if type(value := own[name]) not in _SCALARS
        and (name[0] == "_" or (isinstance(value, dict | set | list) and not is_simple(value)))
    }
    cls = tree.traits(module.__class__).name
    return ModuleInfo(cls, id(module), hooks_of(module), attributes, hidden, slots, signature)


@cache
def _not_hidden() -> frozenset[str]:
    """What torch and the offloaders keep in a module."""
    others = "_flat_weight_refs", "_flat_weights", "_hf_hook", "_keys", "_old_forward"
    return frozenset((*vars(torch_backend.loaded().nn.Module()), *others, "_original_forward_func"))


def attribute_differs(old: Any, new: Any, is_copy: bool) -> bool:
    if is_copy and type(old) is type(new) is Opaque:
        # In a copy of a module, every object is another one.
        return not _are_alike(old.value, new.value, depth=4)
    return old is not new and bool(old != new)


def _are_alike(a: Any, b: Any, depth: int) -> bool:
    if a is b or type(a) is not type(b) or not depth:
        return type(a) is type(b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_are_alike(a[k], b[k], depth - 1) for k in a)
    if isinstance(a, list | tuple):
        return _are_alike(dict(enumerate(a)), dict(enumerate(b)), depth)
    if torch_backend.is_tensor(a):
        return not differ(of_value(a), of_value(b))
    if hasattr(a, "__dict__") and not inspect.isfunction(a):
        return _are_alike(vars(a), vars(b), depth)
    return repr(a) == repr(b)
