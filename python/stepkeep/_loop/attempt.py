"""What an entered run holds, and gives back however it ends: its root and its signal handlers."""

import atexit
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping
from signal import Signals
from typing import Any

from .. import _native
from .._arguments import real_number
from .._errors import Invalid, NotFound, Stopped
from .._events import Event
from .._key_path import check_name
from . import signal_handlers
from .group import Group


class Attempt:
    """Holds the engine, which knows how far the run has got.

    Neither may keep the `Run` alive, nor the job or the listener, which can refer to it. The
    garbage collector cannot see through the engine, so a dropped run would keep its root.
    """

    def __init__(self, settings: _native.Settings, group: Group | None) -> None:
        self._settings, self._group = settings, group
        self._root = os.path.realpath(settings.root)
        self._engine: _native.Engine | None = None
        self._handlers: list[signal_handlers.Handler] = []
        self._pid = os.getpid()
        self._was_closed = False

    @property
    def is_entered(self) -> bool:
        return self._engine is not None

    @property
    def is_running(self) -> bool:
        """Whether the run has resumed, and has not ended since."""
        return self._engine is not None and self._engine.is_running

    def was_closed(self) -> bool:
        """Whether the caller has left the run, or failed to enter it. A failed start is neither."""
        return self._was_closed

    def has_ended(self) -> bool:
        return self._was_closed if self._engine is None else self._engine.has_ended

    @property
    def cursor(self) -> int:
        return 0 if self._engine is None else self._engine.cursor

    @property
    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    @property
    def engine(self) -> _native.Engine:
        if self._engine is None:
            raise Invalid("enter the run first: `with stepkeep.Run(...) as run:`")
        return self._engine

    def open(self, listener: Callable[[Event], object] | None, signals: list[Signals]) -> None:
        """Takes the root. The caller keeps `listener` alive."""
        self._pid, self._was_closed = os.getpid(), False
        for other in _holding.copy():
            if other._root == self._root and other.engine.is_closing:
                other.engine.wait_until_closed()
            other._forget_if_closed()
        if self._group is not None:
            self._group.rendezvous()
        weak = None if listener is None else _weakly(listener)
        engine = self._engine = _native.Engine(self._settings, weak, self._group)
        _holding.add(self)
        for number in signals:
            # Listed first, so that an interrupt cannot leave one installed and unknown.
            self._handlers.append(
                signal_handlers.Handler(number, lambda: engine.request_stop(True))
            )
            self._handlers[-1].install()

    def latest(self, name: str, taken_at: int) -> _native.Stored:
        """The artifact's handle, if the value from the boundary at `taken_at` can be read."""
        handle = self.engine.latest(name)
        # Looked at afterwards: a run that closes meanwhile has only what is durable.
        ended = self.engine.is_closing
        if (ended or self.is_forked) and taken_at > self.engine.durable:
            handle = None
        if handle is None:
            where = "when this process was forked" if self.is_forked else "when the run ended"
            raise NotFound(
                f"the artifact {name!r} was not yet committed {where}; call run.flush() before "
                "that, to wait for the commit in flight"
            )
        return handle

    def log(self, position: int | None, numbers: Mapping[str, Any]) -> None:
        """Keeps numbers with the step at this position, or with the one that runs."""
        for name, value in numbers.items():
            check_name(name, "the name of a logged number")
            self.engine.log(position, name, real_number(f"the logged {name}", value))

    def close(self, error: BaseException | None) -> None:
        """Waits for the commit in flight, and frees the root. It may be called again."""
        self._was_closed = True
        try:
            if self._engine is not None and (reason := _failure(error)) is not None:
                self._engine.note_failure(reason)
            if self._group is not None and not self.is_forked:
                self._group.leave(self.cursor, error)
        finally:
            if self._engine is not None:
                self._engine.close()
            # Only now, so that the wait for a commit outlives a signal.
            signal_handlers.remove(self._handlers)
            self._forget_if_closed()

    @_native.run_to_completion
    def abandon(self) -> None:
        """Ends a run that was dropped."""
        if self._engine is not None:
            self._engine.abandon()
            signal_handlers.remove(self._handlers)
            self._forget_if_closed()
            if self._group is not None and not self.is_forked:
                self._group.leave(self._engine.durable, None)

    def _forget_if_closed(self) -> None:
        if self._engine is not None and self._engine.is_closed:
            _holding.discard(self)


def _failure(error: BaseException | None) -> str | None:
    """The last line of the exception's traceback. None for a stop or a clean exit."""
    is_plain_exit = isinstance(error, SystemExit) and error.code in (None, 0, _native.EXIT_STOPPED)
    if error is None or is_plain_exit or isinstance(error, Stopped | GeneratorExit):
        return None
    text = "".join(traceback.format_exception_only(error)).strip()
    # A file's name that is not UTF-8 would be refused.
    return text.encode(errors="backslashreplace").decode()


def _report_uncaught() -> None:
    """Tells `stepkeep run` of an exception that ends the program, also one outside any run."""
    if (reason := _failure(getattr(sys, "last_value", None))) is not None:
        _native.report_failure(reason)


def _weakly(listener: Callable[[Event], object]) -> Callable[[Event], object]:
    reference = weakref.ref(listener)
    return lambda event: (alive := reference()) and alive(event)


_holding: set[Attempt] = set()
"""The attempts that may still hold a root."""


class _CloseAtExit:
    """Closes every run after the last exit handler, since a handler may still use a run.

    `atexit` drops its handlers once all have run, and that calls `__del__`.
    """

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            _native.begin_exit()
            for attempt in _holding.copy():
                attempt.engine.close_at_exit()
                signal_handlers.remove(attempt._handlers)


atexit.register(_CloseAtExit())
atexit.register(_report_uncaught)
