"""An identity, reduced to JSON-like values."""

import argparse
import dataclasses
import datetime
import enum
import inspect
import os
from collections.abc import Mapping
from typing import Any

from .._errors import Invalid
from .._key_path import KeyPath, check_text, refuse, type_name
from .._native import MAX_IDENTITY_BYTES
from .._tensors import numpy_backend, torch_backend
from .encode import fits
from .traversal import Traversal

_GROUP = "stepkeep_group"
"""Where the library records a rank's place, which `load(root).identity` therefore has."""


def encode_identity(identity: object) -> dict[str, object]:
    encoded = _Encoder().encode({} if identity is None else identity, "identity", 0)
    if not isinstance(encoded, dict):
        kinds = "a dict, a dataclass or an argparse.Namespace"
        raise Invalid(f"identity must be {kinds}, not a {type_name(identity)}")
    group = encoded.get(_GROUP)
    if isinstance(group, dict) and group.keys() == {"rank", "world_size"}:
        # The library adds this run's own, and compares that.
        del encoded[_GROUP]
    return encoded


class _Encoder:
    def __init__(self) -> None:
        # A value takes at least a byte of the library's limit.
        self._traversal = Traversal(1, MAX_IDENTITY_BYTES)

    def encode(self, value: Any, where: KeyPath, depth: int) -> object:
        if type(value) is str:
            return self._traversal.text(value, where)
        if value is None or type(value) in (bool, float) or (type(value) is int and fits(value)):
            return value
        return self._traversal.enter(value, where, depth, self._compound)

    def _compound(self, value: Any, where: KeyPath, depth: int) -> object:
        if isinstance(value, enum.Enum):
            # By value, so that "gptq" and Method.GPTQ are one setting.
            return self.encode(value.value, where, depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif isinstance(value, argparse.Namespace) and not isinstance(value, Mapping):
            value = {name: _flag(flag, (where, name)) for name, flag in vars(value).items()}
        if isinstance(value, Mapping):
            self._traversal.count(len(value))
            entries = {
                self.encode(_key(key, where), where, depth): self.encode(item, (where, key), depth)
                for key, item in value.items()
            }
            if len(entries) != len(value):
                raise refuse(where, "has two keys that read the same as text; rename one")
            return entries
        if isinstance(value, list | tuple | set | frozenset):
            self._traversal.count(len(value))
            items = [self.encode(item, (where, i), depth) for i, item in enumerate(value)]
            if isinstance(value, set | frozenset):
                self._traversal.at_end(lambda: items.sort(key=repr))
            return items
        return self.encode(_scalar(value, where), where, depth)


def _flag(value: Any, where: KeyPath) -> object:
    """The function that `set_defaults(func=...)` gives a subcommand counts by its name."""
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isbuiltin(value)):
        return value
    if value.__name__ == "<lambda>":
        raise refuse(where, "is a lambda, which has no name to compare on a resume; use a def")
    return f"{value.__module__}.{value.__qualname__}"


def _key(key: object, where: KeyPath) -> str:
    return str(_scalar(key.value if isinstance(key, enum.Enum) else key, where))


def _scalar(value: Any, where: KeyPath) -> object:
    torch, numpy = torch_backend.loaded(), numpy_backend.loaded()
    if numpy is not None and isinstance(value, numpy.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if fits(value) else hex(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        # The text itself, whatever a subclass makes of `str()`.
        return check_text(str.__str__(value), where)
    if isinstance(value, os.PathLike):
        return check_text(os.fsdecode(value), where)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        # As `json.dumps(default=str)` writes it, and YAML too.
        return str(value)
    if torch is not None and isinstance(value, torch.dtype | torch.device):
        return str(value)
    if numpy is not None and isinstance(value, numpy.dtype):
        return str(value)
    if numpy is not None and isinstance(value, type) and issubclass(value, numpy.generic):
        return str(numpy.dtype(value))
    advice = (
        "give settings as plain values, and data as a digest such as stepkeep.fingerprint(path)"
    )
    raise refuse(where, f"is a {type_name(value)}, which an identity cannot hold; {advice}")
