"""Making the record of a step, from the scans before and after it."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from ... import _artifacts
from ..._errors import Invalid
from ..._key_path import refuse
from ..._native import RawTensor
from ..._tensors import torch_backend
from ..detection.scan import Scan, in_order
from ..diagnostics import Diagnostics, list_names
from ..model import serialization, tensors, tree
from ..model.slot import OFFLOADED, REGISTERED, Slot
from ..model.slots import slots_of
from .record import Entry, StepRecord
from .structure import Structure


class Saver:
    """Fills `record`, and gathers the tensors for its two artifacts. They are not copied."""

    def __init__(
        self, model: Any, record: StepRecord, diagnostics: Diagnostics, *, rebuilds: bool
    ) -> None:
        self._model, self._record, self._diagnostics = model, record, diagnostics
        self._rebuilds = rebuilds
        self._slots: dict[str, dict[str, Slot]] = {}
        self._keys: dict[tuple[object, ...], str] = {}
        self.own: dict[str, Any] = {}
        self.others: dict[str, RawTensor] = {}

    def save(self, first: Scan, befores: Sequence[Scan], after: Scan) -> None:
        """Saves what differs from any of `befores`, the last of which is from the step's start.

        `first` is the scan of the model as this attempt got it.
        """
        record, before = self._record, befores[0]
        structure = Structure(record, self._diagnostics, befores, after, rebuilds=self._rebuilds)
        replaced = structure.note_classes()
        structure.note_hooks()
        for path in structure.note_attributes():
            self._save_attribute(path, after)
        changed = list(dict.fromkeys(path for b in befores for path in after.changed_since(b)))
        prefixes = self._prefixes()
        for path in self._to_save(changed, replaced, first, after):
            info, slot = after.infos[path], self._slot(path)
            is_own = tree.is_within(path, record.path) and info.kind in REGISTERED
            key = tree.join(prefixes[id(slot.module)], slot.name) if is_own else None
            try:
                record.entries[path] = self._entry(path, slot, key, first, after)
            except Invalid as error:
                if is_own:
                    raise
                self._diagnostics.unsaved(
                    f"step {record.name!r} changed a value that is not saved: {error}"
                )
        for path in changed:
            if path not in after.infos and path not in record.entries:
                record.entries[path] = Entry(kind="gone", leaves_none=self._is_none(path))
        for old in befores:
            for path, info in after.infos_since(old).items():
                if info[-1] != old.infos.get(path, info)[-1] and path not in record.entries:
                    record.requires_grad[path] = info.requires_grad
        self._note_ties(after)
        self._check(before, after)
        record.is_described |= not self._is_plain(before, after)

    def save_only(self, paths: list[str], after: Scan) -> None:
        """Saves just these slots, for a step with no module. The loader chooses their devices."""
        for path in paths:
            self._record.entries[path] = (
                self._entry(path, self._slot(path), None, after, after)
                if path in after.infos
                else Entry(kind="gone", leaves_none=self._is_none(path))
            )
        self._note_ties(after)

    def _save_attribute(self, path: str, after: Scan) -> None:
        owner, name = tree.parent(path), tree.leaf(path)
        if name in after.modules[owner].attributes:
            value = vars(self._node(owner).module)[name]
            self._record.entries[path] = Entry(kind="value", tree=self._tree(path, value))
        else:
            self._record.entries[path] = Entry(kind="gone")

    def _to_save(
        self, changed: list[str], replaced: set[str], first: Scan, after: Scan
    ) -> list[str]:
        paths = {path for path in changed if path in after.infos}
        # A module comes back from its offloader whole.
        whole = replaced | {tree.parent(path) for path in paths if _was_moved(path, first, after)}
        for owner in whole:
            paths.update(tree.join(owner, name) for name in self._slots_at(owner))
        if (top := tree.at(self._model, self._record.path)) is not None:
            for node in tree.walk(top):
                slots = self._slots[node.path] = slots_of(node)
                paths.update(
                    tree.join(node.path, name) for name in slots if slots[name].kind != "attribute"
                )
        paths.update(tied for path in paths & after.ties.keys() for tied in after.ties[path])
        return in_order(after.infos, paths)

    def _entry(self, path: str, slot: Slot, key: str | None, first: Scan, after: Scan) -> Entry:
        info = after.infos[path]
        entry = Entry(kind=info.kind, layout=info.layout())
        if info.kind == "extra":
            entry.tree = self._tree(path, slot.read())
            return entry
        entry.requires_grad = info.requires_grad
        if not entry.has_data:
            if info.dtype is not None and info.place == "meta":
                entry.meta = torch_backend.dtype_name(info.dtype), list(info.shape)
            return entry
        entry.place, entry.moved = info.place, _was_moved(path, first, after)
        entry.strides = None if info.strides is None else list(info.strides)
        value = slot.read()
        if tensors.is_sharded(value):
            entry.sharding, value = _sharding(value), tensors.local(value)
        if not tensors.is_plain(value):
            entry.tree = self._tree(path, value)
            return entry
        entry.own = key is not None
        twin = (entry.own, info.kind == "parameter", info.identity or path)
        if twin not in self._keys:
            raw = _artifacts.raw_tensor(key or path, value, path) if key is None else None
            self._keys[twin] = key or path
            if raw is None:
                self.own[key or path] = value
            else:
                self.others[path] = raw
        entry.key = self._keys[twin]
        return entry

    def _tree(self, path: str, value: object) -> Any:
        keys: dict[int, str] = {}

        def put(raw: RawTensor) -> str:
            if raw.dtype == "C128":
                raise refuse(
                    path, "holds a complex128 tensor, which safetensors cannot store; use complex64"
                )
            self.others[keys.setdefault(id(raw), f"{path}/{len(keys)}")] = raw
            return keys[id(raw)]

        return serialization.to_tree(value, path, put, self._record.needs)

    def _note_ties(self, after: Scan) -> None:
        entries, groups = self._record.entries, defaultdict(list)
        for path in entries.keys() & after.ties.keys():
            groups[after.ties[path]].append(path)
        for group in groups:
            paths = [path for path in group if path in entries]
            for path, (offset, same_as) in after.geometry(paths).items():
                entry = entries[path]
                entry.tie, entry.offset, entry.same_as = paths[0], offset, same_as

    def _check(self, before: Scan, after: Scan) -> None:
        record, diagnostics = self._record, self._diagnostics
        own = {p: e for p, e in record.entries.items() if tree.is_within(p, record.path)}
        if empty := [p for p, e in own.items() if e.layout == tensors.NO_DATA]:
            diagnostics.no_data(record.name, empty)
        for path, why in after.unreadable.items():
            if tree.is_within(path, record.path):
                diagnostics.unreadable(path, why)
        sharded = [path for path, entry in record.entries.items() if entry.sharding]
        if (
            sharded
            and not self._rebuilds
            and not any("of [" in m.note for m in before.infos.values())
        ):
            diagnostics.needs_rebuild("sharding", record.name, f"distributed {list_names(sharded)}")

    def _is_plain(self, before: Scan, after: Scan) -> bool:
        """Whether copying the module's artifact into the module gives all that the step did."""

        def is_plain(path: str, entry: Entry) -> bool:
            if not entry.own or entry.tie or entry.sharding or entry.place in OFFLOADED:
                return False
            old, new = before.infos.get(path), after.infos[path]
            is_same = old is not None and old[:6] == new[:6] and path not in before.ties
            return is_same and old is not None and old.requires_grad == new.requires_grad

        record = self._record
        if record.classes or record.requires_grad or record.remade:
            return False
        if not all(is_plain(*item) for item in record.entries.items()):
            return False
        return list(record.entries) == in_order(before.infos, record.entries)

    def _prefixes(self) -> dict[int, str]:
        """The names in the step's module, wrappers included, as its `state_dict()` has them."""
        if tree.at(self._model, self._record.path) is None:
            return {}
        top = tree.step_module(self._model, self._record.name, self._record.path)
        return {id(module): name for name, module in top.named_modules()}

    def _is_none(self, path: str) -> bool:
        if (node := tree.at(self._model, tree.parent(path))) is None:
            return False
        return any(tree.leaf(path) in c for c in (node.module._parameters, node.module._buffers))

    def _slot(self, path: str) -> Slot:
        return self._slots_at(tree.parent(path))[tree.leaf(path)]

    def _slots_at(self, owner: str) -> dict[str, Slot]:
        if owner not in self._slots:
            self._slots[owner] = slots_of(self._node(owner))
        return self._slots[owner]

    def _node(self, path: str) -> tree.Node:
        if (node := tree.at(self._model, path)) is None:
            raise Invalid(
                f"another thread removed the module {path!r} while it was being saved; give that "
                "thread's future to run.defer"
            )
        return node


