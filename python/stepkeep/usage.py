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
    """One GPU in all, and the tree's share of it. A load is from 0 to 1."""

    uuid: str | None
    total_memory: int | None
    total_memory_used: int | None
    total_load: float | None
    memory: int | None
    load: float | None


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The machine, and the tree's share of it, at one instant."""

    time_ms: int
    machine_cores: int | None
    machine_cores_busy: float | None
    machine_memory: int | None
    machine_memory_used: int | None
    memory_limit: int | None
    """The cgroup's limit, if it has one below the machine's memory."""
    memory_available: int | None
    memory: int | None
    """Resident memory. A page that several processes share counts for each."""
    cpu_s: float | None
    """CPU seconds, with those of children that have ended. It never falls."""
    cores_busy: float | None
    held: int | None
    gpus: tuple[GpuReading, ...] | None


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    """Percentiles by nearest rank, so each is a measured value."""

    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Statistics of a window's readings. `str` gives one line."""

    readings: int
    seconds: float
    memory: Percentiles | None
    cores_busy: Percentiles | None
    cpu_s: float | None
    cpu_s_per_unit: float | None
    gpu_memory: int | None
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
        return [_reading(fields) for fields in json.loads(self._native.readings())]

    def summary(self, *, units: float = 1) -> Summary:
        """The readings so far, for this many units of work, such as layers or tokens."""
        return _summary(*self._native.summary(real_number("units", units)))

    def split(self, *, units: float = 1) -> Summary:
        """Ends the window with a reading taken now, and starts the next from that reading."""
        return _summary(*self._native.split(real_number("units", units)))


class Sampler:
    """Reads a process and all that it starts, on a native thread. `with` starts and stops it.

    Args:
        pid: By default this process.
        interval: Seconds, a `timedelta` or text like `"500ms"`. By default it adapts: 10 s, 2 s
            while busy, and 500 ms while someone watches.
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
        """Returns at once. The sampler can start again."""
        self._native.stop()

    @property
    def is_running(self) -> bool:
        return self._native.is_running

    @property
    def interval(self) -> float:
        """The current number of seconds between readings."""
        return self._native.interval

    def set_busy(self, busy: bool) -> None:
        self._native.set_busy(bool(busy))

    def set_watched(self, watched: bool) -> None:
        self._native.set_watched(bool(watched))

    def kick(self) -> None:
        """Says that someone watches for the next 5 s. It never delays a reading."""
        self._native.kick()

    def set_held(self, size: int | None) -> None:
        """Says how many bytes the job holds by its own count."""
        self._native.set_held(None if size is None else whole_number("the bytes held", size))

    def latest(self) -> Reading | None:
        text = self._native.latest()
        return None if text is None else _reading(json.loads(text))

    def now(self) -> Reading:
        """Takes a reading, whether or not the sampler is running."""
        return _reading(json.loads(self._native.now()))

    def history(self, points: int = 600) -> list[Reading]:
        """Up to `points` readings of the last five minutes. New ones do not shift old ones."""
        text = self._native.history(whole_number("points", points))
        return [_reading(fields) for fields in json.loads(text)]

    def window(self) -> Window:
        """Starts a window, with a reading taken now."""
        return Window(self._native.window())
