"""Checks a state, and reduces it to the types that the native module takes."""

import enum
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias

from .._errors import Invalid, warn
from .._key_path import A_KEY, KeyPath, describe, refuse, type_name
from .._native import Device, RawTensor, Record
from .._tensors import numpy_backend, torch_backend
from .._tensors.layout import Found, View
from .._tensors.streams import Streams
from . import generators, registry, stdlib
from .traversal import Traversal

Other: TypeAlias = Callable[[Any, KeyPath], tuple[str, object] | None]
"""Gives a record's name and fields for a value of a type that a state does not know, or None."""

_VALUE_BYTES = 32
"""About what the library needs for one value in memory."""
_MAX_REPEATED_BYTES = 2 << 30


class Sample(NamedTuple):
    """A value of a registered type."""

    value: object
    fields: object
    where: KeyPath
    size: int


def encode(value: object, root: KeyPath, *, other: Other | None = None, warns: bool = True) -> Any:
    """Encodes a value. Tensors in the result share the caller's memory where they can."""
    encoder = Encoder(other=other)
    tree = encoder.encode(value, root)
    if warns:
        encoder.warn_of_overlap()
    return tree


def fits(number: int) -> bool:
    """Whether the format has an integer this large."""
    return -(2**127) <= number < 2**128


