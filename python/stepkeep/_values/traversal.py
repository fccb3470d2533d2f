"""The limits on a traversal of a state or an identity: cycles, nesting and repeats.

A stored tree has no references, so a container or a long text is stored again each time that it
appears. Forty lists that each hold the one before twice would unfold into 2^40 values. Each object
is converted once and the size of its repeats is added up, so such a value is refused at once.
"""

from collections.abc import Callable
from typing import Any

from .._key_path import KeyPath, check_text, refuse
from .._native import MAX_NESTING

_LONG = 256
"""Shorter texts repeat in any honest value, and cost no more than a few numbers."""


class Traversal:
    """Converts each object once. With no limit on repeats, it converts each appearance anew."""

    def __init__(self, value_bytes: int, max_repeated_bytes: int | None) -> None:
        self._value_bytes, self._limit = value_bytes, max_repeated_bytes
        self._open: set[int] = set()
        # The object, so that no other takes its id; its result; its height, size, data and made.
        self._done: dict[int, tuple[object, Any, int, int, int, int]] = {}
        self._at_end: list[Callable[[], None]] = []
        self._repeated = self._deepest = 0
        self.size = 0
        """The bytes of all values so far, counting repeats and leaving out tensors."""
        self.data = 0
        """The bytes of its tensors, at each appearance. They are stored once, so have no limit."""
        self.made = 0
        """How many results must not be shared, since each conversion makes another."""
        self.shares_made = False

    def count(self, values: int) -> None:
        self.size += values * self._value_bytes

    def text(self, text: str | bytes, where: KeyPath) -> Any:
        self.size += len(text)
        if len(text) >= _LONG:
            if id(text) in self._done:
                self._repeat(len(text), where)
                return text
            self._done[id(text)] = text, text, 0, 0, 0, 0
        return check_text(text, where) if isinstance(text, str) and not text.isascii() else text

    def enter(
        self, value: object, where: KeyPath, depth: int, convert: Callable[[Any, KeyPath, int], Any]
    ) -> Any:
        """Converts a value that may hold others, and that lies inside `depth` containers."""
        key, deepest = id(value), self._deepest
        if key in self._open:
            raise refuse(where, "contains itself; break the cycle")
        done = None if self._limit is None else self._done.get(key)
        self._deepest = depth if done is None else depth + done[2]
        if self._deepest >= MAX_NESTING:
            raise refuse(where, f"is nested more than {MAX_NESTING} deep; flatten it")
        if done is None:
            size, data, made = self.size, self.data, self.made
            self._open.add(key)
            result = convert(value, where, depth + 1)
            self._open.remove(key)
            size, data, made = self.size - size, self.data - data, self.made - made
            self._done[key] = value, result, self._deepest - depth, size, data, made
        else:
            _, result, _, size, data, made = done
            self.size, self.data, self.made = self.size + size, self.data + data, self.made + made
            self.shares_made |= made > 0
            self._repeat(size, where)
        if deepest > self._deepest:
            self._deepest = deepest
        if not self._open:
            for work in self._at_end:
                work()
        return result

    def at_end(self, work: Callable[[], None]) -> None:
        """Puts off work that unfolds a value, such as `repr`, until the whole has passed."""
        self._at_end.append(work)

    def _repeat(self, size: int, where: KeyPath) -> None:
        self._repeated += size
        if self._limit is not None and self._repeated > self._limit:
            raise refuse(
                where,
                "repeats an earlier value; each repeat is stored in full, and together they pass "
                f"the limit of {self._limit >> 20} MiB. Hold the value once, and refer to it by "
                "a name or an index",
            )
