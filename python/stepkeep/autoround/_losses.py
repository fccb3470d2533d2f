"""The losses that auto-round reports for a step. It hands them to nothing but its logger."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

_REPORT = re.compile(r"loss iter 0: (\S+) -> iter \d+: (\S+)$")


@contextmanager
def reported_losses(logger: Any) -> Iterator[dict[str, float]]:
    """Yields a dict that gets them. It stays empty if nothing is tuned, as with `iters=0`."""
    losses: dict[str, float] = {}

    def listen(log: Callable[..., None], message: object, *arguments: Any, **keywords: Any) -> None:
        if found := _REPORT.search(str(message)):
            losses.update(loss=float(found[2]), initial_loss=float(found[1]))
        log(message, *arguments, **keywords | {"stacklevel": keywords.get("stacklevel", 1) + 1})

    # Not a handler, which would hear nothing under a higher `AR_LOG_LEVEL`.
    listeners: dict[str, Any]
    listeners = {name: partial(listen, getattr(logger, name)) for name in ("info", "infoclean")}
    with mock.patch.multiple(logger, **listeners):
        yield losses
