"""Types of the standard library that the tree lacks, as records of simpler values."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from importlib import import_module
from operator import attrgetter
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

from .._errors import Invalid

_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kinds in (
        (bool, int, float, complex, str, bytes, bytearray),
        (list, tuple, set, frozenset, dict, Counter, OrderedDict, deque),
    )
    for kind in kinds
}
"""What a `defaultdict` may make. A stored name selects among these, and imports nothing."""

_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")


def _from_defaultdict(value: Any) -> object:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return name, dict(value)
    raise Invalid(
        f"a defaultdict's factory must be a built-in type, not {value.default_factory!r}; "
        "give it as a dict"
    )


def _from_counter(value: Any) -> object:
    if vars(value):
        raise Invalid(f"the Counter's attributes {sorted(vars(value))} would be lost; give a dict")
    return dict(value)


def _from_zone(zone: Any) -> object:
    if zone.key is None:
        raise Invalid("a ZoneInfo that was read from a file has no key; use ZoneInfo(name)")
    return zone.key


_CODECS: dict[type, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    bytearray: (bytes, bytearray),
    complex: (attrgetter("real", "imag"), lambda parts: complex(*parts)),
    range: (attrgetter("start", "stop", "step"), lambda parts: range(*parts)),
    Counter: (_from_counter, Counter),
    defaultdict: (_from_defaultdict, lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1])),
    deque: (lambda items: (list(items), items.maxlen), lambda parts: deque(*parts)),
    PosixPath: (str, PosixPath),
    PurePosixPath: (str, PurePosixPath),
    PureWindowsPath: (str, PureWindowsPath),
    date: (attrgetter(*_DATE), lambda parts: date(*parts)),
    time: (attrgetter(*_TIME), lambda parts: time(*parts[:-1], fold=parts[-1])),
    datetime: (attrgetter(*_DATE, *_TIME), lambda parts: datetime(*parts[:-1], fold=parts[-1])),
    timedelta: (attrgetter("days", "seconds", "microseconds"), lambda parts: timedelta(*parts)),
    # Only this says whether the zone was given a name.
    timezone: (lambda zone: zone.__getinitargs__(), lambda parts: timezone(*parts)),
}

DECODERS: dict[str, Callable[[Any], object]] = {
    **{f"python.{kind.__name__}": decode for kind, (_, decode) in _CODECS.items()},
    "python.frozenset": frozenset,
    "python.set": set,
    "python.ZoneInfo": lambda key: import_module("zoneinfo").ZoneInfo(key),
}


def reduce(value: object) -> tuple[str, object] | None:
    """The record's name and fields, if the value is of exactly one of these types."""
    kind = type(value)
    if kind in _CODECS:
        return f"python.{kind.__name__}", _CODECS[kind][0](value)
    if (zoneinfo := sys.modules.get("zoneinfo")) is not None and kind is zoneinfo.ZoneInfo:
        return "python.ZoneInfo", _from_zone(value)
    return None
