"""The handle that `Run.track_changes` gives."""

from collections.abc import Iterable

from .._arguments import is_iterable, of_type, whole_number, wrong
from .._tracking import ChangeStore
from .containers import StepActivity


class Tracker:
    """Loads the finished steps' changes into a model. `Run.track_changes` returns one."""

    def __init__(self, store: ChangeStore, activity: StepActivity) -> None:
        self._store, self._activity = store, activity

    def load(self, count: int | None = None) -> None:
        """Loads the finished steps that the model lacks: all, or those among the first `count`.

        A tensor that several finished steps changed is loaded with the last of them. What you
        change in the model before the first call is not saved, since every attempt repeats that.

        In a replay, load each reused step before its boundary. The model is then as it was after
        the first `count` steps.

        Raises:
            Invalid: The run has no steps yet.
            Mismatch: The model cannot take what the steps saved.
        """
        self._store.load(None if count is None else whole_number("count", count))

    def compare(self, names: Iterable[str]) -> None:
        """Names modules that the next step may change, so that every byte of them is compared.

        Call it before the step's work. A name does not include the module's children. In a reused
        step, name the modules that you are about to run.

        Raises:
            Invalid: A name is not a submodule's, or finished steps are not loaded yet.
        """
        if isinstance(names, str) or not is_iterable(names):
            raise wrong("compare's argument", 'several names, such as ["layers.0"]', names)
        self._activity.note()
        self._store.compare([of_type("a module's name", name, str) for name in names])
