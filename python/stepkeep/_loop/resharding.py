"""Making one rank's share of what another number of ranks committed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from .. import _artifacts, _native
from .._arguments import of_type, several, whole_number
from .._artifacts import PRIVATE, Artifact, Stored
from .._errors import Invalid
from .._reader import Snapshot
from .._tensors import allocation
from .._tracking.records.record import MODULE
from .._values import global_rng
from .._values.encode import encode
from .job import Changes, join, split

Reshard: TypeAlias = Callable[[Sequence[Snapshot], int, int], tuple[Any, Mapping[str, Artifact]]]


class _OldRanks(Sequence[Snapshot]):
    """Gives a new snapshot each time, so that a loop over them holds one state at a time."""

    def __init__(self, ranks: list[_native.Snapshot]) -> None:
        self._ranks = ranks

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _OldRanks(self._ranks[index])
        return Snapshot(self._ranks[index], "cpu")


def share_of(
    reshard: Reshard, old: list[_native.Snapshot], rank: int, size: int
) -> tuple[object, Changes]:
    """Calls `reshard`, and adds what the package keeps itself: generators and a tracked model."""
    own = old[min(rank, len(old) - 1)]
    _, extras = split(own.state.read(lambda *wanted: allocation.allocate(None, *wanted)))
    if rank >= len(old) and "rng" in extras:
        # Or two ranks would draw the same numbers.
        extras["rng"] = encode(global_rng.capture(), "the random state")
    ours = (PRIVATE, MODULE) if "tracked" in extras else (PRIVATE,)
    models = [_artifacts.wrap(a for a in each.artifacts if a[0].startswith(ours)) for each in old]
    match reshard(_OldRanks(old), rank, size):
        case (state, Mapping() as artifacts):
            _refuse_different(models, artifacts)
            model = models[min(rank, len(old) - 1)]
            changes = _artifacts.each_to_native(model, None)
            changes += _artifacts.each_to_native(artifacts, None)
            return join(encode(state, "state"), extras), changes
    raise Invalid("reshard must return (state, a mapping of all this rank's artifacts)")


def _refuse_different(models: list[dict[str, Stored]], given: Mapping[str, object]) -> None:
    """A rank takes over one old rank's tracked model, which must then have the work of all."""
    # Replicas store nothing. A description may differ in the device that it names.
    models = [model for model in models if model]
    for name in sorted({name for model in models for name in model} - given.keys()):
        if not name.endswith(".json") and len({model.get(name) for model in models}) > 1:
            raise Invalid(
                f"the old ranks' tracked models differ, as in the artifact {name!r}, so another "
                "number of ranks would lose some of their work; resume with the number that the "
                "job had"
            )


def split_batches(
    *keys: object, shared: Iterable[object] = (), counts: Iterable[int] | None = None
) -> Reshard:
    """Makes a function for `Run(reshard=...)` that divides lists of batches among the new ranks.

    The old ranks' lists are joined in order and cut again. Every rank gets every artifact.

    Args:
        keys: The keys of the state that hold such lists.
        shared: All its other keys. Their values must be the same on all ranks.
        counts: How many batches each new rank gets. By default they differ by at most one, and the
            first ranks get more.
    """
    common = several(shared)
    wanted = (
        None
        if counts is None
        else [whole_number("each of counts", count) for count in several(counts)]
    )

    def reshard(old: Sequence[Snapshot], rank: int, size: int) -> tuple[Any, dict[str, Stored]]:
        state: dict[Any, Any] = {}
        lengths: dict[Any, list[int]] = {}
        artifacts: dict[str, Stored] = {}
        for number, snapshot in enumerate(old):
            _add_artifacts(artifacts, snapshot.artifacts)
            for key, value in of_type("the state for split_batches", snapshot.state, dict).items():
                if key in keys and isinstance(value, list | tuple):
                    lengths.setdefault(key, [0] * len(old))[number] = len(value)
                elif key in common or (key in keys and value is None):
                    both = (encode(each, "state") for each in (state.setdefault(key, value), value))
                    if not _native.are_equal(*both):
                        raise Invalid(
                            f"state[{key!r}] differs between the old ranks, so split_batches "
                            "cannot give it to all; write a reshard function that divides it"
                        )
                else:
                    raise Invalid(
                        f"split_batches cannot divide state[{key!r}]; if it is a list of batches, "
                        f"use split_batches({key!r}), and if it is the same on all ranks, use "
                        f"split_batches(..., shared=[{key!r}])"
                    )
        ranges = {key: _range(key, sum(each), rank, size, wanted) for key, each in lengths.items()}
        state |= {key: [] for key in ranges}
        for number, snapshot in enumerate(old):
            for key, (first, end) in ranges.items():
                before = sum(lengths[key][:number])
                start, stop = max(first - before, 0), min(end - before, lengths[key][number])
                if start < stop:
                    state[key] += snapshot.state[key][start:stop]
        return state, artifacts

    return reshard


def _add_artifacts(artifacts: dict[str, Stored], others: Mapping[str, Stored]) -> None:
    for name, stored in others.items():
        if artifacts.setdefault(name, stored) != stored:
            raise Invalid(
                f"the old ranks have different artifacts named {name!r}, so split_batches cannot "
                "give them to all; write a reshard function that divides them"
            )


def _range(
    key: object, total: int, rank: int, size: int, counts: list[int] | None
) -> tuple[int, int]:
    """The position of this rank's first batch, and of the one after its last."""
    if counts is None:
        counts = [total // size + (each < total % size) for each in range(size)]
    if (sum(counts), len(counts)) != (total, size):
        raise Invalid(
            f"the old ranks have {total} batches in state[{key!r}], and the {size} new ones "
            f"expect {counts}; give one count for each new rank, with that sum"
        )
    ends = [0, *accumulate(counts)]
    return ends[rank], ends[rank + 1]
