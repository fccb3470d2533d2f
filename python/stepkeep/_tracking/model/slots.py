"""Finding the slots of a module, whoever holds their tensors."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ..._tensors import torch_backend
from .extra_state import ExtraSlot, may_have_extra_state
from .offloaders import CacheSlot, HookSlot, MappedSlot, OnloadedSlot, hook_covers
from .slot import Kind, Slot
from .tree import Node, traits

_OF_OFFLOADERS = frozenset({"forward", "extra_repr", "is_staged", "to", "cuda", "xpu"})
"""Attributes that offloaders and torchao set for their own ends."""


def attributes_of(module: Any) -> dict[str, Any]:
    """The module's public attributes, other than parameters, buffers and children."""
    return {k: v for k, v in vars(module).items() if k[0] != "_" and k not in _OF_OFFLOADERS}


def slots_of(node: Node, attributes: dict[str, Any] | None = None) -> dict[str, Slot]:
    """A module's slots by name. No tensor is read, unless its offloader is unknown."""
    module, slots = node.module, {}
    if traits(module.__class__).reshards:
        # As `state_dict()` does.
        module.reshard()
    kind: Kind
    for container, is_parameter in ((module._parameters, True), (module._buffers, False)):
        if not container:
            continue
        is_usual = node.hook is None and holds_tensors(container)
        for name, tensor in container.items() if is_usual else dict.fromkeys(container).items():
            if is_parameter:
                kind = "parameter"
            else:
                kind = "transient" if name in module._non_persistent_buffers_set else "buffer"
            if not is_usual:
                slots.update(_offloaded(node, container, name, kind))
            elif tensor is not None:
                slots[name] = Slot(module, name, kind, tensor)
    tensor_type = torch_backend.loaded().Tensor
    for name, value in (attributes_of(module) if attributes is None else attributes).items():
        if issubclass(type(value), tensor_type):
            slots[name] = Slot(module, name, "attribute", value)
    if may_have_extra_state(module):
        slots[ExtraSlot.NAME] = ExtraSlot(module)
    return slots


def new_slot(node: Node, name: str, kind: Kind, *, is_offloaded: bool) -> Slot:
    """A slot for a tensor that the module lacks. It is in an accelerate hook if it was before."""
    if kind == "onloaded":
        return OnloadedSlot(node.module, name.removesuffix(OnloadedSlot.SUFFIX), kind, None)
    container = node.module._parameters if kind == "parameter" else node.module._buffers
    if kind != "attribute" and not holds_tensors(container):
        return _in_mapping(node, container, name, kind)
    if is_offloaded and hook_covers(node, kind):
        return HookSlot(node, name, kind)
    return Slot(node.module, name, kind, None)


def holds_tensors(container: Any) -> bool:
    # TorchScript has a container that is no mapping.
    return type(container) in (dict, OrderedDict) or not isinstance(container, Mapping)


def is_cache(container: Any) -> bool:
    """Whether it is an `OffloadCache` of compressed-tensors."""
    return hasattr(container, "offloaded_values") and hasattr(container, "keep_onloaded_values")


def _in_mapping(node: Node, container: Any, name: str, kind: Kind) -> Slot:
    return (CacheSlot if is_cache(container) else MappedSlot)(node.module, name, kind)


def _offloaded(node: Node, container: Any, name: str, kind: Kind) -> dict[str, Slot]:
    if not holds_tensors(container):
        slot = _in_mapping(node, container, name, kind)
        return {} if slot.tensor is None else {name: slot}
    if (tensor := container[name]) is None:
        return {}
    if not hook_covers(node, kind) or (slot := HookSlot(node, name, kind)).tensor is None:
        return {name: Slot(node.module, name, kind, tensor)}
    if tensor.is_meta:
        return {name: slot}
    onloaded = OnloadedSlot(node.module, name, "onloaded", tensor)
    return {name: slot, name + OnloadedSlot.SUFFIX: onloaded}
