"""The types that a program lets into its state, by name."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._arguments import check_functions, wrong
from .._errors import Invalid
from .._key_path import check_name

T = TypeVar("T")

_RESERVED = ("numpy.", "python.", "stepkeep.", "torch.")


class Registered(NamedTuple):
    cls: type
    name: str
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]
    only_assigns: bool = False
    """Whether `decode` is known to keep its fields without looking at them."""


by_type: dict[type, Registered] = {}
by_name: dict[str, Registered] = {}


def register(
    cls: type[T],
    name: str,
    encode: Callable[[T], object] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Lets instances of exactly `cls` be part of a state. Call it before the run resumes.

    Dataclasses, named tuples and enums need neither `encode` nor `decode`. Returns `cls`.

    Args:
        cls: The class. Its subclasses must be registered on their own.
        name: What the checkpoint stores in place of the class. Keep it if you rename the class.
        encode: Turns an instance into something that a state can hold.
        decode: Turns that back. A run also tries it once on a copy, so give it no side effects.

    Raises:
        Invalid: The name is reserved or taken, or the class needs `encode` and `decode`.
    """
    if not isinstance(cls, type):
        raise wrong("register's first argument", "a class", cls)
    if not (isinstance(name, str) and name):
        raise wrong("a type's name", 'text like "myjob.Stats"', name)
    check_functions(encode=encode, decode=decode)
    check_name(name, "a type's name")
    if name.startswith(_RESERVED):
        raise Invalid(f"the name {name!r} is reserved, as are all that begin with {_RESERVED}")
    # A class that is defined again, as in a notebook, may take its own name over.
    other = by_name[name].cls if name in by_name else cls
    if (other.__module__, other.__qualname__) != (cls.__module__, cls.__qualname__):
        raise Invalid(
            f"the name {name!r} is registered for {other.__qualname__} already; use another"
        )
    if encode is not None and decode is not None:
        registered = Registered(cls, name, encode, decode)
    elif encode is None and decode is None:
        registered = Registered(cls, name, *_default_codec(cls))
    else:
        raise Invalid("register needs both encode and decode, or neither")
    by_type[cls] = by_name[name] = registered
    return cls


def _default_codec(cls: Any) -> tuple[Callable[[Any], object], Callable[[Any], object], bool]:
    if issubclass(cls, enum.Enum):
        return (lambda member: member.value), cls, False
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return (lambda value: value._asdict()), (lambda fields: cls(**fields)), False
    if not dataclasses.is_dataclass(cls):
        raise Invalid(
            f"{cls.__qualname__} is not a dataclass, a named tuple or an enum, so register needs "
            "encode and decode for it"
        )
    names = [field.name for field in dataclasses.fields(cls)]
    blank: Any = cls

    def encode(value: Any) -> object:
        if others := sorted(getattr(value, "__dict__", {}).keys() - set(names)):
            raise Invalid(
                f"its attributes {others} are not fields, and would be lost; make them fields, or "
                "give register encode and decode"
            )
        return {name: getattr(value, name) for name in names}

    def decode(fields: dict[str, object]) -> object:
        if fields.keys() != set(names):
            raise Invalid(
                f"the checkpoint has the fields {list(fields)}, the class has {names}; give "
                "register encode and decode, and convert the old fields there"
            )
        # Not through `__init__`: `__post_init__` would act on the values a second time.
        value = blank.__new__(blank)
        for name, field in fields.items():
            object.__setattr__(value, name, field)
        return value

    return encode, decode, True
