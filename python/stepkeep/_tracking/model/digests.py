"""Digests of all that a model holds, by which two runs' results are compared."""

from typing import Any

from ..._errors import Invalid
from ..._key_path import KeyPath, refuse, type_name
from . import serialization, tensors, tree
from .slots import slots_of


def of_model(model: Any, where: KeyPath) -> dict[str, object]:
    """Its classes and what its `state_dict()` has, by path. One tensor is read at a time."""
    found: dict[str, object] = {}
    for node in tree.walk(tree.root(model)):
        found[tree.join(node.path, "<class>")] = tree.class_name(type(node.module))
        for name, slot in slots_of(node).items():
            path = tree.join(node.path, name)
            if slot.kind == "extra":
                found[path] = serialization.digest(slot.read(), (where, path))
            elif slot.kind not in ("transient", "attribute"):
                found[path] = of_tensor(slot.read(), (where, path))
    return found


def of_tensor(tensor: Any, where: KeyPath) -> int:
    if not tensors.has_data(tensor):
        raise refuse(where, f"is {tensors.NO_DATA}, which has no data")
    local = tensors.local(tensor)
    try:
        return serialization.digest(local.detach() if tensors.is_plain(local) else local, where)
    except Invalid:
        # A class that may not be loaded can still be compared.
        if tensors.is_plain(local) or not (parts := tensors.parts(local)):
            raise
        flatten = getattr(local, "__tensor_flatten__", None)
        context = repr(flatten()[1]) if flatten else ""
        return serialization.digest([type_name(local), context, [p.detach() for p in parts]], where)
