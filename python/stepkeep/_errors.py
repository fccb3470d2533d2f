"""The package's exceptions and its warning."""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, TracebackType

from ._native import EXIT_STOPPED


class Error(Exception):
    """The base class of stepkeep's errors. What your own code raises passes through unchanged."""


class Invalid(Error, ValueError):
    """A value, a keyword or an order of calls that stepkeep does not accept."""


class InvalidArgument(Invalid, TypeError):
    """An argument of the wrong type or range, which callers may also catch as a `TypeError`."""


class Stopped(Error):
    """The run was asked to stop, and has committed. Run the same command again to resume.

    If nothing catches it, the program prints one line and exits with code 75.

    Attributes:
        cursor: How many steps are finished and durable.
        reason: `"signal"`, `"deadline"`, `"operator"` for `stepkeep stop`, or `"caller"` for
            `Run.request_stop`.
    """

    def __init__(self, cursor: int, reason: str) -> None:
        super().__init__(cursor, reason)
        self.cursor = cursor
        self.reason = reason

    def __str__(self) -> str:
        steps = "1 step" if self.cursor == 1 else f"{self.cursor} steps"
        return f"stopped after {steps} ({self.reason}); run the same command again to resume"


class Busy(Error):
    """Another run is using the root.

    Attributes:
        pid: That run's process id on its own host, or `None` if it is not known.
    """

    def __init__(self, message: str, pid: int | None = None) -> None:
        super().__init__(message)
        self.pid = pid


class Fenced(Error):
    """Another writer took over the root, its mirror or a device's lock.

    This run has changed nothing in the root or the mirror since.
    """


class Mismatch(Error):
    """The checkpoint was made with another identity, other steps, devices or another model.

    Attributes:
        differences: For each path that differs, such as `"quantization.bits"`, the stored value
            and this run's, as text. `None` stands for an absent value.
    """

    def __init__(
        self, message: str, differences: Iterable[tuple[str, str | None, str | None]] = ()
    ) -> None:
        super().__init__(message)
        self.differences = {path: (stored, current) for path, stored, current in differences}


class Corrupt(Error):
    """Stored data is missing or fails its checks. Nothing was deleted."""


class NotFound(Error):
    """There is no checkpoint, or the step, artifact or board that was asked for is not there."""


class Exists(Error):
    """The root holds a checkpoint, and `resume` is `"never"`."""


class Foreign(Error):
    """The path given as a root holds something that stepkeep did not make. Nothing was touched."""


class NewerFormat(Error):
    """A later release of stepkeep wrote this root. Upgrade stepkeep to read it."""


class DeviceError(Error):
    """A device is missing or cannot take a tensor, or the GPU driver failed."""


class TimedOut(Error, TimeoutError):
    """A wait for a device's lock that reached its timeout."""


class RankFailed(Error):
    """Another rank failed, left the run or never joined it.

    Attributes:
        rank: Which one, or `None` if that is not known.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class StorageError(Error, OSError):
    """The operating system or the mirror refused a call, as on a full disk. It may succeed later.

    Attributes:
        is_outage: Whether the mirror was unreachable or throttled for longer than the call waits.
    """

    is_outage = False

    def __str__(self) -> str:
        return self.strerror or super().__str__()


class InternalError(Error, RuntimeError):
    """A bug in stepkeep. What was durable before it still is."""


class RunWarning(UserWarning):
    """Warns of something that may make a resume differ from an uninterrupted run."""


def warn(message: str) -> None:
    """Warns at the first line on the stack that is not stepkeep's."""
    package = str(Path(__file__).parent)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RunWarning, stacklevel=level)


def exit_quietly_if_uncaught() -> None:
    """Makes an uncaught `Stopped` end the program with one line. Other errors are as before."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if interactive or not isinstance(error, Stopped):
            previous(kind, error, trace)
            return
        print(f"stepkeep: {error}", file=sys.stderr)
        raise SystemExit(EXIT_STOPPED)

    sys.excepthook = hook
