"""A run's keywords, checked for type. The library checks their values."""

import os
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from .. import _native
from .._arguments import (
    check_functions,
    duration_of,
    of_type,
    path_of,
    paths_of,
    several,
    whole_number,
    wrong,
)
from .._errors import Invalid
from .._key_path import check_text

keeps_every_step: ContextVar[Path | None] = ContextVar("keeps_every_step", default=None)
"""The root that `stepkeep.testing.check_resume` compares step by step, whatever the job's
`keep_every` says."""


def _mirror(mirror: Any) -> str | None:
    if isinstance(mirror, os.PathLike):
        text = check_text(path_of("mirror", mirror), "mirror")
        # A `Path` drops the `./` that marks a folder, and one slash of a URL, which stays refused.
        return text if text.startswith("~") or ":/" in text else os.path.join(".", text)
    if not isinstance(mirror, str | None):
        raise wrong("mirror", 'a path, or a str like "s3://bucket/prefix"', mirror)
    return mirror and check_text(path_of("mirror", mirror), "mirror")


def settings(root: str, **keywords: Any) -> _native.Settings:
    if Path(root).absolute() == keeps_every_step.get():
        keywords["keep_every"] = 1
    for name in ("resume", "verify", "snapshot", "device_check", "on_commit_error"):
        of_type(name, keywords[name], str)
    for name in ("background", "check_finite", "watch", "replay"):
        of_type(name, keywords[name], bool)
    keywords["mirror"] = _mirror(keywords["mirror"])
    keywords["interval"] = _interval(keywords["interval"])
    if (size := keywords["staging_bytes"]) is not None:
        size = size if isinstance(size, str) else str(whole_number("staging_bytes", size))
        keywords["staging_bytes"] = check_text(size, "staging_bytes")
    keywords["deadline"] = _deadline(keywords["deadline"])
    for name in ("deadline_margin", "stall_after", "mirror_wait", "mirror_patience"):
        if keywords[name] is not None:
            keywords[name] = duration_of(name, keywords[name])
    # The library checks these on entering, which for a plug-in is after the model has loaded.
    keywords["keep_last"] = whole_number("keep_last", keywords["keep_last"], least=2)
    if keywords["keep_every"] is not None:
        keywords["keep_every"] = whole_number("keep_every", keywords["keep_every"], least=1)
    for name in ("allow_changes", "per_rank"):
        keywords[name] = paths_of(name, keywords[name])
    check_functions(reshard=keywords["reshard"])
    keywords["reshard"] = keywords["reshard"] is not None
    if keywords["devices"] is not None:
        pools = of_type("devices", keywords["devices"], Mapping).items()
        keywords["devices"] = [
            (of_type("a role in devices", role, str), _devices("devices", several(pool)))
            for role, pool in pools
        ]
    moves = {} if keywords["device_map"] is None else keywords["device_map"]
    keywords["device_map"] = [
        tuple(_devices("device_map", move))
        for move in of_type("device_map", moves, Mapping).items()
    ]
    return _native.Settings(keywords | {"root": root})


def _devices(what: str, devices: Iterable[object]) -> list[str]:
    return [check_text(str(device), what) for device in devices]


def _interval(interval: Any) -> str:
    if isinstance(interval, str):
        return check_text(interval, "interval")
    if isinstance(interval, timedelta):
        return f"time:{interval // timedelta(microseconds=1)}us"
    if isinstance(interval, bool) or not hasattr(interval, "__index__"):
        raise wrong("interval", 'a count of steps, a timedelta or text like "10m"', interval)
    return str(interval if type(interval) is int else whole_number("interval", interval))


def _deadline(deadline: Any) -> str:
    # No job is given 30 years, so such a number is a Unix time.
    if isinstance(deadline, int | float) and 10**9 <= deadline < 10**11:
        deadline = datetime.fromtimestamp(deadline, UTC)
    if isinstance(deadline, datetime):
        try:
            return deadline.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        except (OverflowError, ValueError):
            raise Invalid(f"deadline {deadline} is out of range; None means no deadline") from None
    if deadline is None or isinstance(deadline, str):
        return "none" if deadline is None else check_text(deadline, "deadline")
    return f"{round(duration_of('deadline', deadline).total_seconds() * 1000)}ms"
