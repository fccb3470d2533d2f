"""Steps, and the ways to give a plan."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, SupportsFloat, SupportsIndex, TypeAlias

from ._arguments import is_iterable, of_type, whole_number
from ._errors import Invalid
from ._key_path import check_text
from ._native import MAX_STEPS

Row: TypeAlias = tuple[str, int, str]


class _Job(Protocol):
    """What a step needs of the run that gave it out."""

    def module(self, name: str) -> Any: ...

    def note_activity(self) -> None: ...


class Step:
    """One unit of work, such as a layer.

    Iterating a `Run` yields these. Make them yourself only for a job with several kinds of step.
    """

    __slots__ = ("_job", "_log", "_reused", "_row")

    def __init__(self, kind: str, index: int, name: str) -> None:
        kind, name = of_type("a step's kind", kind, str), of_type("a step's name", name, str)
        self._row: Row = (kind, whole_number("a step's index", index), name)
        self._job: _Job | None = None
        self._log: Callable[[Mapping[str, object]], None] | None = None
        self._reused = False

    @property
    def kind(self) -> str:
        """What sort of work it is. It is `"step"` if the steps were given as names or a count."""
        return self._row[0]

    @property
    def index(self) -> int:
        """Its number among the steps of its kind."""
        return self._row[1]

    @property
    def name(self) -> str:
        """Its name, like `"model.layers.3"`. For a count of steps it is the index as text."""
        return self._row[2]

    @property
    def module(self) -> Any:
        """The submodule of this name, in the model that was given to `Run.track`."""
        if self._job is None:
            raise Invalid("step.module needs run.track(model), and a step that the run gave you")
        return self._job.module(self.name)

    @property
    def reused(self) -> bool:
        """Whether a fork has this step's results already, so that it must only update the state."""
        return self._reused

    def log(self, /, **numbers: SupportsFloat) -> None:
        """Records numbers for this step, such as `loss=0.02`, which `stepkeep log` shows.

        A reused step keeps the numbers that it had.

        Raises:
            Invalid: A value is not a single number, or the run has ended.
        """
        if self._log is None:
            raise Invalid("step.log needs a step that the run gave you; use run.log instead")
        self._log(numbers)

    def skip(self) -> None:
        """Says that this step is finished although it changed nothing that the run saves."""
        if self._job is not None:
            self._job.note_activity()

    def __eq__(self, other: object) -> bool:
        return self._row == other._row if isinstance(other, Step) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._row)

    def __repr__(self) -> str:
        return f"Step{self._row!r}"

    def __reduce__(self) -> tuple[type["Step"], Row]:
        return Step, self._row


Steps: TypeAlias = SupportsIndex | Iterable[str | Step]
"""The steps of a job: a count, or their names or `Step`s in order."""


def plan_of(steps: Any) -> list[Row]:
    """Lists a plan's steps. It stops one past the limit, and the library refuses that."""
    if isinstance(steps, str | bytes | set | frozenset):
        kind = type(steps).__name__
        raise Invalid(f"steps must be a count, or names or Steps in a fixed order, not a {kind}")
    if not is_iterable(steps):
        steps = map(str, range(whole_number("steps", steps)))
    elif isinstance(steps, range) and (not steps or steps == range(steps[-1] + 1)):
        steps = map(str, steps)
    return [_row(*step) for step in enumerate(itertools.islice(steps, MAX_STEPS + 1))]


def _row(position: int, step: object) -> Row:
    if isinstance(step, Step):
        return step._row
    if isinstance(step, str):
        return ("step", position, check_text(step, ("steps", position)))
    raise Invalid(
        f"steps[{position}] must be a name or a Step, not a {type(step).__name__}; give names such "
        'as "model.layers.0", or a count of steps'
    )
