"""Signal handlers that ask for a stop, for the length of a run."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType

from .. import _native
from .._arguments import several
from .._errors import Invalid, InvalidArgument, warn


def parse(names: Iterable[str | int] | str | int) -> list[signal.Signals]:
    """Takes `"TERM"`, `"SIGTERM"` and `signal.SIGTERM`."""
    return list(dict.fromkeys(map(_one, several(names))))


def _one(name: str | int) -> signal.Signals:
    if name is True:
        warn('stop_signals=True stands for signal 1, SIGHUP; give names, like ["TERM", "INT"]')
    try:
        if isinstance(name, str):
            found = signal.Signals["SIG" + name.strip().upper().removeprefix("SIG")]
        else:
            found = signal.Signals(name)
    except (KeyError, ValueError, RuntimeError):
        advice = 'give a list of names, like ["TERM", "USR1"]'
        raise InvalidArgument(f"stop_signals: {name!r:.80} is not a signal; {advice}") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise Invalid(
            f"{found.name} cannot be handled, so leave it out of stop_signals; a job that it "
            "kills resumes all the same"
        )
    return found


class Handler:
    """One run's handler for one signal.

    The handlers of overlapping runs form a chain. One whose run has ended only passes the signal
    on to the handler before it.
    """

    def __init__(self, number: signal.Signals, stop: Callable[[], None]) -> None:
        if not _on_main_thread():
            raise Invalid("stop_signals needs the main thread; elsewhere, call run.request_stop()")
        self._number, self._pid, self._received = number, os.getpid(), False
        self._stop: Callable[[], None] | None = stop
        # None means that native code installed it, and then Python cannot put it back.
        self._previous = signal.getsignal(number) or signal.SIG_DFL

    def install(self) -> None:
        signal.signal(self._number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        handler: object = self
        heard = repeated = False
        while isinstance(handler, Handler):
            if (stop := handler._live_stop()) is not None:
                stop()
                heard, repeated = True, repeated or handler._received
                handler._received = True
            handler = handler._previous
        if not heard:
            _put_back(number)
        # Not where the program's own handler has passed the signal on, except in a forked child.
        is_fatal = self._pid != os.getpid() or signal.getsignal(number) is signal.SIG_DFL
        if handler is signal.SIG_DFL and not heard and is_fatal:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if callable(handler) and not (heard and handler is signal.default_int_handler):
            handler(number, frame)
        if repeated and number == signal.SIGINT:
            raise KeyboardInterrupt

    def _live_stop(self) -> Callable[[], None] | None:
        """The function that stops the run. None after its end, and in a forked child."""
        return self._stop if self._pid == os.getpid() else None


def remove(handlers: list[Handler]) -> None:
    """Ends these handlers, from any thread, and empties the list."""
    for handler in handlers:
        handler._stop = None
    numbers = [handler._number for handler in handlers]
    if _on_main_thread():
        _put_back(*numbers)
    elif numbers:
        _native.call_on_main_thread(lambda: _put_back(*numbers))
    handlers.clear()


def _put_back(*numbers: int) -> None:
    """Restores the earlier handlers, unless the program has installed another over ours."""
    for number in numbers:
        while isinstance(top := signal.getsignal(number), Handler) and top._live_stop() is None:
            signal.signal(number, top._previous)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
