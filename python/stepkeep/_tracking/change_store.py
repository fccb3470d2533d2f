"""The module store for steps that have no module of their own: only what changed is saved."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._artifacts import Stored
from .._errors import Invalid, Mismatch
from .._tensors import torch_backend
from .detection import fingerprints
from .detection.fingerprints import Batch, Fingerprint
from .detection.scan import Scan
from .diagnostics import NOT_LOADED, mismatch
from .model import tensors, tree
from .model.slot import REGISTERED, Scratch, Slot
from .model.slots import slots_of
from .module_store import ModuleStore, Saved
from .records.loading import Loader
from .records.origin import Origin
from .records.record import StepRecord
from .records.replicas import Broadcast
from .records.saving import Saver

_NO_MODULE = "<no module>"
"""The module path of these records. It matches no module."""


class ChangeStore(ModuleStore):
    """Call `resume`, and then for each step either `load`, or `compare` and `save`."""

    def __init__(
        self,
        model: Any,
        scratch: Scratch,
        tick: Callable[[], None],
        replicas: Any,
        device_for: torch_backend.DeviceFor,
    ) -> None:
        """`replicas` is None, or a process group of equal models, of which rank 0's is saved."""
        super().__init__(model, (), scratch, rebuilds=False, strict=True, device_for=device_for)
        self.is_described = True
        self._tick, self._replicas = tick, replicas
        self._is_saver = replicas is None or replicas.rank() == 0
        self._pending: list[StepRecord] | None = None
        """The finished steps that are not loaded yet. None until `resume`."""
        self._has_begun = False
        self._position = self._reused = 0
        """The step that is due, and how many a fork took over."""
        self._lost: set[int] = set()
        """The reused steps whose tensors were dropped, since later ones replaced them all."""
        self._compared: dict[str, Fingerprint | None] = {}
        """Fingerprints of every byte before the step. None for a tensor that is saved anyway."""
        self._changed: list[str] = []

    def state(self) -> dict[str, Any]:
        return super().state() | {"changes_only": True}

    def resume(
        self,
        names: Sequence[str],
        cursor: int,
        reused: int,
        state: Mapping[str, Any],
        artifacts: Mapping[str, Stored],
    ) -> None:
        """Checks that this is the first attempt's model, and loads nothing."""
        self._names, self._position, self._reused = names, cursor, reused
        cursor = max(cursor, reused)
        self._artifacts = Broadcast(artifacts, self._replicas) if self._replicas else artifacts
        self._origin = state.get("origin") or Origin.of(self._first).pack()
        if cursor and not state.get("changes_only", bool(reused) and not state):
            raise Mismatch(
                "the checkpoint was made without run.track_changes; call run.track if the first "
                "attempt did, and otherwise use a new root"
            )
        if cursor and (found := Origin.unpack(self._origin).differences(self._first, {}, {}, {})):
            self._diagnostics.another_model(found)
        self._pending = [self._record(position) for position in range(cursor)]

    def check_loaded(self) -> None:
        if self._pending is None:
            raise Invalid("the run has no steps yet; give them to Run, or to run.start")
        # In a replay, each step is loaded in its turn.
        if self._pending and not self._position <= self._pending[0].position < self._reused:
            missing = self._pending[0].name
            raise Invalid(f"the model lacks the finished step {missing!r}; call tracker.load()")

    def absorb_set_up(self) -> None:
        """Does nothing, since the caller loads when its model is ready."""

    def load(self, count: int | None) -> None:
        """Loads the finished steps among the first `count`."""
        if self._pending is None:
            return self.check_loaded()
        due = [record for record in self._pending if count is None or record.position < count]
        if self._has_begun and not due:
            return
        if not self._has_begun:
            # Not before: other ranks may take part, and a resume may still fail on any of them.
            for record in self._pending:
                record.read_description(self._artifacts[record.description_artifact])
                self._holders.update(dict.fromkeys(record.entries, record))
                if self._is_saver and record.tensors_artifact in self._artifacts:
                    self._with_tensors[record.position] = record
            if self._reused:
                self._hold_in_turn(self._pending)
        self._has_begun, self._latest = True, Scan(self._model, self._latest)
        if due:
            loader = Loader(self._model, self._latest, self._scratch)
            for record in due:
                self._tick()
                if self._reused:
                    self._holders.update(dict.fromkeys(record.entries, record))
                    for path in record.entries:
                        loader.loaded.pop(path, None)
                if record.position not in self._lost:
                    self._load(loader, record, self._holders)
            self._latest = Scan(self._model, self._latest)
            if wrong := self._failed_to_load(self._latest, loader):
                raise mismatch(wrong, NOT_LOADED)
            del self._pending[: len(due)]

    def _hold_in_turn(self, records: Sequence[StepRecord]) -> None:
        """A replay runs the model as each step left it, not as a later one did."""
        has_data = (r for r in records if any(entry.has_data for entry in r.entries.values()))
        self._lost = {record.position for record in has_data if not self._is_needed(record)}
        self._holders.clear()

    def compare(self, names: Iterable[str]) -> None:
        """Notes every byte of these modules' own tensors, to be compared at the next `save`."""
        self.check_loaded()
        self.load(0)
        slots: dict[str, Slot] = {}
        for name in names:
            if (node := tree.find(self._model, name)) is None:
                raise Invalid(f"{name!r} names no submodule of the model; {tree.NAMING}")
            if self._position < self._reused:
                self._refuse_lost(_registered(node))
            elif self._is_saver:
                slots.update(_registered(node))
        slots = {path: slot for path, slot in slots.items() if path not in self._compared}
        # One that the model gained may have begun as `torch.empty`, with any bytes at all.
        self._compared.update(dict.fromkeys(slots))
        self._compared.update(_whole({p: s for p, s in slots.items() if p in self._first.infos}))

    def _refuse_lost(self, paths: Iterable[str]) -> None:
        for path in paths:
            if (record := self._holders.get(path)) is not None and record.position in self._lost:
                raise Invalid(
                    f"the replay needs {path} as step {record.name!r} left it, and a later step "
                    "has replaced that; fork at one of the generations that `stepkeep status` lists"
                )

    def check_reused(self, position: int) -> None:
        self._position = position + 1
        self.check_loaded()
        super().check_reused(position)

    def save(self, position: int) -> Saved:
        self.check_loaded()
        if not self._is_saver:
            return Saved({}, [])
        record, after = self._record(position), Scan(self._model, self._latest)
        if position != self._saved_position:
            self._refuse_new_classes(record, after)
            self._changed, self._compared = self._changed_since(self._latest, after), {}
        saver = Saver(self._model, record, self._diagnostics, rebuilds=False)
        saver.save_only(self._changed, after)
        return Saved({}, self._keep(record, saver, after))

    def _changed_since(self, before: Scan, after: Scan) -> list[str]:
        changed = {path for path in after.changed_since(before) if path not in self._compared}
        # For the reason that `compare` gives, a write counts here even if it left the same bytes.
        changed.update(
            path
            for path, info in after.infos.items()
            if (old := before.infos.get(path)) is not info
            and path not in self._first.infos
            and (old is None or (old.place == info.place and old.stamp != info.stamp))
        )
        alike = {
            path: slot
            for owner in set(map(tree.parent, self._compared))
            if (node := tree.at(self._model, owner)) is not None
            for path, slot in _registered(node).items()
            if self._compared.get(path) and not after.differs_at(path, before)
        }
        same = {path for path, now in _whole(alike).items() if now == self._compared[path]}
        changed.update(self._compared.keys() - same)
        changed.update(tied for path in changed & after.ties.keys() for tied in after.ties[path])
        infos = after.infos | {
            path: before.infos.get(path) for path in changed - after.infos.keys()
        }
        return [path for path, m in infos.items() if path in changed and m and m.kind in REGISTERED]

    def _refuse_new_classes(self, record: StepRecord, after: Scan) -> None:
        had = self._latest.modules
        for path, new in after.modules.items():
            if (old := had.get(path, new)).cls != new.cls:
                raise Invalid(
                    f"step {record.name!r} changed {path} from a {old.cls} to a {new.cls}, and "
                    "track_changes saves only parameters and buffers; use "
                    "run.track(model, rebuild=fn)"
                )

    def _record(self, position: int) -> StepRecord:
        name = self._names[position]
        return StepRecord(
            position=position,
            name=name,
            path=_NO_MODULE,
            is_described=True,
            device_for=self._device_for,
        )


def _registered(node: tree.Node) -> dict[str, Slot]:
    slots = slots_of(node).items()
    return {tree.join(node.path, name): slot for name, slot in slots if slot.kind in REGISTERED}


def _whole(slots: Mapping[str, Slot]) -> dict[str, Fingerprint]:
    """Fingerprints of every byte, taken on all cores."""

    def of(slot: Slot) -> Fingerprint:
        batch, parts = Batch(), [part for part in tensors.parts(slot.peek()) if part.numel()]
        for part in parts:
            batch.add(part, whole=True)
        return fingerprints.combine(batch.finish())

    torch_backend.synchronize()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(slots, pool.map(of, slots.values()), strict=True))
