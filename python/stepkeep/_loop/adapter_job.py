"""A job that the caller's adapter saves and restores."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .. import _artifacts
from .._artifacts import Artifact, Stored
from .._errors import Invalid
from .job import Changes, Handles, Job


class Adapter(Protocol):
    """An object that saves and restores a job itself, in place of `run.state` and the rest.

    It may also have `committed(artifacts)`, which gets the handles of a capture once that is
    durable. The boundary then waits for its commit, unless the adapter has the attribute
    `takes_committed_late = True`: the handles may then come after the next step has run.
    `capture` is also tried at the first boundary, unless `allows_trial_capture = False`.
    With `replay=True` it needs `replay(reused, artifacts)`, which gets what a fork took over.
    Every method is called on the loop's thread.
    """

    def capture(self) -> tuple[Any, Mapping[str, Artifact]]:
        """The state, and every artifact. Give the unchanged ones as their `Stored` handles."""

    def restore(self, state: Any, artifacts: dict[str, Stored], /) -> object:
        """Takes the job to a stored generation."""


class AdapterJob(Job):
    def __init__(self, rng: bool, adapter: Adapter) -> None:
        super().__init__(rng)
        self._adapter = adapter
        # The engine reads these two.
        self.takes_committed_late = getattr(adapter, "committed", None) is None or bool(
            getattr(adapter, "takes_committed_late", False)
        )
        self.allows_trial_capture = bool(getattr(adapter, "allows_trial_capture", True))

    def capture(self) -> tuple[object, Changes]:
        match self._adapter.capture():
            case (state, Mapping() as artifacts):
                changes = _artifacts.each_to_native(artifacts, self.streams)
                return self._pack(state, {}), changes
        raise Invalid("an adapter's capture() must return (state, a mapping of all artifacts)")

    def restore(self, tree: object, handles: Handles) -> None:
        self._adapter.restore(self._unpack(tree)[0], _artifacts.wrap(handles))

    def replay(self, reused: int, handles: Handles, remnant: object) -> None:
        if (replay := getattr(self._adapter, "replay", None)) is None:
            raise Invalid("with replay=True, an adapter needs the method replay(reused, artifacts)")
        self.reused = reused
        replay(reused, _artifacts.wrap(handles))

    def committed(self, handles: Callable[[], Handles]) -> None:
        if (committed := getattr(self._adapter, "committed", None)) is not None:
            committed(_artifacts.wrap(handles()))
