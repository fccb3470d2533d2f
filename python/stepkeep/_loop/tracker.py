"""The handle that `Run.track_changes` gives."""

from collections.abc import Iterable

from .._arguments import is_iterable, of_type, whole_number, wrong
from .._tracking import ChangeStore
from .containers import StepActivity


class Tracker:
    """Loads the finished steps into a model, and is told where the next step will write."""

    def __init__(self, store: ChangeStore, activity: StepActivity) -> None:
        self._store, self._activity = store, activity

    def load(self, count: int | None = None) -> None:
        """Loads the finished steps that the model lacks: all, or those among the first `count`.

        A tensor that a later finished step changed again is left for that step. What the program
        changed before its first call is not saved, since every attempt does that again.

        In a replay, load each reused step before its boundary. The model is then as it was after
        the first `count` steps.

        Raises:
            Invalid: The run has no steps yet.
            Mismatch: The model cannot take what the steps saved.
        """
        self._store.load(None if count is None else whole_number("count", count))

    def compare(self, names: Iterable[str]) -> None:
        """Names modules that the next step may change. Every byte of them is then compared.

        Call it before the step's work. A module counts without its children. In a reused step, name
        the modules that you are about to run.

        Raises:
            Invalid: A name is no submodule, or finished steps are not loaded yet.
        """
        if isinstance(names, str) or not is_iterable(names):
            raise wrong("compare's argument", 'several names, such as ["layers.0"]', names)
        self._activity.note()
        self._store.compare([of_type("a module's name", name, str) for name in names])
