"""Whether a model can take what the finished steps saved. Nothing here changes it."""

from collections.abc import Collection, Mapping
from typing import Any

from ..._errors import Invalid, Mismatch
from ..detection.metadata import Mark
from ..detection.scan import Survey
from ..diagnostics import Difference, Troubles, mismatch, some
from ..model import serialization, tree
from ..model.slot import REGISTERED
from .origin import Origin
from .record import Holders, Record


def refuse_partitioned(model: Any, paths: Collection[str]) -> None:
    for node in tree.walk(tree.root(model)):
        parameters = node.module._parameters
        # Not through the dict's own methods: reading a parameter there may gather it.
        found = dict.items(parameters) if isinstance(parameters, dict) else ()
        for name, parameter in found:
            if hasattr(parameter, "ds_id") and tree.lies_in(node.path, paths):
                raise Invalid(
                    f"{tree.join(node.path, name)} is a placeholder of DeepSpeed's ZeRO-3, whose "
                    "data track cannot see. Load the model without ZeRO-3 (accelerate's device_map "
                    "and FSDP2 work), or leave track out and put copies of the weights into "
                    "run.artifacts inside deepspeed.zero.GatheredParameters"
                )


def check_safe_classes(records: Collection[Record]) -> None:
    needed = {name for record in records for name in record.needs}
    if needed and (missing := sorted(needed - serialization.safe_classes().keys())):
        raise Mismatch(
            f"the checkpoint holds values of {some(missing)}, which torch's safe list lacks. "
            "Before run.track, import their package, or call torch.serialization.add_safe_globals"
        )


def other_classes(
    live: Survey, origin: Origin, replaced: Mapping[str, str | None], troubles: Troubles
) -> list[Difference]:
    """Where the model lacks the classes that steps left. One that only moved is a warning."""
    wrong: list[Difference] = []
    moved: list[Difference] = []
    for path, saved in replaced.items():
        if (has := live.modules[path].cls if path in live.modules else None) != saved:
            is_moved = has and saved and has != origin.classes.get(path)
            is_moved = is_moved and tree.leaf(has or "") == tree.leaf(saved or "")
            (moved if is_moved else wrong).append((path, saved, has))
    if moved and not wrong:
        troubles.moved_classes(moved)
    return wrong


def fits_as_it_is(live: Survey, holders: Holders) -> bool:
    """Whether every saved tensor can be copied into the model, whatever its classes."""
    return all(
        entry.layout == (live.marks[path].layout() if path in live.marks else None)
        for path, record in holders.items()
        if (entry := record.entries[path]).kind != "value"
    )


def check_layouts(
    marks: Mapping[str, Mark],
    records: Collection[Record],
    holders: Holders,
    origin: Origin,
    rebuilt: Collection[str],
) -> None:
    """Each tensor of these records must be in its first form, or in the one that was saved."""
    owners, positions = {record.path for record in records}, {r.position for r in records}
    held = {path: record for path, record in holders.items() if record.position in positions}
    # One object under two names is stored once.
    stored_objects = {marks[path].identity for path in held if path in marks} - {0}
    differences: list[Difference] = []
    for path, record in held.items():
        entry, mark = record.entries[path], marks.get(path)
        has = mark.layout() if mark is not None and mark.kind in REGISTERED else None
        if record.is_described:
            is_checked = entry.kind in ("parameter", "buffer", "gone")
            is_checked &= mark is None or mark.kind != "transient"
            if not is_checked or has == origin.layout(path) or tree.parent(path) in rebuilt:
                continue
        if has != entry.layout:
            differences.append((path, entry.layout, has))
    for path, mark in marks.items():
        is_unsaved = path not in holders and mark.identity not in stored_objects
        is_unsaved &= mark.kind in REGISTERED and tree.parent(path) not in rebuilt
        if is_unsaved and tree.lies_in(path, owners):
            differences.append((path, None, mark.layout()))
    if differences:
        raise mismatch(sorted(differences))
