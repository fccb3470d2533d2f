"""`run.state` and `run.artifacts`. Both tell the run when a step uses them."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import _artifacts, _native
from .._artifacts import Artifact, Stored
from .._errors import Invalid, NotFound, warn
from .._tensors.streams import Streams


class StepActivity:
    """Records which threads have used the state, the artifacts or the tracked model.

    A step is finished only if the loop's own thread did. A pool that was given all steps at once
    would otherwise mark steps finished that it has not done.
    """

    def __init__(self, run_has_ended: Callable[[], bool]) -> None:
        self._threads: set[int] = set()
        self.run_has_ended = run_has_ended

    def note(self) -> None:
        self._threads.add(threading.get_ident())

    def take(self) -> bool:
        """Whether this thread was recorded since the last call."""
        threads, self._threads = self._threads, set()
        return threading.get_ident() in threads


class State(dict[Any, Any]):
    """A dict that notices its use, also through a reference taken before the loop."""

    __slots__ = ("activity",)

    def __init__(self, activity: StepActivity) -> None:
        self.activity = activity

    def __setitem__(self, key: Any, value: Any) -> None:
        self.activity.note()
        if self.activity.run_has_ended():
            warn(f"the run has ended, so state[{key!r}] is not saved; assign it inside a step")
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, which a state can hold."""
        return dict, (self.copy(),)


def _noticing(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: State, /, *arguments: Any, **keywords: Any) -> Any:
        self.activity.note()
        return method(self, *arguments, **keywords)

    return call


for _name in ("__getitem__", "__delitem__", "__ior__", "clear", "get", "items"):
    setattr(State, _name, _noticing(getattr(dict, _name)))
for _name in ("pop", "popitem", "setdefault", "update", "values"):
    setattr(State, _name, _noticing(getattr(dict, _name)))


class Artifacts(MutableMapping[str, Any]):
    """Names in order of first assignment. Deferred work may assign from other threads."""

    def __init__(
        self, activity: StepActivity, latest: Callable[[str, int], _native.Stored]
    ) -> None:
        self._activity, self._latest = activity, latest
        self._lock = threading.Lock()
        # With the cursor at which each value was taken: 0 if it was restored, -1 if none ever was.
        self._names: OrderedDict[str, int] = OrderedDict()
        self._removed: set[str] = set()
        self._assigned: dict[str, Artifact] = {}
        # What the assigned paths meant then, since the process may change its folder.
        self._paths: dict[str, Path] = {}
        # Handed over in this boundary. The engine may not have them before it returns.
        self._taking: dict[str, Artifact] = {}

    def __getitem__(self, name: str) -> Any:
        while True:
            with self._lock:
                taken_at = self._names[name]
                for values in (self._assigned, self._taking):
                    if name in values:
                        return values[name]
            try:
                return Stored(self._latest(name, taken_at))
            except NotFound:
                # Unless another thread has removed it meanwhile.
                if self._names.get(name) == taken_at:
                    raise

    def __setitem__(self, name: str, value: Artifact) -> None:
        _artifacts.check(name, value)
        path = Path(os.fsdecode(value)).absolute() if isinstance(value, os.PathLike) else None
        with self._lock:
            self._change()
            self._names.setdefault(name, -1)
            self._assigned[name] = value
            self._paths.pop(name, None)
            if path is not None:
                self._paths[name] = path

    def __delitem__(self, name: str) -> None:
        with self._lock:
            self._change()
            del self._names[name]
            self._assigned.pop(name, None)
            self._paths.pop(name, None)
            self._removed.add(name)

    # The inherited forms of these two would list all names for each one that they remove.
    def clear(self) -> None:
        for name in self:
            with suppress(KeyError):
                del self[name]

    def popitem(self) -> tuple[str, Any]:
        with self._lock:
            name = next(iter(self._names), None)
        if name is None:
            raise KeyError("there is no artifact")
        return name, self.pop(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._names))

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<artifacts {list(self)}>"

    def _change(self) -> None:
        if self._activity.run_has_ended():
            raise Invalid(
                "the run has ended, so this change to run.artifacts cannot be saved; make it "
                "inside a step"
            )
        self._activity.note()

    def restore(self, names: list[str]) -> None:
        with self._lock:
            self._names = OrderedDict.fromkeys(names, 0)
            self._removed.clear()
            self._assigned.clear()
            self._paths.clear()

    def never_taken(self) -> list[str]:
        return [name for name, taken_at in self._names.items() if taken_at < 0]

    def has_mutable_values(self) -> bool:
        """Whether deferred work could still be filling something that waits to be taken."""
        with self._lock:
            return any(map(_artifacts.is_mutable, self._assigned.values()))

    def hand_over(
        self, cursor: int, streams: Streams | None
    ) -> list[tuple[str, _native.Artifact | None]]:
        """Takes the changes since the last call. If it raises, it has taken none."""
        with self._lock:
            changes: list[tuple[str, _native.Artifact | None]]
            changes = [(name, None) for name in self._removed]
            changes += _artifacts.to_native(self._assigned | self._paths, streams)
            self._names.update(dict.fromkeys(self._assigned, cursor))
            self._taking.update(self._assigned)
            self._removed.clear()
            self._assigned.clear()
            self._paths.clear()
            return changes

    def forget_taken(self) -> None:
        """Says that the engine has all that was handed over."""
        with self._lock:
            self._taking.clear()
