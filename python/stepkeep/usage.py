"""What a process tree uses of its machine: CPU, memory and GPUs.

    with stepkeep.usage.Sampler() as sampler:
        window = sampler.window()
        for layer in layers:
            quantize(layer)
            print(window.split())

What cannot be read is `None`, and never an error. Sizes are in bytes.
"""

import json
import os
from dataclasses import dataclass, field
from typing import Any, Self

from . import _native
from ._arguments import Duration, duration_of, real_number, whole_number

__all__ = ["GpuReading", "Percentiles", "Reading", "Sampler", "Summary", "Window"]


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    """One GPU's use at one instant. A load is from 0 to 1."""

    uuid: str | None
    """The GPU's UUID."""
    total_memory: int | None
    """The size of its memory."""
    total_memory_used: int | None
    """The memory that all processes use."""
    total_load: float | None
    """The load from all processes."""
    memory: int | None
    """The memory that the sampled process tree uses."""
    load: float | None
    """The load from that tree."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What the machine and the sampled process tree use, at one instant."""

    time_ms: int
    """When it was taken, in milliseconds since 1970."""
    machine_cores: int | None
    """How many cores the machine has."""
    machine_cores_busy: float | None
    """How many of them all processes kept busy since the reading before."""
    machine_memory: int | None
    """The size of the machine's memory."""
    machine_memory_used: int | None
    """The memory that all processes use."""
    memory_limit: int | None
    """The cgroup's limit, if it has one below the machine's memory."""
    memory_available: int | None
    """What can still be used, within the machine's memory and that limit."""
    memory: int | None
    """The tree's resident memory. A page that several processes share counts for each."""
    cpu_s: float | None
    """The tree's CPU seconds, with those of children that have ended. It never falls."""
    cores_busy: float | None
    """How many cores the tree kept busy since the reading before."""
    held: int | None
    """What was last given to `Sampler.set_held`."""
    gpus: tuple[GpuReading, ...] | None
    """A reading of each GPU."""


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    """The median, the 90th and 99th percentiles and the maximum. Each is a measured value."""

    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Statistics of a window's readings. `str` gives one line."""

    readings: int
    """How many readings the window has."""
    seconds: float
    """The time from the first to the last."""
    memory: Percentiles | None
    """The tree's resident memory."""
    cores_busy: Percentiles | None
    """How many cores the tree kept busy."""
    cpu_s: float | None
    """The CPU seconds that the tree used in the window."""
    cpu_s_per_unit: float | None
    """`cpu_s` divided by the units of work."""
    gpu_memory: int | None
    """The most memory that the tree used on all GPUs together."""
    _line: str = field(repr=False)

    def __str__(self) -> str:
        return self._line


def _reading(fields: dict[str, Any]) -> Reading:
    if fields["gpus"] is not None:
        fields["gpus"] = tuple(GpuReading(**gpu) for gpu in fields["gpus"])
    return Reading(**fields)


def _summary(text: str, line: str) -> Summary:
    fields = json.loads(text)
    for name in ("memory", "cores_busy"):
        fields[name] = fields[name] and Percentiles(**fields[name])
    return Summary(**fields, _line=line)


class Window:
    """Keeps every reading from its start until it is split. `Sampler.window` makes one."""

    def __init__(self, native: _native.Window) -> None:
        self._native = native

    def readings(self) -> list[Reading]:
        """Returns the readings so far, oldest first."""
        return [_reading(fields) for fields in json.loads(self._native.readings())]

    def summary(self, *, units: float = 1) -> Summary:
        """Sums up the readings so far. `units` counts the work done, such as layers or tokens."""
        return _summary(*self._native.summary(real_number("units", units)))

    def split(self, *, units: float = 1) -> Summary:
        """Takes a reading, returns the `summary`, and starts afresh from that reading."""
        return _summary(*self._native.split(real_number("units", units)))


class Sampler:
    """Takes readings of a process and all that it starts, on a background thread.

    `with` starts and stops it.

    Args:
        pid: The process to read; by default this one.
        interval: The time between readings: seconds, a `timedelta` or text like `"500ms"`. By
            default it is 10 s, and less after `set_busy`, `set_watched` or `kick`.
    """

    def __init__(self, pid: int | None = None, *, interval: Duration | None = None) -> None:
        pid = os.getpid() if pid is None else whole_number("pid", pid)
        fixed = None if interval is None else duration_of("interval", interval)
        self._native = _native.Sampler(min(pid, 2**32 - 1), fixed)

    @classmethod
    def _of(cls, native: _native.Sampler) -> Self:
        sampler = cls.__new__(cls)
        sampler._native = native
        return sampler

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Takes a reading, and goes on taking them. It does nothing if it is running."""
        self._native.start()

    def stop(self) -> None:
        """Stops taking readings. It can be started again."""
        self._native.stop()

    @property
    def is_running(self) -> bool:
        """Whether it is taking readings."""
        return self._native.is_running

    @property
    def interval(self) -> float:
        """The current number of seconds between readings."""
        return self._native.interval

    def set_busy(self, busy: bool) -> None:
        """While `busy`, takes a reading every 2 s, unless `interval` was given."""
        self._native.set_busy(bool(busy))

    def set_watched(self, watched: bool) -> None:
        """While `watched`, takes a reading every 500 ms, unless `interval` was given."""
        self._native.set_watched(bool(watched))

    def kick(self) -> None:
        """Acts as `set_watched(True)` for the next 5 s."""
        self._native.kick()

    def set_held(self, size: int | None) -> None:
        """Reports how many bytes the job holds by its own count, for `Reading.held`."""
        self._native.set_held(None if size is None else whole_number("the bytes held", size))

    def latest(self) -> Reading | None:
        """Returns the last reading, or `None` if there is none yet."""
        text = self._native.latest()
        return None if text is None else _reading(json.loads(text))

    def now(self) -> Reading:
        """Takes a reading, whether or not the sampler is running."""
        return _reading(json.loads(self._native.now()))

    def history(self, points: int = 600) -> list[Reading]:
        """Returns up to `points` readings, spread evenly over the last five minutes."""
        text = self._native.history(whole_number("points", points))
        return [_reading(fields) for fields in json.loads(text)]

    def window(self) -> Window:
        """Starts a window, with a reading taken now."""
        return Window(self._native.window())
