"""Whether a model can take what the finished steps saved. Nothing here changes it."""

from collections.abc import Collection, Mapping
from typing import Any

from ..._errors import Invalid, Mismatch
from ..detection.metadata import SlotInfo
from ..detection.scan import Scan
from ..diagnostics import Diagnostics, Difference, list_names, mismatch
from ..model import serialization, tree
from ..model.slot import REGISTERED
from .origin import Origin
from .record import Holders, StepRecord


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


def check_safe_classes(records: Collection[StepRecord]) -> None:
    needed = {name for record in records for name in record.needs}
    if needed and (missing := sorted(needed - serialization.safe_classes().keys())):
        raise Mismatch(
            f"the checkpoint holds values of {list_names(missing)}, which torch's safe list lacks. "
            "Before run.track, import their package, or call torch.serialization.add_safe_globals"
        )


def other_classes(
    live: Scan, origin: Origin, replaced: Mapping[str, str | None], diagnostics: Diagnostics
) -> list[Difference]:
    """Lists where the model lacks the saved classes. A class that only moved is a warning."""
    wrong: list[Difference] = []
    moved: list[Difference] = []
    for path, saved in replaced.items():
        if (has := live.modules[path].cls if path in live.modules else None) != saved:
            is_moved = has and saved and has != origin.classes.get(path)
            is_moved = is_moved and tree.leaf(has or "") == tree.leaf(saved or "")
            (moved if is_moved else wrong).append((path, saved, has))
    if moved and not wrong:
        diagnostics.moved_classes(moved)
    return wrong


def layouts_match(live: Scan, holders: Holders) -> bool:
    """Whether every saved tensor can be copied into the model, whatever its classes."""
    return all(
        entry.layout == (live.infos[path].layout() if path in live.infos else None)
        for path, record in holders.items()
        if (entry := record.entries[path]).kind != "value"
    )


def check_layouts(
    infos: Mapping[str, SlotInfo],
    records: Collection[StepRecord],
    holders: Holders,
    origin: Origin,
    rebuilt: Collection[str],
) -> None:
    """Each tensor of these records must be in its first form, or in the one that was saved."""
    owners, positions = {record.path for record in records}, {r.position for r in records}
    held = {path: record for path, record in holders.items() if record.position in positions}
    # One object under two names is stored once.
    stored_objects = {infos[path].identity for path in held if path in infos} - {0}
    differences: list[Difference] = []
    for path, record in held.items():
        entry, info = record.entries[path], infos.get(path)
        has = info.layout() if info is not None and info.kind in REGISTERED else None
        if record.is_described:
            is_checked = entry.kind in ("parameter", "buffer", "gone")
            is_checked &= info is None or info.kind != "transient"
            if not is_checked or has == origin.layout(path) or tree.parent(path) in rebuilt:
                continue
        if has != entry.layout:
            differences.append((path, entry.layout, has))
    for path, info in infos.items():
        is_unsaved = path not in holders and info.identity not in stored_objects
        is_unsaved &= info.kind in REGISTERED and tree.parent(path) not in rebuilt
        if is_unsaved and tree.lies_in(path, owners):
            differences.append((path, None, info.layout()))
    if differences:
        advice = (
            "\nLoad the original model afresh. If the first release of stepkeep began this root, "
            "and its steps changed these shapes or dtypes, use run.track(model, rebuild=fn), "
            "where fn(step) changes them again"
        )
        raise mismatch(sorted(differences), advice)
