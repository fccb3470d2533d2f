"""A job that the caller's adapter saves and restores."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .. import _artifacts
from .._artifacts import Artifact, Stored
from .._errors import Invalid
from .job import Changes, Handles, Job


class Adapter(Protocol):
    """An object that saves and restores a job itself, in place of `run.state` and the rest.

    Every method is called on the loop's thread. Besides `capture` and `restore`, it may have:

    - `committed(artifacts)`, which gets the `Stored` handles of a capture once that is durable.
      Each boundary then waits for its commit.
    - `takes_committed_late = True`, to spare that wait. `committed` may then be called after the
      next step has run.
    - `allows_trial_capture = False`. Otherwise `capture` is called at the first boundary even if
      no commit is due, to find errors early.
    - `replay(reused, artifacts)`, which `replay=True` needs. It gets the number of steps that a
      fork kept, and their artifacts.
    """

    def capture(self) -> tuple[Any, Mapping[str, Artifact]]:
        """Returns the state and every artifact. Give unchanged ones as their `Stored` handles."""

    def restore(self, state: Any, artifacts: dict[str, Stored], /) -> object:
        """On a resume, sets the job to the state and the artifacts that `capture` returned."""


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
