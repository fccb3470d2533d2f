"""Telling a slow worker from a stalled or a dead one.

    with Board() as board, Watchdog(board, stall_after="10m"):
        pool.map(partial(work, board), jobs)

    def work(board, job):
        with board.register().job(job.id) as worker:
            worker.set_phase("compiling")
            worker.tick()

Heartbeats come from a native thread, so a worker that holds the GIL is stalled, not dead.
"""

import atexit
import json
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self

from . import _native
from ._arguments import Duration, check_functions, duration_of, of_type, whole_number
from ._errors import Fenced, NotFound, TimedOut

__all__ = ["Board", "DeviceLock", "Report", "SharedDevice", "Watchdog", "Worker"]

_WAIT = timedelta(milliseconds=50)
"""The longest wait between two checks for Ctrl-C."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """One worker at one instant. If it has no slot, only `job` and `job_s` are known."""

    health: Literal["idle", "working", "slow", "stalled", "dead"]
    """A job older than `stall_after` is `"slow"` if it still reports, and otherwise `"stalled"`."""
    slot: int | None
    """Its slot on the board."""
    pid: int | None
    """Its process id."""
    job: int | None
    """The id of its job, or `None` if it is idle."""
    job_s: float | None
    """The seconds since that job began."""
    phase: str | None
    """The job's phase."""
    phase_s: float | None
    """The seconds since that phase began."""
    progress: int | None
    """How often it has ticked in this job."""
    quiet_s: float | None
    """The seconds since its last tick or change of phase."""


@dataclass(frozen=True, kw_only=True)
class SharedDevice:
    """What `Board.publish_device` published about a device."""

    size: int
    """The size that was published, in bytes."""
    handle: bytes
    """The bytes that were published, such as a CUDA IPC handle."""


class DeviceLock:
    """Exclusive use of a device, from `Worker.lock_device`.

    Leaving its `with` block releases it, and raises `Fenced` if the lock was lost meanwhile.
    """

    def __init__(self, native: _native.DeviceLock) -> None:
        self._native, self._released = native, False

    @property
    def was_taken_over(self) -> bool:
        """Whether the last holder never released it, so that its work may be half done."""
        return self._native.was_taken_over

    @property
    def is_held(self) -> bool:
        """False once released, or if the holder was paused for so long that it seemed dead."""
        return self._native.is_held

    def release(self) -> bool:
        """Releases the lock, and returns whether it was held until now."""
        self._released = True
        return self._native.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if not self._released and not self.release() and kind is None:
            raise Fenced(
                "this worker lost the device's lock, since it seemed dead or the board was reset; "
                "another may have used the device meanwhile, so do the work again"
            )


class Worker:
    """Reports one thread's jobs to a board. `Board.register` makes one.

    If the board had no free slot, its phases and ticks are ignored.
    """

    def __init__(self, native: _native.Worker) -> None:
        self._native = native

    @property
    def registration(self) -> str:
        """`"registered"`, `"full"`, `"no board"`, or `"ended"` if it left or lost its slot."""
        return self._native.registration[0]

    @property
    def slot(self) -> int | None:
        """Its slot on the board, or `None` if it has none."""
        return self._native.registration[1]

    def start_job(self, job: int) -> None:
        """Begins the job with this id, in the phase `"running"`."""
        self._native.start_job(whole_number("a job's id", job))

    def clear(self) -> None:
        """Ends the job. An idle worker is never stalled."""
        self._native.clear()

    @contextmanager
    def job(self, job: int) -> Iterator[Self]:
        """Calls `start_job`, and then `clear` at the end of the block."""
        self.start_job(job)
        try:
            yield self
        finally:
            self.clear()

    def set_phase(self, phase: str) -> None:
        """Names what the job is doing now, which also counts as progress.

        A board holds 128 names of yours, of 64 bytes each. Any other becomes `"running"`.
        """
        self._native.set_phase(of_type("a phase", phase, str))

    def tick(self) -> None:
        """Reports progress, so that the job does not count as stalled."""
        self._native.tick()

    def leave(self) -> None:
        """Leaves the board, and frees the slot."""
        self._native.leave()

    def lock_device(self, index: int = 0, *, timeout: Duration | None = None) -> DeviceLock:
        """Waits for exclusive use of a device. Workers get it in the order in which they asked.

        Args:
            index: The device, from 0 to 31.
            timeout: How long to wait; by default for ever.

        Raises:
            TimeoutError: The device was not free in time. It is a `stepkeep.Error` too.
        """
        index, began = whole_number("a device's index", index), time.monotonic()
        limit = timedelta.max if timeout is None else duration_of("timeout", timeout)
        while (held := self._native.lock_device(index, min(_WAIT, limit))) is None:
            if time.monotonic() - began >= limit.total_seconds():
                raise TimedOut(f"another worker still held device {index} after timeout={timeout}")
        return DeviceLock(held)


