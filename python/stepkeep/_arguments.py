"""Checks the arguments that public calls share. `what` names one in the error.

Every argument passes one of these before the native module gets it, since that module's own errors
for a wrong type, a number out of range or broken text name nothing.
"""

import operator
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias

from . import _native
from ._errors import Invalid, InvalidArgument
from ._key_path import check_text

Duration: TypeAlias = str | float | timedelta

_TYPES: dict[type, str] = {bool: "True or False", bytes: "bytes", Mapping: "a dict"}


def wrong(what: str, wanted: str, value: object) -> InvalidArgument:
    # Cut short, since the value may be a whole model.
    return InvalidArgument(f"{what} must be {wanted}, not {value!r:.80}")


def of_type(what: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise wrong(what, _TYPES.get(kind, f"a {kind.__name__}"), value)
    return check_text(value, what) if isinstance(value, str) else value


def check_functions(**functions: object) -> None:
    """For optional callbacks, which would otherwise fail late or on another thread."""
    for what, function in functions.items():
        if not (function is None or callable(function)):
            raise wrong(what, "a function", function)


def whole_number(what: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):
        number = -1
    if isinstance(value, bool) or not 0 <= number < 2**63:
        raise wrong(what, f"a whole number from {least} to 2**63 - 1", value)
    if number < least:
        raise Invalid(f"{what} is {number}; it must be at least {least}")
    return number


def real_number(what: str, value: Any) -> float:
    """Takes a tensor or an array of one element, too."""
    if not isinstance(value, str | bytes):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    raise wrong(what, "a single number", value)


def path_of(what: str, path: Any) -> str:
    """Keeps the text as written, for the library to read. `Path` would drop `./` and `//`."""
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise wrong(what, "a path", path)
    with suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(path):
            return os.fsdecode(path)
    raise Invalid(f"{what} has a character that no path can have: {path!r}")


def duration_of(what: str, duration: Any) -> timedelta:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(duration, str):
        check_text(duration, what)
        try:
            seconds = _native.parse_duration(duration)
        except Invalid as error:
            raise Invalid(f"{what}: {error}") from None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise wrong(what, 'seconds, a timedelta or text like "10m", from 0 to 31 years', duration)
    return timedelta(seconds=seconds)


def is_iterable(value: Any) -> bool:
    """An array with no dimension has `__iter__`, and raises from it."""
    if isinstance(value, Iterable):
        return getattr(value, "ndim", None) != 0
    with suppress(TypeError):
        return iter(value) is not None
    return False


def several(items: Any) -> list[Any]:
    """One item may be given without a list around it."""
    return list(items) if is_iterable(items) and not isinstance(items, str) else [items]


def paths_of(name: str, paths: object) -> list[str]:
    """Paths of an identity."""
    return [of_type(f"a path in {name}", path, str) for path in several(paths)]
