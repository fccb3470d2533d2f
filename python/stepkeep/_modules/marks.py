"""What a survey notes of one slot or one module."""

import enum
from typing import Any, NamedTuple

from .. import _torch
from . import tensors, tree
from .offloaders import file_stamp
from .slot import Kind, Slot

_SCALARS = frozenset({type(None), bool, int, float, str})


class Mark(NamedTuple):
    """What a survey notes of a slot, apart from its fingerprint."""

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
    """Of its elements, in bytes."""
    extent: int = 0
    """From `address` to the end of its last element, in bytes."""
    requires_grad: bool = False

    def layout(self) -> str:
        if self.dtype is None or self.note == tensors.NO_DATA:
            return self.note
        return "{} {} {}".format(*_torch.signature(self), self.note).rstrip()


class ModuleMark(NamedTuple):
    cls: str
    identity: int
    hooks: int
    """How many forward hooks it has, with a `forward` of its own counted as one."""
    attributes: dict[str, Any]
    """Of each that is no tensor: a scalar, a `Simple` or an `Opaque`."""
    slots: int
    """How many marks its own slots have."""
    signature: tuple[int, int] | None
    """Of its subtree, as `_native.Signatures` gives it."""


class Simple(NamedTuple):
    """An attribute that can be saved although it is no scalar."""

    text: str


class Opaque(NamedTuple):
    """An attribute that cannot be saved."""

    cls: type
    identity: int


def mark_of(slot: Slot) -> Mark:
    outer, offloaded_to = slot.tensor, slot.offloaded_to()
    tensor = tensors.local(outer)
    if _torch.loaded().nn.parameter.is_lazy(tensor):
        return Mark(slot.kind, None, None, tensors.NO_DATA, None, "meta", 0, id(outer), None)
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
    extent = tensors.span(tensor.shape, strides) * tensor.itemsize if strides is not None else 0
    fields = " ".join(notes), strides, place, address, identity, stamp, size, extent
    return Mark(slot.kind, dtype, shape, *fields, slot.registered().requires_grad)


def is_simple(value: Any) -> bool:
    """Whether an attribute with this value is saved."""
    torch, kind = _torch.loaded(), type(value)
    if kind in (tuple, list, torch.Size):
        return len(value) <= 4096 and all(map(is_simple, value))
    return kind in _SCALARS or kind is torch.dtype


def module_mark(
    module: Any, attributes: dict[str, Any], slots: int, signature: tuple[int, int] | None
) -> ModuleMark:
    for name, value in attributes.items():
        if type(value) not in _SCALARS:
            if is_simple(value):
                attributes[name] = Simple(repr(value))
            else:
                attributes[name] = Opaque(type(value), id(value))
    own = vars(module)
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
    # Offloaders and TorchScript set one too, and may leave the class's own behind.
    if "forward" in own and own.keys().isdisjoint(("_hf_hook", "is_staged", "_c")):
        hooks += getattr(own["forward"], "__func__", None) is not type(module).forward
    cls = tree.traits(module.__class__).name
    return ModuleMark(cls, id(module), hooks, attributes, slots, signature)


def attribute_differs(old: Any, new: Any, is_copy: bool) -> bool:
    if is_copy and type(old) is type(new) is Opaque and not issubclass(new.cls, enum.Enum):
        # In a copy of a module, every object is another one.
        return bool(old.cls is not new.cls)
    return old is not new and bool(old != new)
