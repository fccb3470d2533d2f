"""Sends a run's events to the `stepkeep` logger and to `on_event`."""

import contextvars
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# No `NullHandler`: a program that never set logging up should still see a fallback.
_logger = logging.getLogger("stepkeep")


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened in a run, as `on_event` gets it. It never holds a tensor's data."""

    name: str
    """The kind of event, such as `"checkpoint_committed"`."""
    cursor: int
    """How many steps were finished."""
    message: str
    """The event in words, as it is logged."""
    detail: Mapping[str, Any]
    """Further fields, which depend on the kind."""


def in_this_context(listener: Callable[[Event], object]) -> Callable[[Event], object]:
    """Lets `listener` see the caller's context variables, whichever thread it is called on."""
    context = contextvars.copy_context()
    return lambda event: context.copy().run(listener, event)


def emit(
    warning: bool,
    message: str,
    name: str | None,
    cursor: int | None,
    detail: str | None,
    listener: Callable[[Event], object] | None,
) -> None:
    """Called by the native module, on any thread. A plain warning has no name."""
    level = logging.WARNING if warning else logging.INFO
    if name is None:
        _logger.log(level, "%s", message)
        return
    event = Event(name=name, cursor=cursor or 0, message=message, detail=json.loads(detail or "{}"))
    extra = {"event": name, "cursor": event.cursor, "detail": event.detail}
    _logger.log(level, "%s: %s", name, message, extra=extra)
    if listener is not None:
        listener(event)
