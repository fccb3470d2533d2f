"""Values that safetensors cannot hold, as a JSON tree beside plain tensors.

They are reduced as a state is. Beyond what a state takes, this knows torch's quantized tensors,
and the classes on torch's own safe list, which are stored by name and never as code.
"""

import base64
import enum
import hashlib
import json
import re
import struct
from collections.abc import Callable
from typing import Any

from ..._errors import Error, NewerFormat
from ..._key_path import KeyPath, refuse, type_name
from ..._native import Device, RawTensor, Record
from ..._tensors import torch_backend
from ..._tensors.torch_backend import DeviceFor
from ..._values.decode import decode
from ..._values.encode import encode
from . import tensors
from .tree import class_name

Put = Callable[[RawTensor], str]
"""Takes a tensor, and returns the key under which it is stored."""


def to_tree(value: object, where: KeyPath, put: Put, classes: set[str] | None = None) -> Any:
    """Converts a value to JSON, and adds the safe classes that it needs to `classes`."""
    needed = set() if classes is None else classes
    reduced = encode(value, where, other=lambda v, at: _reduce(v, at, needed), warns=False)
    return _to_json(reduced, put)


def from_tree(tree: Any, where: KeyPath, get: Callable[[str], Any], device_for: DeviceFor) -> Any:
    """Rebuilds a value. `get` returns the row-major CPU tensor for a key."""
    return decode(
        _from_json(tree, get, device_for, {}), where, other=_rebuild, device_for=device_for
    )


def digest(value: object, where: KeyPath) -> int:
    """A digest of the value as it would be stored, leaving out its devices."""
    described = to_tree(value, where, lambda raw: f"{raw.dtype} {raw.shape} {raw.digest()}")
    text = re.sub(r', "on": "[^"]*"}', "}", json.dumps(described))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def safe_classes() -> dict[str, Any]:
    allowed = torch_backend.require().serialization.get_safe_globals()
    classes = (entry[0] if isinstance(entry, tuple) else entry for entry in allowed)
    return {class_name(cls): cls for cls in classes if isinstance(cls, type)}


def _is_safe(cls: type) -> bool:
    allowed = torch_backend.require().serialization.get_safe_globals()
    return cls in allowed or cls in (entry[0] for entry in allowed if isinstance(entry, tuple))


def _reduce(value: Any, where: KeyPath, classes: set[str]) -> tuple[str, object] | None:
    torch, cls = torch_backend.require(), type(value)
    if cls in (torch.Tensor, torch.nn.Parameter):
        return ("stepkeep.qtensor", _reduce_quantized(value)) if value.is_quantized else None
    if not _is_safe(cls):
        if not isinstance(value, torch.Tensor):
            return None
        advice = "pass its class to torch.serialization.add_safe_globals or to stepkeep.register"
        raise refuse(
            where, f"is a {type_name(value)}, which is not known to be safe to load; {advice}"
        )
    classes.add(name := class_name(cls))
    if isinstance(value, enum.Enum):
        return "stepkeep.enum", (name, value.value)
    if not isinstance(value, torch.Tensor):
        reduced: list[Any] = [*value.__reduce_ex__(2), None]
        create, arguments, state, *items = reduced
        is_simple = create.__name__ == "__newobj__" and not any(items)
        return ("stepkeep.object", (name, arguments[1:], state)) if is_simple else None
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        inner = {name: getattr(value, name) for name in names}
        return "stepkeep.wrapper", (name, inner, context, tuple(value.shape), value.stride())
    if value.numel() and not value.data_ptr():
        why = f"is a {type_name(value)}, which has no __tensor_flatten__"
        raise refuse(where, f"{why}; give its class to stepkeep.register, with encode and decode")
    return "stepkeep.subclass", (name, tensors.own_data(value), dict(vars(value)))


def _reduce_quantized(tensor: Any) -> object:
    if tensor.qscheme() == torch_backend.require().per_tensor_affine:
        return tensor.int_repr(), (tensor.q_scale(), tensor.q_zero_point())
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.int_repr(), (scales, zeros, tensor.q_per_channel_axis())


def _rebuild(record: str, fields: Any) -> object:
    torch = torch_backend.require()
    if record == "stepkeep.qtensor":
        integers, scheme = fields
        if len(scheme) == 2:
            return torch._make_per_tensor_quantized_tensor(integers, *scheme)
        return torch._make_per_channel_quantized_tensor(integers, *scheme)
    if (cls := safe_classes().get(fields[0])) is None:
        raise Error(
            f"{fields[0]} is not on torch's safe list; pass it to "
            "torch.serialization.add_safe_globals"
        )
    match record, fields[1:]:
        case "stepkeep.enum", (value,):
            return cls(value)
        case "stepkeep.wrapper", (inner, context, shape, strides):
            return cls.__tensor_unflatten__(inner, context, torch.Size(shape), strides)
        case "stepkeep.subclass", (data, attributes):
            built = torch.Tensor._make_subclass(cls, data)
            vars(built).update(attributes)
            return built
        case "stepkeep.object", (arguments, state):
            built = cls.__new__(cls, *arguments)
            if state is not None:
                _set_state(built, state)
            return built
    raise NewerFormat(f"this release does not know the record {record!r}; upgrade stepkeep")


def _set_state(target: Any, state: Any) -> None:
    if hasattr(target, "__setstate__"):
        target.__setstate__(state)
        return
    # A class with `__slots__` has them in a second dict.
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, value in (attributes or {}).items():
            object.__setattr__(target, name, value)


def _to_json(node: Any, put: Put) -> Any:
    match node:
        case None | bool() | int() | str():
            return node
        case float():
            return {"float": struct.pack(">d", node).hex()}
        case bytes():
            return {"bytes": base64.b64encode(node).decode()}
        case list():
            return [_to_json(item, put) for item in node]
        case tuple():
            return {"tuple": [_to_json(item, put) for item in node]}
        case dict():
            return {"map": [[key, _to_json(item, put)] for key, item in node.items()]}
        case Device():
            return {"device": node.tag}
        case RawTensor():
            return {"tensor": put(node), "order": node.order, "on": node.device}
    return {"record": node.name, "value": _to_json(node.value, put)}


def _from_json(
    node: Any, get: Callable[[str], Any], device_for: DeviceFor, raws: dict[str, RawTensor]
) -> Any:
    match node:
        case {"float": text}:
            return struct.unpack(">d", bytes.fromhex(text))[0]
        case {"bytes": text}:
            return base64.b64decode(text)
        case list():
            return [_from_json(item, get, device_for, raws) for item in node]
        case {"tuple": items}:
            return tuple(_from_json(items, get, device_for, raws))
        case {"map": pairs}:
            return {key: _from_json(item, get, device_for, raws) for key, item in pairs}
        case {"device": tag}:
            return Device(device_for(tag))
        case {"record": name, "value": value}:
            return Record(name, _from_json(value, get, device_for, raws))
        case {"tensor": key, "order": order, "on": device}:
            if key not in raws:
                dtype, shape = torch_backend.signature(tensor := get(key))
                dense = tensors.bits(tensor).permute(order).contiguous()
                memory = torch_backend.memory_of(dense)
                raws[key] = RawTensor(dtype, shape, order, device_for(device), memory, dense)
            return raws[key]
    return node
