"""A run's keywords, checked for type. The library checks their values."""

import operator
import os
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from .. import _native
from .._arguments import duration_of, of_type, paths_of, several, whole_number
from .._errors import Invalid

keeps_every_step: ContextVar[Path | None] = ContextVar("keeps_every_step", default=None)
"""The root that `stepkeep.testing.check_resume` compares step by step, whatever the job's
`keep_every` says."""


def _mirror(mirror: Any) -> str | None:
    if isinstance(mirror, os.PathLike):
        text = os.fsdecode(mirror)
        # A `Path` drops the `./` that marks a folder, and one slash of a URL, which stays refused.
        return text if text.startswith("~") or ":/" in text else os.path.join(".", text)
    if not isinstance(mirror, str | None):
        raise Invalid('mirror must be a path, or a str like "s3://bucket/prefix"')
    return mirror


def settings(root: str, **keywords: Any) -> _native.Settings:
    if Path(root).absolute() == keeps_every_step.get():
        keywords["keep_every"] = 1
    for name in ("resume", "verify", "snapshot", "device_check", "on_commit_error"):
        of_type(name, keywords[name], str)
    for name in ("background", "check_finite", "watch", "replay"):
        of_type(name, keywords[name], bool)
    keywords["mirror"] = _mirror(keywords["mirror"])
    keywords["interval"] = _interval(keywords["interval"])
    if not isinstance(keywords["staging_bytes"], str | None):
        keywords["staging_bytes"] = str(whole_number("staging_bytes", keywords["staging_bytes"]))
    keywords["deadline"] = _deadline(keywords["deadline"])
    for name in ("deadline_margin", "stall_after", "mirror_wait", "mirror_patience"):
        if keywords[name] is not None:
            keywords[name] = duration_of(name, keywords[name])
    for name in ("keep_last", "keep_every"):
        if name == "keep_last" or keywords[name] is not None:
            keywords[name] = whole_number(name, keywords[name])
    for name in ("allow_changes", "per_rank"):
        keywords[name] = paths_of(name, keywords[name])
    if not (keywords["reshard"] is None or callable(keywords["reshard"])):
        raise Invalid(f"reshard must be a function, not {keywords['reshard']!r}")
    keywords["reshard"] = keywords["reshard"] is not None
    if keywords["devices"] is not None:
        pools = of_type("devices", keywords["devices"], Mapping).items()
        keywords["devices"] = [
            (of_type("a role in devices", role, str), [str(device) for device in several(pool)])
            for role, pool in pools
        ]
    moves = {} if keywords["device_map"] is None else keywords["device_map"]
    keywords["device_map"] = [
        (str(old), str(new)) for old, new in of_type("device_map", moves, Mapping).items()
    ]
    return _native.Settings(keywords | {"root": root})


def _interval(interval: Any) -> str:
    if isinstance(interval, str):
        return interval
    if isinstance(interval, timedelta):
        return f"time:{interval // timedelta(microseconds=1)}us"
    if isinstance(interval, bool) or not hasattr(interval, "__index__"):
        raise Invalid(
            f'interval must be a count of steps, a timedelta or text like "10m", not {interval!r}'
        )
    return str(operator.index(interval))


def _deadline(deadline: Any) -> str:
    # No job is given 30 years, so such a number is a Unix time.
    if isinstance(deadline, int | float) and 10**9 <= deadline < 10**11:
        deadline = datetime.fromtimestamp(deadline, UTC)
    if isinstance(deadline, datetime):
        return deadline.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    if deadline is None or isinstance(deadline, str):
        return "none" if deadline is None else deadline
    return f"{round(duration_of('deadline', deadline).total_seconds() * 1000)}ms"
