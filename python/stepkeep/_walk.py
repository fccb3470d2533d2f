"""The limits on a walk through a state or an identity: cycles, nesting and repeats.

A stored tree has no references, so a container or a long text is stored again each time that it
appears. Forty lists that each hold the one before twice would unfold into 2^40 values. The walk
converts each object once and adds up what its repeats would take, so it refuses those at once.
"""

from collections.abc import Callable
from typing import Any

from ._native import MAX_NESTING
from ._place import Place, check_text, refuse

_LONG = 256
"""Shorter texts repeat in any honest value, and cost no more than a few numbers."""


class Walk:
    def __init__(self, value_bytes: int, max_repeated_bytes: int) -> None:
        self._value_bytes, self._limit = value_bytes, max_repeated_bytes
        self._open: set[int] = set()
        # The object, so that no other takes its id; and its result, size and height.
        self._done: dict[int, tuple[object, Any, int, int]] = {}
        self._repeated = self._deepest = 0
        self.size = 0
        """The bytes of all that was walked, unfolded."""

    def count(self, values: int) -> None:
        self.size += values * self._value_bytes

    def text(self, text: str | bytes, place: Place) -> Any:
        if len(text) >= _LONG:
            if (done := self._done.get(id(text))) is not None:
                self._repeat(done[2], place)
                return text
            self._done[id(text)] = text, text, len(text), 0
        self.size += len(text)
        return check_text(text, place) if isinstance(text, str) else text

    def enter(
        self, value: object, place: Place, depth: int, convert: Callable[[Any, Place, int], Any]
    ) -> Any:
        """Converts a value that may hold others, and that lies inside `depth` containers."""
        key = id(value)
        if key in self._open:
            raise refuse(place, "contains itself")
        done = self._done.get(key)
        bottom = depth if done is None else depth + done[3]
        if bottom >= MAX_NESTING:
            raise refuse(place, f"is nested more than {MAX_NESTING} deep")
        deepest = self._deepest
        if done is None:
            size, self._deepest = self.size, depth
            self._open.add(key)
            result = convert(value, place, depth + 1)
            self._open.remove(key)
            bottom = self._deepest
            self._done[key] = value, result, self.size - size, bottom - depth
        else:
            result = done[1]
            self._repeat(done[2], place)
        self._deepest = max(deepest, bottom)
        return result

    def _repeat(self, size: int, place: Place) -> None:
        self.size += size
        self._repeated += size
        if self._repeated > self._limit:
            raise refuse(
                place,
                "repeats an earlier value; each repeat is stored in full, and together they pass "
                f"the limit of {self._limit >> 20} MiB. Hold the value once, and refer to it by "
                "a name or an index",
            )
