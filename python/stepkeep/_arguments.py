"""Checks the types of the arguments that public calls share. `what` names one in the error."""

import operator
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeAlias

from . import _native
from ._errors import Invalid

Duration: TypeAlias = str | float | timedelta


def of_type(what: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise Invalid(f"{what} must be a {kind.__name__}, not {value!r}")
    return value


def whole_number(what: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < 2**63:
        raise Invalid(f"{what} must be a whole number from 0, not {value!r}")
    return operator.index(value)


def path_of(what: str, path: Any) -> str:
    """Keeps the text as written, for the library to read. `Path` would drop `./` and `//`."""
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise Invalid(f"{what} must be a path, not {path!r}")
    return os.fsdecode(path)


def duration_of(what: str, duration: Any) -> timedelta:
    if isinstance(duration, str):
        duration = _native.parse_duration(duration)
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise Invalid(f'{what} must be seconds, a timedelta or text like "10m", not {duration!r}')
    return timedelta(seconds=seconds)


def several(items: object) -> list[object]:
    """One item may be given without a list around it."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def paths_of(name: str, paths: object) -> list[str]:
    """Paths of an identity."""
    return [of_type(f"a path in {name}", path, str) for path in several(paths)]
