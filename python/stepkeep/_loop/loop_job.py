"""A job that lives in `run.state`, `run.artifacts` and a tracked model."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

from .. import _artifacts
from .._artifacts import PRIVATE, Stored
from .._errors import Invalid, Mismatch
from .._steps import Row, Step
from .._tracking import ChangeStore, ModuleStore
from .attempt import Attempt
from .containers import Artifacts, State, StepActivity
from .job import Changes, Handles, Job, split


class LoopJob(Job):
    def __init__(self, rng: bool, attempt: Attempt, root: str) -> None:
        super().__init__(rng)
        self.activity = StepActivity(attempt.was_closed)
        self.state = State(self.activity)
        self.artifacts = Artifacts(self.activity, attempt.latest)
        self._attempt, self._root = attempt, root
        self._store: ModuleStore | None = None
        self._rebuilding: ModuleStore | None = None
        self._restored: dict[str, Any] = {}
        """What the package had added to the state that was resumed."""
        self._private: dict[str, Stored] = {}
        self._has_finished_a_step = False
        self._state_is_checked = False

    @property
    def format_version(self) -> int:
        """The oldest format version whose readers can resume this job."""
        return 2 if self._store is not None and self._store.is_described else 1

    def track(
        self,
        model: object,
        plan: list[Row],
        cursor: int,
        *,
        rebuild: Callable[[Step], object] | None,
        strict: bool,
        works_ahead: bool | None,
    ) -> None:
        self._check_untracked()

        def rebuild_at(position: int) -> None:
            step = Step(*plan[position])
            step._job = self
            if rebuild is not None:
                rebuild(step)

        names, engine = [name for _, _, name in plan], self._attempt.engine
        store = ModuleStore(
            model,
            names,
            engine.scratch,
            rebuilds=bool(rebuild),
            strict=strict,
            root=self._root,
            works_ahead=works_ahead,
            device_for=engine.device_for,
        )
        self._rebuilding = store
        try:
            stored = ChainMap(self._private, self.artifacts)
            store.restore(max(cursor, self.reused), self._restored, stored, rebuild_at)
        finally:
            self._rebuilding = None
        self._store = store
        if self._ready:
            store.absorb_set_up()

    def track_changes(self, model: object, replicas: object) -> ChangeStore:
        """Scans the model now. Call `resume_changes` once the run has its steps."""
        self._check_untracked()
        engine = self._attempt.engine
        self._store = ChangeStore(
            model, engine.scratch, lambda: engine.tick(None), replicas, engine.device_for
        )
        return self._store

    def resume_changes(self, store: ChangeStore, plan: list[Row], cursor: int) -> None:
        names = [name for _, _, name in plan]
        store.resume(names, cursor, self.reused, self._restored, self._private)

    def _check_untracked(self) -> None:
        if self._store or self._rebuilding or self._has_finished_a_step:
            raise Invalid("call run.track or run.track_changes only once, before the first step")

    def module(self, name: str) -> Any:
        if (store := self._store or self._rebuilding) is None or isinstance(store, ChangeStore):
            raise Invalid("step.module needs run.track(model) before the loop")
        self.activity.note()
        return store.module(name)

    def note_activity(self) -> None:
        self.activity.note()

    def check_tracked(self) -> None:
        if "tracked" in self._restored and self._store is None:
            call = "run.track_changes" if self._restored.get("changes_only") else "run.track"
            raise Mismatch(
                f"the checkpoint was made with {call}, and this run has not called it, "
                f"so the model lacks the finished steps; call {call}(model) before the loop"
            )
        if isinstance(self._store, ChangeStore):
            self._store.check_loaded()

    def check_at_end(self) -> None:
        self.check_tracked()
        if self._store is not None and not self._ready:
            self._store.check_remade()

    def before_steps(self) -> None:
        if self._store is not None and not self._ready:
            self._store.absorb_set_up()
        super().before_steps()

    def after_step(self) -> None:
        super().after_step()
        self.check_tracked()
        self._has_finished_a_step = True

    def after_boundary(self) -> None:
        self.artifacts.forget_taken()

    def hand_over(self) -> Changes:
        if self._store is not None or self.artifacts.has_mutable_values():
            # Deferred work may still be writing the memory that is about to be read.
            self.quiesce()
        self.deferred.poll()
        self._check_state_once()
        cursor = self._attempt.cursor
        private: Changes = []
        if self._store is not None and cursor <= self.reused:
            self._store.check_reused(cursor - 1)
        elif self._store is not None:
            public, private = self._store.save(cursor - 1)
            self.artifacts.update(public)
        return self.artifacts.hand_over(cursor, self.streams) + private

    def _check_state_once(self) -> None:
        """Refuses an unsavable state at the first boundary, and not at a later commit."""
        if not self._state_is_checked:
            try:
                self.check_state(self.state.copy())
            except Exception:
                # Deferred work may have been in the middle of changing it.
                self.quiesce()
                self.check_state(self.state.copy())
            self._state_is_checked = True

    def capture(self) -> tuple[object, None]:
        extras = {} if self._store is None else self._store.state()
        return self._pack(self.state.copy(), extras), None

    def restore(self, tree: object, handles: Handles) -> None:
        state, self._restored = self._unpack(tree)
        if not isinstance(state, dict):
            raise Mismatch(
                "the checkpoint's state is not a dict, so an adapter saved it; pass that as "
                "Run(..., adapter=...)"
            )
        self.state.clear()
        self.state.update(state)
        self._take(handles, is_tracked="tracked" in self._restored)

    def replay(self, reused: int, handles: Handles, remnant: object) -> None:
        """`remnant` is what the fork kept of the state, unless `restore` has had a whole one."""
        self.reused = reused
        if remnant is not None:
            _, self._restored = split(remnant)
            # If the state was damaged, only the artifacts tell.
            self._take(handles, is_tracked="tracked" in self._restored or not remnant)

    def _take(self, handles: Handles, *, is_tracked: bool) -> None:
        self._private = _artifacts.wrap(
            h for h in handles if is_tracked and h[0].startswith(PRIVATE)
        )
        self.artifacts.restore([name for name, _ in handles if name not in self._private])
