"""Rebuilds a stored state with the types that it was saved from."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

from .._errors import DeviceError, Error, NewerFormat
from .._key_path import KeyPath, describe
from .._native import Device, RawTensor, Record
from .._tensors import allocation, numpy_backend, torch_backend
from .._tensors.torch_backend import DeviceFor
from . import generators, registry, stdlib
from .missing import Incomplete, Missing, Unrestorable, UnrestorableNewer, UnrestorableOnDevice

Other: TypeAlias = Callable[[str, Any], object]
"""Builds a value from the name and the fields of a record whose name begins with `stepkeep.`."""


def decode(
    tree: object,
    root: KeyPath,
    device: object = None,
    *,
    other: Other | None = None,
    device_for: DeviceFor | None = None,
) -> Any:
    """Decodes `tree`, emptying its raw tensors. torch tensors go to `device`, if one is given.

    `device_for` is for the generators, whose devices are text to the library.
    """
    return Decoder(device, other=other, device_for=device_for).decode(tree, root)


class Decoder:
    """Decodes one tree. With `partial`, a value that cannot be built becomes a `Missing`."""

    def __init__(
        self,
        device: object,
        *,
        other: Other | None = None,
        partial: bool = False,
        device_for: DeviceFor | None = None,
    ) -> None:
        self._device, self._other, self._partial = device, other, partial
        self._device_for = device_for
        self._built: dict[tuple[int, object], Any] = {}
        self._generators: dict[int, object] = {}
        self.missing: list[Unrestorable] = []

    def decode(self, node: Any, where: KeyPath) -> Any:
        kind = type(node)
        if kind in (list, tuple):
            return kind([self.decode(item, (where, i)) for i, item in enumerate(node)])
        if kind is dict:
            return self._dict({key: self.decode(item, (where, key)) for key, item in node.items()})
        if kind not in (RawTensor, Device, Record):
            return node
        try:
            if kind is Record:
                return self._record(node.name, node.value, where)
            return (
                torch_backend.require().device(node.tag) if kind is Device else self._tensor(node)
            )
        except Exception as error:
            raise _unrestorable(where, error)  # noqa: B904

    def _dict(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        if self.missing and any(type(value) is Missing for value in entries.values()):
            return Incomplete(entries)
        return entries

    def _once(self, raw: RawTensor, role: object, build: Callable[[], Any]) -> Any:
        """Builds each tensor once, so that one which was shared is shared again."""
        if (id(raw), role) not in self._built:
            self._built[id(raw), role] = build()
        return self._built[id(raw), role]

    def _tensor(self, raw: RawTensor) -> Any:
        if allocation.backend_of(raw.device) is numpy_backend:
            return self._once(raw, None, lambda: numpy_backend.build(raw))
        return self._once(raw, None, lambda: torch_backend.build(raw, self._device))

    def _record(self, name: str, value: Any, where: KeyPath) -> Any:
        match name:
            case "python.int":
                return int(value, 16)
            case "python.OrderedDict":
                entries = OrderedDict(self.decode(value[0], where).items())
                vars(entries).update(self.decode(value[1], where))
                return entries
            case "torch.Parameter":
                raw, requires_grad = value
                parameter = torch_backend.require().nn.Parameter
                role = (name, requires_grad)
                return self._once(raw, role, lambda: parameter(self._tensor(raw), requires_grad))
            case "torch.requires_grad":
                return self._once(
                    value, name, lambda: self._tensor(value).detach().requires_grad_()
                )
            case "torch.Size":
                return torch_backend.require().Size(value)
            case "torch.dtype":
                return vars(torch_backend.require())[value]
            case "numpy.scalar":
                return self.decode(value, where)[()]
            case "numpy.dtype":
                return numpy_backend.require().lib.format.descr_to_dtype(value)
            case "numpy.array":
                return self._once(value[0], None, lambda: numpy_backend.build(*value))
        try:
            return self._build(name, value, where)
        except Exception as error:
            if not self._partial:
                raise
            self.missing.append(_unrestorable(where, error))
            return Missing(self.missing[-1])

    def _build(self, name: str, value: Any, where: KeyPath) -> Any:
        if name == "python.dict":
            keys = [self.decode(key, where) for key, _ in value]
            pairs = zip(keys, value, strict=True)
            return self._dict({key: self.decode(item, (where, key)) for key, (_, item) in pairs})
        if name in stdlib.DECODERS:
            return stdlib.DECODERS[name](self.decode(value, where))
        if name in generators.DECODERS:
            number, fields = value
            if number not in self._generators:
                fields = self.decode(fields, where)
                if name == "torch.Generator" and self._device_for is not None:
                    fields = generators.moved(fields[0], fields[1], self._device_for(fields[0]))
                self._generators[number] = generators.DECODERS[name](fields)
            return self._generators[number]
        if self._other is not None and name.startswith("stepkeep."):
            return self._other(name, self.decode(value, where))
        if name not in registry.by_name:
            raise Error(f"no type is registered as {name!r}; call stepkeep.register first")
        registered, missing = registry.by_name[name], len(self.missing)
        fields = self.decode(value, where)
        if len(self.missing) > missing and not registered.only_assigns:
            # The program's decoder could take the stand-in for a value.
            raise self.missing[missing]
        return registered.decode(fields)


def _unrestorable(where: KeyPath, error: Exception) -> Unrestorable:
    if isinstance(error, Unrestorable):
        return error
    why = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    kinds = {DeviceError: UnrestorableOnDevice, NewerFormat: UnrestorableNewer}
    kind = next((kinds[cause] for cause in kinds if isinstance(error, cause)), Unrestorable)
    named = kind(f"{describe(where)} cannot be restored: {why}")
    named.__cause__ = error
    return named
