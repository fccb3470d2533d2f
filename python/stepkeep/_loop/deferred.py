"""Work that a commit must wait for."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from .._errors import Invalid


class Future(Protocol):
    def result(self) -> object: ...


class Deferred:
    def __init__(self) -> None:
        self._futures: deque[Future] = deque()
        self._failure: Exception | None = None
        self.at_this_boundary: Callable[[], object] | None = None

    def add(self, future: Future) -> None:
        if not callable(getattr(future, "result", None)):
            raise Invalid(f"defer takes a future with a result() method, not {future!r:.80}")
        self._futures.append(future)

    @property
    def is_idle(self) -> bool:
        return not self._futures and self.at_this_boundary is None

    def poll(self) -> None:
        """Drops finished work. If any has failed, waits for the rest and raises its error."""
        while self._futures and getattr(self._futures[0], "done", bool)():
            try:
                self._futures[0].result()
            except Exception:
                self.quiesce()
            self._futures.popleft()

    def quiesce(self) -> None:
        """Waits for all work, also what is added meanwhile, and then raises the first failure."""
        wait, self.at_this_boundary = self.at_this_boundary, None
        while wait is not None or self._futures:
            try:
                (wait or self._futures.popleft().result)()
            except Exception as error:
                self._failure = self._failure or error
            wait = None
        if self._failure is not None:
            raise self._failure
