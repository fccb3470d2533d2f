"""A job that lives in `run.state`, `run.artifacts` and a tracked model."""

from collections.abc import Callable
from typing import Any

from . import _native
from ._containers import Artifacts, State, Use
from ._errors import Invalid, Mismatch
from ._job import Changes, Handles, Job
from ._steps import Row, Step
from ._tracking import PREFIX, Notes, Tracker


class LoopJob(Job):
    def __init__(self, rng: bool, latest: Callable[[str, int], _native.Stored]) -> None:
        super().__init__(rng)
        self.use = Use()
        self.state = State(self.use)
        self.artifacts = Artifacts(self.use, latest)
        self._tracker: Tracker | None = None
        self._stored_notes: Notes | None = None
        self._finished: tuple[str, int] | None = None
        """The name of the step that this attempt finished last, and the cursor after it."""

    def track(
        self,
        model: object,
        plan: list[Row],
        cursor: int,
        *,
        rebuild: Callable[[Step], object] | None,
        strict: bool,
    ) -> None:
        names = [name for _, _, name in plan]
        if self._tracker is not None or self._finished is not None:
            raise Invalid("call run.track once, before the first step")
        tracker = Tracker(model, names, self._stored_notes or {})
        tracker.load(names[:cursor], self.artifacts)
        self._tracker = tracker

    def module(self, name: str) -> Any:
        if self._tracker is None:
            raise Invalid("step.module needs run.track(model) before the loop")
        self.use.note()
        return self._tracker.module(name)

    def check_tracked(self) -> None:
        if self._stored_notes is not None and self._tracker is None:
            raise Mismatch(
                "the checkpoint was made with run.track, and this run has not called it, "
                "so the model lacks the finished steps"
            )

    def after_step(self, name: str, cursor: int) -> None:
        super().after_step(name, cursor)
        self.check_tracked()
        self._finished = name, cursor

    def hand_over(self) -> Changes:
        name, cursor = self._finished or ("", 0)
        if self._tracker is not None or self.artifacts.has_mutable_values():
            # Deferred work may still be writing the memory that is about to be read.
            self.quiesce()
        self.deferred.poll()
        if self._tracker is not None:
            self.artifacts[PREFIX + name] = self._tracker.save(name)
        return self.artifacts.hand_over(cursor)

    def capture(self) -> tuple[object, None]:
        extras = {} if self._tracker is None else {"tracked": self._tracker.notes}
        return self._pack(self.state.copy(), extras), None

    def restore(self, tree: object, handles: Handles) -> None:
        state, extras = self._unpack(tree)
        if not isinstance(state, dict):
            raise Mismatch("the checkpoint's state is no dict; resume it with its adapter")
        self.state.clear()
        self.state.update(state)
        self.artifacts.restore([name for name, _ in handles])
        self._stored_notes = extras.get("tracked")
