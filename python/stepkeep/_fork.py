"""Making a new root that goes on from any finished step of another."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from . import _native
from ._arguments import of_type, path_of, paths_of, whole_number
from ._errors import Invalid
from ._key_path import check_name


@dataclass(frozen=True, kw_only=True)
class Fork:
    """Describes the root that `fork` made."""

    cursor: int
    """How many finished steps the new root has."""
    replay: bool
    """Whether it lacks the state after those steps, so that its run needs `replay=True`."""


def fork(
    root: str | os.PathLike[str],
    new: str | os.PathLike[str],
    *,
    at: int | str | None = None,
    before: str | None = None,
    allow_changes: Iterable[str] = (),
    replay: bool = False,
) -> Fork:
    """Makes a new root with the first steps of another, so that a job can go on from there.

    Args:
        root: The root to fork. It is only read, and a run may be using it.
        new: The folder for the new root.
        at: How many steps to keep, or the name of the last step to keep.
        before: In place of `at`, the name of the first step to do again.
        allow_changes: Paths of the identity that may differ until the fork commits a step.
        replay: Leaves the state out even if `root` has it, so that the job computes it again.

    Raises:
        NotFound: There is no such finished step, or a later one replaced an artifact.
        Invalid: `new` holds something already.
        Corrupt: Stored data is missing.
    """
    point: int | tuple[str, bool]
    if (at is None) == (before is None):
        raise Invalid("fork needs exactly one of at= and before=, to say which steps to keep")
    if before is not None:
        point = of_type("before", before, str), False
    else:
        point = (at, True) if isinstance(at, str) else whole_number("at", at)
    if isinstance(point, tuple):
        check_name(point[0], "a step's name")
    cursor, replay = _native.fork(
        path_of("root", root),
        path_of("new", new),
        point,
        paths_of("allow_changes", allow_changes),
        of_type("replay", replay, bool),
    )
    return Fork(cursor=cursor, replay=replay)
