"""`run.state` and `run.artifacts`. Both tell the run when a step uses them."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from .. import _artifacts, _native
from .._artifacts import Artifact, Stored
from .._errors import Invalid, NotFound, warn


class Use:
    """Which threads have used what the run saves. Only the loop's own counts, because a pool
    that was handed all steps at once would otherwise vouch for those that it has not done."""

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self.closed = False

    def note(self) -> None:
        self._threads.add(threading.get_ident())

    def take(self) -> bool:
        """Whether this thread has used any since the last call."""
        threads, self._threads = self._threads, set()
        return threading.get_ident() in threads


class State(dict[Any, Any]):
    """A dict that notices its use, also through a reference taken before the loop."""

    __slots__ = ("use",)

    def __init__(self, use: Use) -> None:
        self.use = use

    def __setitem__(self, key: Any, value: Any) -> None:
        self.use.note()
        if self.use.closed:
            warn(f"the run has ended, so state[{key!r}] is not saved")
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, which a state can hold."""
        return dict, (self.copy(),)


def _noticing(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: State, /, *arguments: Any, **keywords: Any) -> Any:
        self.use.note()
        return method(self, *arguments, **keywords)

    return call


for _name in ("__getitem__", "__delitem__", "__ior__", "clear", "get", "items"):
    setattr(State, _name, _noticing(getattr(dict, _name)))
for _name in ("pop", "popitem", "setdefault", "update", "values"):
    setattr(State, _name, _noticing(getattr(dict, _name)))


class Artifacts(MutableMapping[str, Any]):
    """Names in order of first assignment. Deferred work may assign from other threads."""

    def __init__(self, use: Use, latest: Callable[[str, int], _native.Stored]) -> None:
        self._use, self._latest = use, latest
        self._lock = threading.Lock()
        # With the cursor at which each value was taken: 0 if it was restored, -1 if none ever was.
        self._names: dict[str, int] = {}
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

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._names))

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<artifacts {list(self)}>"

    def _change(self) -> None:
        if self._use.closed:
            raise Invalid("the last step has been committed, so this change could not be saved")
        self._use.note()

    def restore(self, names: list[str]) -> None:
        with self._lock:
            self._names = dict.fromkeys(names, 0)
            self._removed.clear()
            self._assigned.clear()
            self._paths.clear()

    def never_taken(self) -> list[str]:
        return [name for name, taken_at in self._names.items() if taken_at < 0]

    def has_mutable_values(self) -> bool:
        """Whether deferred work could still be filling something that waits to be taken."""
        with self._lock:
            return any(
                isinstance(v, bytearray | memoryview | Mapping) for v in self._assigned.values()
            )

    def hand_over(self, cursor: int) -> list[tuple[str, _native.Artifact | None]]:
        """The changes since the last call. After an error they are all still here."""
        with self._lock:
            changes: list[tuple[str, _native.Artifact | None]]
            changes = [(name, None) for name in self._removed]
            values = self._assigned | self._paths
            changes += [(name, _artifacts.to_native(name, value)) for name, value in values.items()]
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