def check_storable(
    model: Any, live: Scan, modules: Container[str], diagnostics: Diagnostics
) -> None:
    """Tries one tensor of each kind that these modules hold, to warn before any step runs."""
    samples: dict[object, str] = {}
    for path, info in live.infos.items():
        kind = (info.dtype, info.note.partition("of [")[0])
        if kind not in samples and info.kind in REGISTERED and tree.lies_in(path, modules):
            samples[kind] = path
    for path in samples.values():
        info, node = live.infos[path], tree.at(model, tree.parent(path))
        if node is not None and info.note != tensors.NO_DATA:
            try:
                if tensors.is_plain(
                    tensor := tensors.local(slots_of(node)[tree.leaf(path)].tensor)
                ):
                    empty = torch_backend.require().empty(0, dtype=tensor.dtype, device="cpu")
                    _artifacts.raw_tensor(path, empty, path)
                else:
                    serialization.to_tree(tensor, path, lambda raw: "")
            except Invalid as error:
                diagnostics.unsaved(
                    f"a value cannot be saved, so its step will fail unless it converts it: {error}"
                )
    for path, why in live.unreadable.items():
        if tree.lies_in(path, modules):
            diagnostics.unreadable(path, why)


def _was_moved(path: str, first: Scan, after: Scan) -> bool:
    return path in first.infos and first.infos[path].place != after.infos[path].place


def _sharding(tensor: Any) -> dict[str, Any]:
    return {
        "mesh": tensor.device_mesh.mesh.tolist(),
        "placements": list(map(str, tensor.placements)),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
    }