class Encoder:
    """Encodes one tree. Without `reads` it only checks the tensors, and leaves them out."""

    def __init__(
        self, *, other: Other | None = None, reads: bool = True, streams: Streams | None = None
    ) -> None:
        self._other, self._reads, self._streams = other, reads, streams
        self._traversal = Traversal(_VALUE_BYTES, _MAX_REPEATED_BYTES)
        self._tensors: dict[View, tuple[RawTensor, KeyPath]] = {}
        self._generators: dict[object, int] = {}
        self.samples: dict[type, Sample] = {}
        """The smallest value of each registered type."""

    def encode(self, value: object, root: KeyPath) -> Any:
        tree = self._value(value, root)
        if not (self._traversal.shares_made and self._reads):
            return tree
        # It is within the limit. Tensors that encoding made would come back tied if they stayed
        # shared, and a decoder that works in place would then act on one twice.
        del tree
        self._traversal = Traversal(_VALUE_BYTES, None)
        self._tensors.clear()
        return self._value(value, root)

    def _value(self, value: Any, where: KeyPath, depth: int = 0) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float) or (kind is int and fits(value)):
            return value
        if kind in (str, bytes):
            return self._traversal.text(value, where)
        return self._traversal.enter(value, where, depth, self._compound)

    def _compound(self, value: Any, where: KeyPath, depth: int) -> object:
        kind = type(value)
        if kind is list:
            return self._items(value, where, depth)
        if kind is tuple:
            return tuple(self._items(value, where, depth))
        if kind is dict:
            return self._entries(value, where, depth)
        if kind is int:
            return Record("python.int", self._value(hex(value), where))
        if kind is set:
            return Record("python.set", self._members(value, where, depth + 1))
        if kind is OrderedDict:
            # A `state_dict()` keeps the versions of its modules in an attribute.
            parts = tuple(self._entries(part, where, depth + 2) for part in (value, vars(value)))
            return Record("python.OrderedDict", parts)
        if kind in registry.by_type:
            return self._registered(value, where, depth)
        if kind is frozenset:
            return Record("python.frozenset", self._members(value, where, depth + 1))
        other = self._other
        if other is not None and _is_unusual_array(value) and (reduced := other(value, where)):
            return Record(reduced[0], self._value(reduced[1], where, depth))
        encoded = self._from_torch(value, where) or self._from_numpy(value, where)
        if encoded is not None:
            return encoded
        name, fields = self._reduce(value, where)
        return Record(name, self._value(fields, where, depth))

    def _reduce(self, value: Any, where: KeyPath) -> tuple[str, object]:
        try:
            if (reduced := stdlib.reduce(value)) is not None:
                return reduced
            if (reduced := generators.reduce(value)) is not None:
                number = self._generators.setdefault(value, len(self._generators))
                return reduced[0], (number, reduced[1])
        except Invalid as error:
            raise refuse(where, f"cannot be saved: {error}") from None
        if self._other is not None and (reduced := self._other(value, where)) is not None:
            return reduced
        advice = "convert it, or name its type with stepkeep.register"
        raise refuse(where, f"is a {type_name(value)}, which a state cannot hold; {advice}")

    def _registered(self, value: Any, where: KeyPath, depth: int) -> Record:
        kind, size, data = type(value), self._traversal.size, self._traversal.data
        registered = registry.by_type[kind]
        try:
            fields: Any = registered.encode(value)
        except Invalid as error:
            raise refuse(where, f"cannot be saved: {error}") from None
        if type(fields) in (list, dict):
            # An encoder may fill the same container for each value, which is then no repeat.
            fields = fields.copy()
        record = Record(registered.name, self._value(fields, where, depth))
        self._traversal.made += self._traversal.data > data
        size = self._traversal.size - size + self._traversal.data - data
        if kind not in self.samples or size < self.samples[kind].size:
            self.samples[kind] = Sample(value, fields, where, size)
        return record

    def _items(self, items: Collection[object], where: KeyPath, depth: int) -> list[object]:
        self._traversal.count(len(items))
        # The state of `random` is 625 numbers, at every commit.
        return [
            item
            if type(item) is int and 0 <= item < 2**64
            else self._value(item, (where, i), depth)
            for i, item in enumerate(items)
        ]

    def _members(self, members: Collection[object], where: KeyPath, depth: int) -> list[object]:
        """Sorted, because the order of a set differs from one process to the next."""
        originals = list(members)
        items = self._items(originals, where, depth)

        def sort() -> None:
            pairs = sorted(zip(originals, items, strict=True), key=lambda pair: _sort_key(pair[0]))
            items[:] = [item for _, item in pairs]

        self._traversal.at_end(sort)
        return items

    def _entries(self, entries: dict[Any, Any], where: KeyPath, depth: int) -> object:
        self._traversal.count(2 * len(entries))
        if all(type(key) is str or (type(key) in (int, bool) and fits(key)) for key in entries):
            return {
                self._value(key, where): self._value(item, (where, key), depth)
                for key, item in entries.items()
            }
        pairs = [
            (self._key(key, where, depth + 2), self._value(item, (where, key), depth + 2))
            for key, item in entries.items()
        ]
        return Record("python.dict", pairs)

    def _key(self, key: object, where: KeyPath, depth: int) -> object:
        encoded = self._value(key, (where, A_KEY), depth)
        if not _equals_its_copy(key):
            why = "which could not be looked up after a resume; use a name or an index"
            raise refuse(where, f"has a {type_name(key)} as a key, {why}")
        return encoded

    def _from_torch(self, value: Any, where: KeyPath) -> object:
        if (torch := torch_backend.loaded()) is None:
            return None
        if isinstance(value, torch.Tensor):
            raw = self._tensor(torch_backend.find(value, where), where)
            if isinstance(value, torch.nn.Parameter):
                return Record("torch.Parameter", (raw, value.requires_grad))
            return Record("torch.requires_grad", raw) if value.requires_grad else raw
        if isinstance(value, torch.Size):
            return Record("torch.Size", list(value))
        if isinstance(value, torch.device):
            return Device(str(value))
        if isinstance(value, torch.dtype):
            return Record("torch.dtype", torch_backend.dtype_name(value))
        return None

    def _from_numpy(self, value: Any, where: KeyPath) -> object:
        if (numpy := numpy_backend.loaded()) is None:
            return None
        if isinstance(value, numpy.generic):
            self._traversal.made += 1
            return Record("numpy.scalar", self._from_numpy(numpy.array(value), where))
        if isinstance(value, numpy.dtype):
            return Record("numpy.dtype", numpy_backend.describe_dtype(value, where))
        if not isinstance(value, numpy.ndarray):
            return None
        if numpy_backend.is_plain(value):
            return self._tensor(numpy_backend.find(value, where), where)
        description = numpy_backend.describe_dtype(value.dtype, where)
        return Record(
            "numpy.array", (self._tensor(numpy_backend.find(value, where), where), description)
        )

    def _tensor(self, found: Found, where: KeyPath) -> object:
        self._traversal.data += found.view.dense_bytes()
        if not self._reads:
            return found.view
        if 0 in found.view.shape:
            # Empty tensors all have one address, and nothing to share.
            self._traversal.made += 1
            return found.raw()
        if found.view not in self._tensors:
            streamed = None if self._streams is None else self._streams.of_state(found, where)
            self._tensors[found.view] = streamed or found.raw(), where
        return self._tensors[found.view][0]

    def warn_of_overlap(self) -> None:
        """Warns of the first pair of tensors that overlap. A state with one often has many."""
        furthest: dict[str, tuple[int, KeyPath]] = {}
        for view in sorted(self._tensors, key=View.extent):
            (start, end), where = view.extent(), self._tensors[view][1]
            reached, other = furthest.get(view.device, (0, ""))
            if start < reached:
                pair = f"{describe(other)} and {describe(where)}"
                advice = "if a step writes into one, keep only the larger and slice it again"
                warn(f"{pair} overlap in memory, and will be separate after a resume; {advice}")
                return
            furthest[view.device] = end, where


def _is_unusual_array(value: Any) -> bool:
    """Whether it is a tensor or an array of a kind that a state does not know."""
    if torch_backend.is_tensor(value):
        torch = torch_backend.loaded()
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return not is_plain or value.is_quantized or value.layout != torch.strided
    return numpy_backend.is_array(value) and type(value) is not numpy_backend.loaded().ndarray


def _sort_key(member: object) -> str:
    return repr(sorted(map(_sort_key, member)) if type(member) is frozenset else member)


def _equals_its_copy(key: object) -> bool:
    if isinstance(key, tuple | frozenset):
        return all(map(_equals_its_copy, key))
    torch = torch_backend.loaded()
    if key is None or isinstance(key, enum.Enum) or (torch and isinstance(key, torch.dtype)):
        return True
    return type(key).__eq__ is not object.__eq__ and not torch_backend.is_tensor(key)