class Board:
    """Shared memory in which workers report progress, each in a slot of its own.

    This makes a new board, which `close`, `with` or the end of the program removes. Other processes
    of the same user can inherit it, get it pickled, or `attach` it.

    Args:
        slots: How many workers it has room for.
        name: The name for `attach`. By default it gets a new one.
    """

    def __init__(self, slots: int = 64, *, name: str | None = None) -> None:
        name = None if name is None else of_type("name", name, str)
        self._native = _native.Board.create(whole_number("slots", slots), name)
        _owned.add(self)

    @classmethod
    def attach(cls, name: str | None) -> Self:
        """Opens the board of this name. With `None`, all calls on the result do nothing.

        Raises:
            NotFound: No open board has this name.
        """
        name = None if name is None else of_type("name", name, str)
        return cls._of(_native.Board.attach(name or None))

    @classmethod
    def _of(cls, native: _native.Board) -> Self:
        board = cls.__new__(cls)
        board._native = native
        return board

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._native.address,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        """Whether there is a board, and its owner has not closed it."""
        return self._native.is_open

    @property
    def name(self) -> str | None:
        """The name for `attach`, or `None` if there is no board."""
        return self._native.name or None

    @property
    def slots(self) -> int:
        """How many workers it has room for."""
        return self._native.slots

    def register(self) -> Worker:
        """Gives the calling thread a slot, or the one that it has."""
        return Worker(self._native.register())

    def phase_number(self, phase: str) -> int:
        """Returns the number that a phase has in every process on this board."""
        return self._native.phase(of_type("a phase", phase, str))

    def publish_device(self, index: int, *, size: int, handle: bytes) -> None:
        """Publishes a device's size, and up to 256 bytes such as a CUDA IPC handle."""
        index, size = whole_number("a device's index", index), whole_number("size", size)
        self._native.publish_device(index, size, of_type("handle", handle, bytes))

    def device(self, index: int = 0) -> SharedDevice | None:
        """Returns what was published about a device, or `None` if nothing was."""
        found = self._native.device(whole_number("a device's index", index))
        return found and SharedDevice(size=found[0], handle=found[1])

    def reset(self) -> None:
        """Frees every slot and lock, for a rebuilt pool. No earlier worker can report any more."""
        self._native.reset()

    def close(self) -> None:
        """Removes the board, if this process made it."""
        self._native.close()


def _find(name: str | None) -> Board:
    """Unpickles a board. If it has closed since, the task gets one that does nothing."""
    try:
        return Board.attach(name)
    except NotFound:
        return Board.attach(None)


def _reports(text: str) -> list[Report]:
    return [Report(**fields) for fields in json.loads(text)]


class Watchdog:
    """Frees the slots and locks of dead workers, and logs each stall and death of a job.

    `with` runs it on a background thread, and the callbacks are then called there.

    Args:
        board: The board to watch.
        stall_after: How long a job may go with no tick and no change of phase; by default for ever.
        dead_after: How long a worker's heartbeat may be silent before it counts as dead.
        interval: The time between checks on the thread.
        on_change: Called with the live workers whenever one has come or gone.
        on_trouble: Called once for each stall and each death.
    """

    def __init__(
        self,
        board: Board,
        *,
        stall_after: Duration | None = None,
        dead_after: Duration = 10,
        interval: Duration = 0.25,
        on_change: Callable[[list[Report]], object] | None = None,
        on_trouble: Callable[[Report], object] | None = None,
    ) -> None:
        check_functions(on_change=on_change, on_trouble=on_trouble)
        self._interval = duration_of("interval", interval)
        self._native = _native.Watchdog(
            of_type("board", board, Board)._native,
            None if stall_after is None else duration_of("stall_after", stall_after),
            duration_of("dead_after", dead_after),
            None if on_change is None else lambda text: on_change(_reports(text)),
            None if on_trouble is None else lambda text: on_trouble(*_reports(text)),
        )

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def check(self) -> list[Report]:
        """Checks every worker now and returns the reports, whether or not the thread is running."""
        return _reports(self._native.check())

    def start(self) -> None:
        """Starts the thread, unless it is running. It runs until `stop`, or the program's end."""
        self._native.start(self._interval)
        _running.add(self)

    def stop(self) -> None:
        """Stops the thread, and waits for it to end."""
        self._native.stop()
        _running.discard(self)


_owned: weakref.WeakSet[Board] = weakref.WeakSet()
_running: set[Watchdog] = set()


@atexit.register
def _end() -> None:
    for watchdog in list(_running):
        watchdog.stop()
    for board in list(_owned):
        board.close()
